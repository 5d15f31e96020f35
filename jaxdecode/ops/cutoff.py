"""The cut that `sample` draws from, for the ops that report on its distribution."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from jaxdecode.ops.shard_summary import on_shards
from jaxdecode.sampling.ranking import Cut, logit_ordinal
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import VocabularySplit
from jaxdecode.sampling.transforms import differentiated_as
from jaxdecode.xla import ops as xla

_NO_WEIGHT = -104.0  # exp of anything lower is 0 in float32.
# `exact_sum` adds up 40 bits of each weight, in digits that leave a uint32 room for many terms.
_DIGITS, _BASE = 4, 2**10


def scaled_logits(
    cutoff: Cutoff, settings: SamplingSettings, logits: jax.Array, ids: jax.Array
) -> jax.Array:
    """`(logits - max) / temperature` for the tokens `ids[rows, n]`: -inf if cut, NaN if bad."""
    top = cutoff.top[:, None]
    kept = _keeps(cutoff, logits, ids) & ~jnp.isnan(top)
    # Masked before the product too, or a banned token would put NaN in the gradient.
    scaled = jnp.where(kept, logits.astype(jnp.float32) - top, 0.0) * _scale(settings)
    return jnp.where(jnp.isnan(top), jnp.nan, jnp.where(kept, scaled, -jnp.inf))


def weigh(
    cutoff: Cutoff, settings: SamplingSettings, logits: jax.Array, ids: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The `exp` of `scaled_logits`, and those logits. Both are 0 wherever there is no weight.

    A gradient evaluates this at every logit, so one mask covers bans, cuts, bad rows and underflow.
    A row's logits may have several axes.
    """
    below = logits.astype(jnp.float32) - _by_row(cutoff.top, logits)
    scale = _by_row(_scale(settings), logits)
    # The tangent of a very low logit can overflow, and its weight of 0 would turn that to NaN.
    weighs = jax.lax.stop_gradient(below * scale) > _NO_WEIGHT
    if settings.greedy or jax.tree.leaves(settings):
        weighs &= _keeps(cutoff, logits, ids)
    scaled = jnp.where(weighs, below, 0.0) * scale
    return jnp.where(weighs, jnp.exp(scaled), 0.0), scaled


def _keeps(cutoff: Cutoff, logits: jax.Array, ids: jax.Array) -> jax.Array:
    cut = Cut(*(_by_row(x, logits) for x in cutoff.cut))
    return cut.keeps(logit_ordinal(jax.lax.stop_gradient(logits)), ids)


def _by_row(values: jax.Array, logits: jax.Array) -> jax.Array:
    return values.reshape(len(values), *[1] * (logits.ndim - 1))


def _scale(settings: SamplingSettings) -> jax.Array:
    # A GPU's division is approximate, so a constant that XLA folded could round unlike a draw's.
    temperature = jax.lax.optimization_barrier(settings.temperature)
    scale = dataclasses.replace(settings, temperature=temperature).scale()
    return jnp.asarray(scale, jnp.float32).reshape(-1, 1)


def normalised(scaled: jax.Array, mass: jax.Array) -> jax.Array:
    """Scaled logits as logprobs. -inf and NaN stay as they are, with no gradient."""
    finite = scaled > -jnp.inf
    logprobs = scaled - jnp.log(jnp.where(finite, mass, 1.0))
    return jnp.where(finite, logprobs, jax.lax.stop_gradient(scaled))


def exact_sum(weights: jax.Array) -> jax.Array:
    """The sum over the last axis of weights from 0 to 1, whose bits do not depend on their order.

    It adds integers. So zeros, the batch's shape and the compiler's choices change nothing either.
    """
    if weights.shape[-1] * _BASE >= 2**32:
        return weights.sum(-1)
    rest, digits = jax.lax.stop_gradient(weights), []
    for _ in range(_DIGITS):
        digits.append(jnp.floor(rest * _BASE))
        rest = rest * _BASE - digits[-1]
    # As one reduction, since a CPU stores the operand of each plain one.
    sums = jax.lax.reduce(
        [x.astype(jnp.uint32) for x in digits],
        [np.uint32(0)] * _DIGITS,
        lambda a, b: list(map(jnp.add, a, b)),
        (weights.ndim - 1,),
    )
    total = jnp.float32(0)
    for digit in reversed(sums):
        total = (total + digit.astype(jnp.float32)) / _BASE
    return differentiated_as(lambda x: x.sum(-1), total, weights)


def differentiable_cutoff(
    known: Cutoff,
    logits: jax.Array,
    settings: SamplingSettings,
    *,
    vocabulary: VocabularySplit,
) -> Cutoff:
    """The maximum and the mass as functions of the logits, with the survivors held fixed."""
    ids = vocabulary.ids(logits.shape[-1])[None]
    is_top = scaled_logits(known, SamplingSettings(), logits, ids) == 0
    # Zero, with the gradient of the mean of the logits that tie for best.
    excess = jnp.where(is_top, logits.astype(jnp.float32) - known.top[:, None], 0.0).sum(-1)
    ties = vocabulary.sum(is_top.sum(-1, dtype=jnp.float32))
    known = known._replace(top=known.top + vocabulary.sum(excess) / jnp.maximum(ties, 1))
    weights, _ = weigh(known, settings, logits, ids)
    return known._replace(mass=vocabulary.sum(weights.sum(-1)))


find_cutoff = Op(
    "cutoff",
    "logits[V] settings[]",
    xla=xla.cutoff,
    kernel="pallas_kernels.sample:cutoff",
    limit=too_wide,
    differentiable=differentiable_cutoff,
    sharded=on_shards(xla.cutoff),
    shares=True,
    native="jaxdecode.native.ops:cutoff",
)
