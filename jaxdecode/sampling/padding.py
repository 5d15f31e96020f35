"""Row indices for the padding gather, shared by the kernel and XLA."""

import jax
import jax.numpy as jnp
import numpy as np

EMPTY = -1  # Gives zeros, as does any other index outside the table.
BAD = -(2**31)  # Gives `poison`. Checked arguments never hold it, so no user's index does.


def poison(dtype: jax.typing.DTypeLike) -> np.ndarray:
    """Marks a row as bad: NaN, or -1 where the dtype has no NaN."""
    return np.array(np.nan if jnp.issubdtype(dtype, jnp.inexact) else -1).astype(dtype)


def last_row(length: jax.Array, end: jax.Array, tokens: int) -> jax.Array:
    """The index of the last row of a sequence that ends at `end`, in a table of `tokens` rows."""
    return jnp.where(length == 0, EMPTY, jnp.where((length < 0) | (end > tokens), BAD, end - 1))
