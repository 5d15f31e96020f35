"""Gives the tests eight CPU devices, and decides what happens to tests of the kernels."""

import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

KERNELS_SUPPORTED = jax.__version_info__ >= (0, 11, 2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # A parameterized case runs a kernel when its name ends in the implementation.
        if item.name.endswith(("_interpret", "_pallas")):
            item.add_marker(pytest.mark.kernel)
        if item.get_closest_marker("kernel") and not KERNELS_SUPPORTED:
            item.add_marker(pytest.mark.skip(reason="the kernels need JAX 0.11.2"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("kernel"):
        return report
    if report.skipped and KERNELS_SUPPORTED and os.getenv("CI"):
        report.outcome, report.longrepr = "failed", f"CI may not skip it: {report.longrepr}"
    # Before JAX 0.12 the interpreter only prints a race.
    if report.passed and report.when == "call" and "RACE DETECTED" in report.capstdout:
        report.outcome, report.longrepr = "failed", "The interpreter found a data race."
    return report
