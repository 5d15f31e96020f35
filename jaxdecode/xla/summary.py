"""A row's summary in XLA: the maximum and the mass of each group of tokens.

Groups are cut by global token id. On a shard, `phase` is how far into a group its first token is.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from pallas_kernels.portable.ranking import (
    GROUP,
    INF_ORDINAL,
    INT_MAX,
    NAN_ORDINAL,
    Tally,
    from_ordinal,
)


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


# On the CPU, XLA stores the operand of a plain reduction in memory first, but fuses that of a
# reduction with two results. So these have two, which makes them two to five times faster.
# It also compiles them as one loop, where a plain reduction becomes up to three.


def group_maxima(groups: jax.Array) -> jax.Array:
    """The ordinal of each group's best entry."""
    bits = lax.bitcast_convert_type(groups, jnp.int32)
    magnitude = bits & INT_MAX
    signed = jnp.where(bits < 0, -magnitude, magnitude)
    best, greatest = _reduce(lax.max, (signed, magnitude), (np.int32(-INT_MAX), np.int32(0)))
    return jnp.where(greatest > INF_ORDINAL, NAN_ORDINAL, best)


def tally(kept: jax.Array, weights: jax.Array) -> Tally:
    """The number and the weight of each group's kept entries."""
    mass, tokens = sums(jnp.where(kept, weights, 0.0), kept.astype(jnp.int32))
    return Tally(tokens, mass)


def total(tokens: jax.Array, masses: jax.Array) -> Tally:
    """The sums of two `[height, 128]` arrays, a row at a time to keep rounding small."""
    mass, count = sums(*sums(masses, tokens.astype(jnp.int32)))
    return Tally(count, mass)


def row_sums(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums of two `[..., V]` arrays, a group at a time to keep rounding small."""
    a, b = sums(grouped(a, blank=0), grouped(b, blank=0))
    return a.sum(-1), b.sum(-1)


def sums(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums over the last axis of each of two arrays."""
    return _reduce(lax.add, (a, b), (a.dtype.type(0), b.dtype.type(0)))


def _reduce(op: Callable[..., jax.Array], arrays: Any, identities: Any) -> Any:
    return lax.reduce(arrays, identities, lambda a, b: tuple(map(op, a, b)), (arrays[0].ndim - 1,))


def maxima(groups: jax.Array) -> jax.Array:
    """Each group's best logit, or +inf if it holds a NaN, which a float maximum may drop."""
    return from_ordinal(jnp.minimum(group_maxima(groups), INF_ORDINAL))


def row_maxima(logits: jax.Array) -> jax.Array:
    """`maxima(grouped(logits))`. The ragged end goes apart, or the CPU stores the padded rows."""
    whole = logits.shape[-1] // GROUP * GROUP
    parts = [part for part in jnp.split(logits, [whole], axis=-1) if part.shape[-1]]
    return jnp.concatenate([maxima(grouped(part)) for part in parts], axis=-1)


def masses(groups: jax.Array, best: jax.Array, scale: jax.Array | float) -> jax.Array:
    """Each group's sum of `exp((logit - best) * scale)`."""
    tokens, mass = tally(groups > -jnp.inf, jnp.exp((groups - best[..., None]) * scale))
    return jnp.where(tokens > 0, mass, 0.0)


def of_shard(
    logits: jax.Array,
    implementation: str,
    scale: jax.Array | None = None,
    phase: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Maxima and masses. A shard does its one pass over the logits here, and finishes in XLA."""
    return _of_shard(
        logits,
        jnp.float32(1) if scale is None else scale,
        jnp.int32(0) if phase is None else phase,
        shifted=phase is not None,
        implementation=implementation,
    )


def _summarise(
    logits: jax.Array, scale: jax.Array, phase: jax.Array, *, shifted: bool
) -> tuple[jax.Array, jax.Array]:
    groups = jax.vmap(grouped)(logits, phase if shifted else None)
    best = maxima(groups)
    return best, masses(groups, best, scale[:, None, None])


_of_shard = Op("summarise", (1, 0, 0), _summarise, "pallas_kernels.summary:of_shard", too_wide)
