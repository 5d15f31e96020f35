"""The padding gather in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.padding import BAD, last_row, poison
from jaxdecode.sampling.ranking import INT_MAX


def ends(seq_lens: jax.Array, tokens: int) -> jax.Array:
    """Where each sequence ends. The sum stops just past `tokens`, so it cannot overflow."""
    lengths = jnp.clip(seq_lens, 0, tokens + 1)
    if seq_lens.shape[-1] * (tokens + 1) <= INT_MAX:
        return jnp.cumsum(lengths, axis=-1, dtype=jnp.int32)
    return lax.associative_scan(lambda a, b: jnp.minimum(a + b, tokens + 1), lengths, axis=-1)


def gather(table: jax.Array, index: jax.Array) -> jax.Array:
    rows, tokens, width = table.shape
    blank = jnp.where(index == BAD, poison(table.dtype), jnp.zeros((), table.dtype))[..., None]
    if tokens == 0:
        return jnp.broadcast_to(blank, (rows, index.shape[1], width))
    found = (index >= 0) & (index < tokens)
    values = jax.vmap(lambda t, i: t[i])(table, jnp.where(found, index, 0))
    return jnp.where(found[..., None], values, blank)


def last_rows(packed: jax.Array, seq_lens: jax.Array) -> jax.Array:
    tokens = packed.shape[1]
    return gather(packed, last_row(seq_lens, ends(seq_lens, tokens), tokens))
