"""A row's summary in XLA: the maximum and the mass of each group of tokens.

Groups are cut by global token id. On a shard, `phase` is how far into a group its first token is.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdecode.sampling.ranking import GROUP, INT_MAX, INT_MIN, Tally, select


def grouped(x: jax.Array, phase: jax.Array | None = None, *, blank: float = -np.inf) -> jax.Array:
    """`in_groups`, as float32."""
    return in_groups(x.astype(jnp.float32), phase, blank=blank)


def in_groups(x: jax.Array, phase: jax.Array | None = None, *, blank: float = -np.inf) -> jax.Array:
    """`[..., V]` as `[..., groups, GROUP]`, filled out with `blank`."""
    *batch, width = x.shape
    groups = -(-(width if phase is None else width + GROUP - 1) // GROUP)
    if phase is None:
        padding = [(0, 0)] * len(batch) + [(0, groups * GROUP - width)]
        x = jnp.pad(x, padding, constant_values=blank)
    else:
        wider = jnp.full_like(x, blank, shape=(*batch, groups * GROUP))
        x = lax.dynamic_update_slice_in_dim(wider, x, phase, axis=-1)
    return x.reshape(*batch, groups, GROUP)


def tally(kept: jax.Array, weights: jax.Array) -> Tally:
    """The number and the weight of each group's kept entries."""
    mass, tokens = sums(jnp.where(kept, weights, 0.0), kept.astype(jnp.int32))
    return Tally(tokens, mass)


def total(tokens: jax.Array, masses: jax.Array) -> Tally:
    """The sums of two `[height, 128]` arrays, a row at a time to keep rounding small."""
    mass, count = sums(*sums(masses, tokens.astype(jnp.int32)))
    return Tally(count, mass)


def row_sum(groups: jax.Array) -> jax.Array:
    """The sum of floats `[..., groups, GROUP]`, a group at a time to keep rounding small."""
    # The count must be read, or XLA would make this a plain reduction.
    mass, count = sums(groups, (groups != 0).astype(jnp.int32))
    return jnp.where(count > 0, mass, 0.0).sum(-1)


def sums(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums over the last axis of each of two arrays, as one reduction.

    On a CPU, XLA stores the operand of a plain reduction first, but fuses those of this one. It
    is vectorised if one array holds integers, and takes fifteen times as long if both hold floats.
    """
    zeros = a.dtype.type(0), b.dtype.type(0)
    return lax.reduce((a, b), zeros, lambda x, y: (x[0] + y[0], x[1] + y[1]), (a.ndim - 1,))


def best(ordinals: jax.Array, ids: jax.Array, *, rank: int = 1) -> tuple[jax.Array, jax.Array]:
    """The ordinal and the id of the best token on the last `rank` axes, as one reduction."""

    def better(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return select((a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1]), a, b)

    worst = np.int32(INT_MIN), np.int32(INT_MAX)
    return lax.reduce((ordinals, ids), worst, better, range(ids.ndim - rank, ids.ndim))


def maxima(groups: jax.Array) -> jax.Array:
    """Each group's best logit, or +inf if it holds a NaN, which a float maximum may drop."""
    values = groups.astype(jnp.float32)
    return jnp.where(jnp.isnan(values), jnp.inf, values).max(-1)


def masses(groups: jax.Array, best: jax.Array, scale: jax.Array | float) -> jax.Array:
    """Each group's sum of `exp((logit - best) * scale)`."""
    tokens, mass = tally(groups > -jnp.inf, jnp.exp((groups - best[..., None]) * scale))
    return jnp.where(tokens > 0, mass, 0.0)


def summarise(
    logits: jax.Array, scale: jax.Array, phase: jax.Array, *, shifted: bool
) -> tuple[jax.Array, jax.Array]:
    """The maxima and masses of `logits[rows, V]`, as the summary kernel gives them."""
    groups = jax.vmap(grouped)(logits, phase if shifted else None)
    top = maxima(groups)
    return top, masses(groups, top, scale[:, None, None])
