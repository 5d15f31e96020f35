"""What the language model and the vision tower share."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.demo.table import integers

Params: TypeAlias = dict[str, Any]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Weights: TypeAlias = Mapping[str, np.ndarray]  # Named and laid out as in a checkpoint.

# Far above those of any real model, so that a slip of the keyboard is refused at once.
Layers = Annotated[int, integers(1, 1 << 10)]
Size = Annotated[int, integers(1, 1 << 22)]
# A GPU's default precision rounds float32 operands to 10 bits, which changes greedy tokens.
_EXACT = jax.lax.Precision.HIGHEST


def contract(subscripts: str, x: jax.Array, stored: jax.Array) -> jax.Array:
    """A float32 einsum of activations with a cache, multiplied in the stored dtype."""
    return jnp.einsum(
        subscripts,
        x.astype(stored.dtype),
        stored,
        precision=_EXACT,
        preferred_element_type=jnp.float32,
    )


def linear(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix.T`. A CPU repacks a product's right side on every call, so `x` goes there."""
    if len(x) == 1 and jax.__version_info__ >= (0, 12, 2):
        # From this version, a CPU multiplies one row four times as slowly as two.
        return linear(jnp.pad(x, ((0, 1), (0, 0))), matrix)[:1]
    columns = jax.lax.optimization_barrier(x.T.astype(matrix.dtype))  # Or XLA swaps them back.
    product = jnp.dot(matrix, columns, precision=_EXACT, preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(product).T


def as_matrix(*parts: np.ndarray, dtype: str) -> jax.Array:
    """Joins `[out, in]` weights that share an input. It waits, so that no parts pile up."""
    return _join(parts, dtype).block_until_ready()


@jax.jit(static_argnames="dtype")
def _join(parts: tuple[np.ndarray, ...], dtype: str) -> jax.Array:
    return jnp.concatenate([part.astype(dtype) for part in parts])


def as_vector(*parts: np.ndarray) -> jax.Array:
    return jax.device_put(np.concatenate(parts).astype(np.float32))
