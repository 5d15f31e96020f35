"""Gives the tests eight CPU devices, and decides which of them run, and how."""

import fnmatch
import os
from pathlib import Path

import jax
import pytest

from tests import KERNELS_SUPPORTED

jax.config.update("jax_num_cpu_devices", 8)
# On a GPU: leave memory for the other workers, and multiply in float32, as the oracles expect.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_default_matmul_precision", "highest")

SLOW = [
    line for line in Path(__file__).with_name("slow.txt").read_text().splitlines() if "::" in line
]
# These depend on the code that XLA generates, or on its speed. The rest compile faster without it.
OPTIMISED = (
    "compiled",
    "demo_real_models",
    "distribution",
    "ptx",
    "sample",
    "top_k",
    "min_p",
    "selection",
    "cost",
    "threads",
    "bench",
)


@pytest.fixture(autouse=True, scope="module")
def optimisation(request):
    optimised = request.path.stem.removeprefix("test_") in OPTIMISED
    jax.config.update("jax_disable_most_optimizations", not optimised)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if os.getenv("JAXDECODE_TEST_FULL") != "1":
        slow = [i for i in items if any(fnmatch.fnmatch(i.nodeid, f"*/{p}") for p in SLOW)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
    for item in items:
        # A parameterized case runs a kernel when its name ends in the implementation.
        if item.name.endswith(("_interpret", "_pallas")):
            item.add_marker(pytest.mark.kernel)
        if item.get_closest_marker("kernel") and not KERNELS_SUPPORTED:
            item.add_marker(pytest.mark.skip(reason="the kernels need JAX 0.11.2"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needed = (
        KERNELS_SUPPORTED if item.get_closest_marker("kernel") else item.get_closest_marker("model")
    )
    if report.skipped and needed and os.getenv("CI"):
        report.outcome, report.longrepr = "failed", f"CI may not skip it: {report.longrepr}"
    # Before JAX 0.12 the interpreter only prints a race.
    if report.passed and report.when == "call" and "RACE DETECTED" in report.capstdout:
        report.outcome, report.longrepr = "failed", "The interpreter found a data race."
    return report
