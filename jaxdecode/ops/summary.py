"""A row's summary in XLA: the maximum and the mass of each group of tokens.

Groups are cut by global token id. On a shard, `phase` is how far into a group its first token is.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.ops.limits import too_wide
from jaxdecode.ops.rowwise import Op
from pallas_kernels.portable.ranking import GROUP


def grouped(x: jax.Array, phase: jax.Array | None = None) -> jax.Array:
    """`[..., V]` as float32 `[..., groups, GROUP]`, filled out with -inf."""
    *batch, width = x.shape
    x = x.astype(jnp.float32)
    groups = -(-(width if phase is None else width + GROUP - 1) // GROUP)
    if phase is None:
        padding = [(0, 0)] * len(batch) + [(0, groups * GROUP - width)]
        x = jnp.pad(x, padding, constant_values=-jnp.inf)
    else:
        blank = jnp.full_like(x, -jnp.inf, shape=(*batch, groups * GROUP))
        x = lax.dynamic_update_slice_in_dim(blank, x, phase, axis=-1)
    return x.reshape(*batch, groups, GROUP)


def maxima(groups: jax.Array) -> jax.Array:
    """Each group's best logit, or +inf if it holds a NaN, which `max` alone may drop."""
    return jnp.where(jnp.isnan(groups), jnp.inf, groups).max(-1)


def masses(groups: jax.Array, best: jax.Array, scale: jax.Array | float) -> jax.Array:
    """Each group's sum of `exp((logit - best) * scale)`."""
    shift = jnp.where(best == -jnp.inf, 0.0, best)
    return jnp.exp((groups - shift[..., None]) * scale).sum(-1)


def of_part(logits: jax.Array, implementation: str) -> tuple[jax.Array, jax.Array]:
    """The summary of a shard at temperature 1, for callers that do not mind where groups start."""
    scale, phase = jnp.float32(1), jnp.int32(0)
    return summarise(logits, scale, phase, shifted=False, implementation=implementation)


def _summarise(
    logits: jax.Array, scale: jax.Array, phase: jax.Array, *, shifted: bool
) -> tuple[jax.Array, jax.Array]:
    groups = jax.vmap(grouped)(logits, phase if shifted else None)
    best = maxima(groups)
    return best, masses(groups, best, scale[:, None, None])


# For shards, which do their one pass over the logits here and finish in XLA.
summarise = Op("summarise", (1, 0, 0), _summarise, "pallas_kernels.summary:of_shard", too_wide)
