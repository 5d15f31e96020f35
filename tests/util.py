"""What every test file shares."""

import json
import os
import unittest
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from tests import tiers

DATA = Path(__file__).parent / "data"
FULL = tiers.TIER == "full"
WIDTHS = (1, 129, 1000, 50257, 151936, 262144)
DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
KERNEL = "pallas" if jax.default_backend() == "gpu" else "interpret"
IMPLEMENTATIONS = ("xla", "native", KERNEL)

# Runs `test(self, implementation)` on XLA, on the native call and on the kernels.
each_implementation = parameterized.named_parameters([(name, name) for name in IMPLEMENTATIONS])


def make_mesh(shape, names, types=None, *, implementation="xla"):
    """On the eight CPU devices, which every machine has, unless the kernels are to run on it."""
    devices = jax.devices("gpu" if implementation == "pallas" else "cpu")
    if len(devices) < np.prod(shape):
        raise unittest.SkipTest(f"needs {np.prod(shape)} GPUs")
    return jax.make_mesh(shape, names, types, devices=devices[: np.prod(shape)])


def skip_without_flax():
    """Flax uses JAX's private names, so a new JAX can break its import. CI may not skip."""
    if not os.getenv("CI"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)


def load_json(name):
    return json.loads((DATA / name).read_text())


def grid(interpreted=WIDTHS):
    """Runs `test(self, implementation, width, dtype)` over the widths that kernels must take.

    Each width gets one dtype, in turn, and the interpreter gets the widths in `interpreted`.
    A full run takes every combination.
    """
    return parameterized.named_parameters(
        [
            (f"{width}_{jnp.dtype(dtype).name}_{name}", name, width, dtype)
            for i, width in enumerate(WIDTHS)
            for dtype in (DTYPES if FULL else [DTYPES[i % len(DTYPES)]])
            for name in IMPLEMENTATIONS
            if FULL or name != "interpret" or width in interpreted
        ]
    )


def awkward_logits(seed, rows, width, dtype=jnp.float32):
    """Rows that take turns: peaked at the end, negative and full of ties, and mostly banned."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, width)) * 3
    x[0::3, -1] += 14
    x[1::3] = np.round(x[1::3]) - 30
    x[2::3, 1:][rng.random(x[2::3, 1:].shape) < 0.9] = -np.inf
    return x.astype(dtype)


def wide(x):
    """As float64, which NumPy's assertions handle better than bfloat16."""
    return np.asarray(x).astype(np.float64)
