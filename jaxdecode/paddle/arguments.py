"""Paddle's conventions for arguments, and for results whose length depends on the data."""

from typing import Any

import jax
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks


def drop_column(value: Any, rank: int = 1) -> Any:
    """`value` without a last axis of 1 beyond `rank`. Paddle keeps most vectors as `[B, 1]`."""
    try:
        shape = value.shape if hasattr(value, "shape") else np.shape(value)
    except (TypeError, ValueError):
        return value  # The checks that follow say what is wrong with it.
    if len(shape) != rank + 1 or shape[-1] != 1:
        return value
    return value[..., 0] if hasattr(value, "shape") else np.asarray(value)[..., 0].tolist()


def check_scalar(check: Checks, name: str, value: ArrayLike, **bounds: int) -> jax.Array:
    return check.ints(name, drop_column(value, 0), "", **bounds)


def is_concrete(check: Checks, size: int | None, *results: jax.Array) -> bool:
    traced = any(isinstance(x, jax.core.Tracer) for x in results)
    if traced and size is None:
        need = "a static int under jit or vmap, since the result's length depends on the data"
        raise check.type_error("size", "None", need)
    return not traced


def final_size(check: Checks, size: int | None, needed: jax.Array) -> int:
    return int(needed) if size is None else check.static_int("size", size, low=int(needed))
