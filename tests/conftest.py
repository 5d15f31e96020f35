"""Gives the tests eight CPU devices, strict flags and a shared compilation cache."""

import contextlib
import gc
import os
from pathlib import Path

import jax
import pytest

from jaxdecode.native import library
from tests import KERNELS_SUPPORTED, tiers
from tests.native import vector_widths

jax.config.update("jax_num_cpu_devices", 8)
# Code that passes these passes without them. The variables reach subprocesses too.
for flag, value in {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
}.items():
    jax.config.update(flag, value)
    os.environ[flag.upper()] = value
# On a GPU: leave memory for the other workers, and multiply in float32, as the oracles expect.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_default_matmul_precision", "highest")

# Tracing leaves millions of live objects, which each full collection walks.
gc.set_threshold(100_000)

# These depend on the code that XLA generates, or on its speed. The rest compile faster without it.
OPTIMISED = (
    "bench/*",
    "kernels/*",
    "xla/*",
    "cli/test_bench.py",
    "demo/test_real_models.py",
    "ops/test_top_k.py",
    "ops/test_beam_top_k.py",
    "sampling/test_distribution.py",
    "ops/test_min_p.py",
    "scoring/test_replay.py",
    "ops/test_sample.py",
    "ops/test_selection.py",
    "tests/test_examples.py",
    "tests/test_setups.py",
)
# These take minutes, so they start first, and no worker is left running one alone at the end.
LONGEST = (
    "demo/test_real_models.py",
    "ops/test_selection.py",
    "ops/test_next_token.py",
    "loops/*",
    "batcher/*",
)


def pytest_configure(config):
    for tier, meaning in tiers.TIERS.items():
        config.addinivalue_line("markers", f"{tier}(*cases): {meaning}")
    # Tests that compile the same program share it, across workers and from run to run.
    if cache := getattr(config, "cache", None):
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # A program for an absent GPU cannot be loaded again, so JAX warns and compiles it.
        config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation")


@pytest.fixture(autouse=True)
def on_the_cpu_if_native(request):
    native = request.node.get_closest_marker("native")
    with jax.default_device(jax.devices("cpu")[0]) if native else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True, scope="module")
def optimisation(request):
    optimised = any(map(request.path.match, OPTIMISED))
    jax.config.update("jax_disable_most_optimizations", not optimised)


@pytest.fixture(autouse=True)
def room_to_compile():
    """A compiled program holds hundreds of memory maps, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # On a GPU the interpreter's cases give way to the real kernels', and "::" collects only some.
    whole = jax.default_backend() == "cpu" and not any("::" in arg for arg in config.args)
    if whole and (stale := tiers.unmatched(items)):
        raise pytest.UsageError(f"These tier markers name no case: {', '.join(stale)}")
    if "JAXDECODE_TEST_TIER" in os.environ:  # A bare pytest runs whatever it is pointed at.
        config.hook.pytest_deselected(items=[x for x in items if not tiers.runs(x)])
        items[:] = [item for item in items if tiers.runs(item)]
    items.sort(key=lambda item: not any(map(item.path.match, LONGEST)))
    for item in items:
        # A parameterized case runs a kernel when its name ends in the implementation.
        if item.name.endswith(("_interpret", "_pallas")):
            item.add_marker(pytest.mark.kernel)
        if item.name.endswith("_native"):
            item.add_marker(pytest.mark.native)
        if item.get_closest_marker("native") and library.MISSING:
            item.add_marker(pytest.mark.skip(reason=library.MISSING))
        if item.get_closest_marker("kernel") and not KERNELS_SUPPORTED:
            item.add_marker(pytest.mark.skip(reason="the kernels need JAX 0.11.2"))


def pytest_terminal_summary(terminalreporter):
    """A pass on a narrow CPU says nothing about the wider builds."""
    if any("test_fuzz" in report.nodeid for report in terminalreporter.getreports("passed")):
        terminalreporter.line(f"The native call was fuzzed with vectors of {vector_widths()} bits.")


def refuse_a_skip_in_ci(report):
    if report.skipped and os.getenv("CI"):
        report.outcome, report.longrepr = "failed", f"CI may not skip it: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A module that skips itself, for want of an import, would hide all of its tests."""
    report = yield
    refuse_a_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    marks = {mark.name for mark in item.iter_markers()}
    if KERNELS_SUPPORTED if "kernel" in marks else marks & {"model", "native"}:
        refuse_a_skip_in_ci(report)
    # Before JAX 0.12 the interpreter only prints a race.
    if report.passed and report.when == "call" and "RACE DETECTED" in report.capstdout:
        report.outcome, report.longrepr = "failed", "The interpreter found a data race."
    return report
