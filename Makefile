# Every target sets up what it needs. See BUILD.md.

PYTHON ?= $(shell sh .ci/find-python)
DEMO_VENV ?= .venv-demo
TEST_VENV ?= .venv-test
SITE_VENV ?= .venv-site
JAX ?= jax
CONFIG ?= demo
ARGS ?=
# Which tests run: quick, usual, ci or full. See tests/tiers.py.
TIER ?= usual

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

CXX_SOURCES = $(wildcard jaxdecode/native/src/*)
BUILT_FROM = pyproject.toml setup.py $(CXX_SOURCES)
.PHONY: demo test quick full sanitize compilers lint wheel check bench docs site clean

demo: $(DEMO_VENV)/.ready
	$(DEMO_VENV)/bin/jaxdecode run $(CONFIG) $(ARGS)

check bench: $(DEMO_VENV)/.ready
	$(DEMO_VENV)/bin/jaxdecode $@ $(ARGS)

test: $(TEST_VENV)/.ready
	$(if $(CUDA),,JAX_PLATFORMS=cpu) JAXDECODE_TEST_TIER=$(TIER) \
	  $(TEST_VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist loadscope --no-loadscope-reorder $(ARGS)

quick:
	$(MAKE) test TIER=quick

# For a release: the whole grid, on every version of JAX.
full:
	.ci/run full

sanitize: $(TEST_VENV)/.ready
	.ci/sanitize $(TEST_VENV)

compilers: $(TEST_VENV)/.ready
	.ci/compilers $(TEST_VENV)

# Builds the source archive, and from it the wheel, in dist/.
wheel: $(TEST_VENV)/.ready
	rm -rf build dist
	$(TEST_VENV)/bin/uv build -q -p $(TEST_VENV)

WARNINGS = $(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Werror
lint: $(TEST_VENV)/.ready
	$(TEST_VENV)/bin/ruff check .
	$(TEST_VENV)/bin/ruff format --check .
	$(TEST_VENV)/bin/mypy
	$(TEST_VENV)/bin/lint-imports --no-cache
	$(TEST_VENV)/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(WARNINGS) -isystem $(TEST_VENV)/lib/*/site-packages/jaxlib/include $(filter %.cc,$(CXX_SOURCES))
ifeq ($(shell uname -m),x86_64)
	$(WARNINGS) -mavx2 -mf16c jaxdecode/native/src/passes.cc
	$(WARNINGS) -mavx512f jaxdecode/native/src/passes.cc
endif

docs: $(TEST_VENV)/.ready
	JAX_PLATFORMS=cpu $(TEST_VENV)/bin/python -m tests.api_reference

# The manual as a website, in site/. A link or an anchor that leads nowhere fails the build.
site: $(SITE_VENV)/.ready
	$(SITE_VENV)/bin/mkdocs build

# uv installs JAX in seconds. It lives in the environment, so the machine need not have it.
define environment
	@test -n "$(PYTHON)" || { echo "jaxdecode needs Python 3.11 or newer." >&2; exit 1; }
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q uv
endef

# A change to the C++ alone keeps the environment. A build that fails must leave no old library.
define install
	$(if $(filter pyproject.toml,$?),$(environment))
	@rm -f jaxdecode/native/*.so
	$(@D)/bin/uv pip install -q --compile-bytecode -p $(@D) --reinstall-package jaxdecode \
	  '$(JAX)' -e '.[$(call extras,$(1))]' $(2)
	@test -f jaxdecode/native/libjaxdecode.so || echo "The C++ did not build, so XLA serves the CPU. To try again, run make clean." >&2
endef

$(DEMO_VENV)/.ready: $(BUILT_FROM)
	$(call install,demo)
	@touch $@

# The plugin complains at start-up when there is no driver, so the demo has its own environment.
$(TEST_VENV)/.ready: $(BUILT_FROM)
	$(call install,dev,$(if $(filter yes,$(COMPILER)),$(GPU_COMPILER)))
	@touch $@

$(SITE_VENV)/.ready: pyproject.toml
	$(environment)
	$(@D)/bin/uv pip install -q -p $(@D) --group site
	@touch $@

clean:
	rm -rf $(DEMO_VENV) $(TEST_VENV) $(SITE_VENV) .venv-ci* build dist site
	rm -rf *.egg-info .mypy_cache .pytest_cache .ruff_cache
	rm -f jaxdecode/native/*.so
