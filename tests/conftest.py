"""Gives the tests eight CPU devices, and skips kernel tests where JAX is too old for them."""

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_modifyitems(items):
    for item in items:
        # A parameterized case runs a kernel when its name holds the implementation.
        if item.name.endswith(("_interpret", "_pallas")):
            item.add_marker(pytest.mark.kernel)
        if item.get_closest_marker("kernel") and jax.__version_info__ < (0, 11, 2):
            item.add_marker(pytest.mark.skip(reason="the kernels need JAX 0.11.2"))
