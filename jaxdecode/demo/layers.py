"""What the language model and the vision tower share."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Params: TypeAlias = dict[str, Any]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Weights: TypeAlias = Mapping[str, np.ndarray]  # Named and laid out as in a checkpoint.


def contract(subscripts: str, x: jax.Array, stored: jax.Array) -> jax.Array:
    """A float32 einsum of activations with weights or a cache, multiplied in the stored dtype.

    A GPU's default precision rounds float32 operands to 10 bits, which changes greedy tokens.
    """
    return jnp.einsum(
        subscripts,
        x.astype(stored.dtype),
        stored,
        precision=jax.lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )


def linear(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return contract("ti,io->to", x, matrix)


@jax.jit(static_argnames="dtype")
def as_matrix(*parts: np.ndarray, dtype: str) -> jax.Array:
    """Joins `[out, in]` weights into one `[in, out]` matrix, the fastest layout on a CPU."""
    return jnp.concatenate(parts).T.astype(dtype)


def as_vector(*parts: np.ndarray) -> jax.Array:
    return jax.device_put(np.concatenate(parts).astype(np.float32))
