"""`top_k` in plain JAX."""

import jax

from jaxdecode.sampling.ranking import flushed, to_ordinal
from jaxdecode.xla import selector, summary


def top_k(x: jax.Array, *, k: int, flush: bool) -> tuple[jax.Array, jax.Array]:
    def one(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        groups = summary.in_groups(row)[None]
        maxima = ranked(groups, flush).max(-1)
        *_, ids = selector.best_tokens(
            groups, maxima, k, lambda v, _: ranked(v, flush), rank=selector.best_exactly
        )
        return row[ids], ids

    return jax.vmap(one)(x)


def ranked(values: jax.Array, flush: bool) -> jax.Array:
    return to_ordinal(flushed(values) if flush else values)
