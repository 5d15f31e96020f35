# Every target sets up what it needs. See BUILD.md.

PYTHON ?= $(shell sh .ci/find-python)
DEMO_VENV ?= .venv-demo
TEST_VENV ?= .venv-test
JAX ?= jax
CONFIG ?= demo
ARGS ?=

# The newest CUDA that the driver supports, if there is a driver.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
CUDA_EXTRA := $(if $(CUDA),$(if $(filter 11 12,$(CUDA)),cuda12,cuda13))
comma := ,
extras = $(1)$(if $(CUDA_EXTRA),$(comma)$(CUDA_EXTRA))
# With no GPU, the tests that compile kernels need the CUDA plugin and ptxas. JAX and its plugin are
# resolved together, since the plugin can lag a release behind. COMPILER=no leaves them out.
COMPILER ?= $(if $(CUDA),no,yes)
WHERE_KERNELS_RUN = sys_platform == "linux" and python_version >= "3.12"
GPU_COMPILER = 'jax[cuda12-local]; $(WHERE_KERNELS_RUN)' 'nvidia-cuda-nvcc-cu12; $(WHERE_KERNELS_RUN)'

HAS_KERNELS = -c 'import jax, sys; sys.exit(jax.__version_info__ < (0, 11, 2))'
XLA_ONLY = echo "The kernels need Python 3.12 and JAX 0.11.2, so only the XLA path runs here." >&2

.PHONY: demo test quick lint wheel check bench docs clean

demo: $(DEMO_VENV)/.ready
	@$(DEMO_VENV)/bin/python $(HAS_KERNELS) || $(XLA_ONLY)
	$(DEMO_VENV)/bin/jaxdecode run $(CONFIG) $(ARGS)

check bench: $(DEMO_VENV)/.ready
	$(DEMO_VENV)/bin/jaxdecode $@ $(ARGS)

test: $(TEST_VENV)/.ready
	@$(TEST_VENV)/bin/python $(HAS_KERNELS) 2>/dev/null || $(XLA_ONLY)
	$(if $(CUDA),,JAX_PLATFORMS=cpu) \
	  $(TEST_VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist loadscope --no-loadscope-reorder $(ARGS)

# XLA alone, on the ops and the rules that most changes touch.
QUICK = tests/test_api.py tests/test_released.py tests/core/test_errors.py tests/core/test_settings.py \
  tests/demo/test_config.py tests/loops/test_meshes.py tests/ops/test_min_p.py tests/ops/test_padding.py \
  tests/ops/test_penalties.py tests/ops/test_sample.py tests/ops/test_schedule.py tests/ops/test_top_k.py

quick:
	$(MAKE) test ARGS="$(QUICK) -m 'not kernel' -k 'not any_width' $(ARGS)"

# Builds the wheel, and runs what it installs from outside the checkout.
wheel: $(TEST_VENV)/.ready
	rm -rf build dist
	$(TEST_VENV)/bin/uv build -q --wheel -p $(TEST_VENV)
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	  $(TEST_VENV)/bin/uv venv -q -p $(TEST_VENV) "$$folder/venv" && \
	  $(TEST_VENV)/bin/uv pip install -q -p "$$folder/venv" '$(JAX)' dist/*.whl && \
	  cd "$$folder" && JAX_PLATFORMS=cpu venv/bin/jaxdecode run ops > /dev/null

lint: $(TEST_VENV)/.ready
	$(TEST_VENV)/bin/ruff check .
	$(TEST_VENV)/bin/ruff format --check .
	$(TEST_VENV)/bin/mypy

docs: $(TEST_VENV)/.ready
	JAX_PLATFORMS=cpu $(TEST_VENV)/bin/python -m tests.api_reference

# uv installs JAX in seconds. It lives in the environment, so the machine need not have it.
define install
	@test -n "$(PYTHON)" || { echo "jaxdecode needs Python 3.11 or newer." >&2; exit 1; }
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q uv
	$(@D)/bin/uv pip install -q --compile-bytecode -p $(@D) '$(JAX)' -e '.[$(call extras,$(1))]' $(2)
endef

$(DEMO_VENV)/.ready: pyproject.toml
	$(call install,demo)
	@touch $@

# The plugin complains at start-up when there is no driver, so the demo has its own environment.
$(TEST_VENV)/.ready: pyproject.toml
	$(call install,dev,$(if $(filter yes,$(COMPILER)),$(GPU_COMPILER)))
	@touch $@

clean:
	rm -rf $(DEMO_VENV) $(TEST_VENV) .venv-ci* build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
