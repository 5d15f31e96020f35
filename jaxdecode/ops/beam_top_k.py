"""The best continuations of a set of beams."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.implementation import Implementation
from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from jaxdecode.core.vocabulary import AxisName, Vocabulary
from jaxdecode.xla import selector, summary
from pallas_kernels.portable.beams import beam_offset, continuation
from pallas_kernels.portable.ranking import ABSENT, INF_ORDINAL, from_ordinal, to_ordinal

# The kernel numbers a request's candidates in int32, with each beam's rounded up to 16,384.
_MAX_KERNEL_BEAMS = 1024


class BeamCandidates(NamedTuple):
    """Continuations, best first. Each appends `tokens[i]` to the beam `parents[i]`."""

    scores: jax.Array
    parents: jax.Array
    tokens: jax.Array


def beam_top_k(
    logits: ArrayLike,
    beam_scores: ArrayLike,
    k: int,
    *,
    normalize: bool = True,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
) -> BeamCandidates:
    """The best `k` of `beam_scores + log_softmax(logits)`, in one pass over the logits.

    Ties go to the lower parent, then the lower token.

    Args:
      logits: `[..., K, V]`. -inf bans a token.
      beam_scores: `[..., K]`. A beam scored -inf offers no candidates, whatever its logits.
      k: How many candidates to return. Static.
      normalize: False adds the logits as they are, for log-probabilities. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`. The kernel
        covers k up to 1,024.

    Returns:
      float32 `scores`, and int32 `parents` and `tokens`, each `[..., k]`. Past the last finite
      candidate they are `(-inf, -1, -1)`. If a beam in play has NaN or +inf in its logits or its
      score, all of its request's are `(NaN, -1, -1)`.

    Example:
      >>> import jaxdecode
      >>> logits = [[0.0, 5.0, 1.0], [2.0, 2.0, 0.0]]
      >>> best = jaxdecode.beam_top_k(logits, [-1.0, 0.0], 3)
      >>> best.parents.tolist(), best.tokens.tolist()
      ([1, 1, 0], [0, 1, 1])
    """
    check = Checks("beam_top_k")
    logits = check.logits("logits", logits, "... K V")
    if logits.shape[-2] == 0:
        raise check.error("logits", f"shape {logits.shape}", "[..., K, V] with at least one beam")
    result = _beam_top_k(
        logits,
        check.floats("beam_scores", beam_scores, "... K").astype(jnp.float32),
        k=check.static_int("k", k, low=1),
        normalize=check.flag("normalize", normalize),
        axis_name=axis_name,
        implementation=implementation,
    )
    return BeamCandidates(*result)


def _beam_top_k_xla(
    logits: jax.Array,
    beam_scores: jax.Array,
    shifts: jax.Array | None = None,
    *,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, ...]:
    source = summary.in_groups(logits)
    groups = source.astype(jnp.float32)
    maxima = summary.maxima(groups)
    top, log_mass = maxima.max(-1), jnp.zeros_like(beam_scores)
    if normalize:
        shifts, log_mass = top, jnp.log(_merge_masses(maxima, summary.masses(groups, maxima, 1.0)))
    elif shifts is None:
        shifts = jnp.zeros_like(beam_scores)
    offsets, bad = beam_offset(beam_scores, to_ordinal(top), log_mass)

    def one(x: jax.Array, maxima: jax.Array, shifts: jax.Array, offsets: jax.Array) -> Any:
        def to_ordinals(values: jax.Array, beams: jax.Array) -> jax.Array:
            return to_ordinal(continuation(values, shifts[beams], offsets[beams]))

        group_maxima = to_ordinal(continuation(maxima, shifts[:, None], offsets[:, None]))
        return selector.best_tokens(x, group_maxima, k, to_ordinals)

    ordinals, parents, tokens = jax.vmap(one)(source, maxima, shifts, offsets)
    return _finish(ordinals, parents, tokens, bad.any(-1), k)


def _merge_masses(maxima: jax.Array, masses: jax.Array) -> jax.Array:
    """Sums the masses of parts, each relative to its own maximum, relative to the best of them."""
    top = maxima.max(-1, keepdims=True)
    return (masses * jnp.exp(maxima - jnp.where(top == -jnp.inf, 0.0, top))).sum(-1)


def _finish(
    ordinals: jax.Array, parents: jax.Array, tokens: jax.Array, bad: jax.Array, k: int
) -> tuple[jax.Array, ...]:
    """Cuts or pads ranked candidates to `k`, and marks the unfilled and the bad."""
    ordinals, parents, tokens = (
        lax.pad(x, jnp.int32(ABSENT), [(0, 0, 0), (0, k - x.shape[1], 0)])
        for x in (ordinals, parents, tokens)
    )
    filled = (ordinals > -INF_ORDINAL) & ~bad[:, None]
    scores = jnp.where(bad[:, None], jnp.nan, jnp.where(filled, from_ordinal(ordinals), -jnp.inf))
    return scores, jnp.where(filled, parents, -1), jnp.where(filled, tokens, -1)


def _beam_top_k_sharded(
    logits: jax.Array,
    beam_scores: jax.Array,
    *,
    k: int,
    normalize: bool,
    vocabulary: Vocabulary,
    implementation: str,
) -> tuple[jax.Array, ...]:
    shifts = jnp.zeros_like(beam_scores)
    if normalize:
        maxima, masses = summary.of_shard(logits, implementation)
        maxima, masses = vocabulary.concatenate(
            maxima.max(-1, keepdims=True), _merge_masses(maxima, masses)[..., None]
        )
        shifts = maxima.max(-1)
        offsets, bad = beam_offset(
            beam_scores, to_ordinal(shifts), jnp.log(_merge_masses(maxima, masses))
        )
        beam_scores = jnp.where(bad, jnp.nan, offsets)
    scores, parents, tokens = _shifted_beam_top_k(
        logits, beam_scores, shifts, k=k, normalize=False, implementation=implementation
    )
    ordinals, parents, tokens = vocabulary.concatenate(
        to_ordinal(scores), parents, tokens + vocabulary.offset(logits.shape[-1])
    )
    negated, parents, tokens = lax.sort((-ordinals, parents, tokens), num_keys=3)
    return _finish(-negated, parents, tokens, (ordinals > INF_ORDINAL).any(-1), k)


def _differentiable(
    known: tuple[jax.Array, ...],
    logits: jax.Array,
    beam_scores: jax.Array,
    *,
    k: int,
    normalize: bool,
    vocabulary: Vocabulary,
) -> tuple[jax.Array, ...]:
    _, parents, tokens = known
    logits = jnp.where(jnp.isfinite(logits), logits.astype(jnp.float32), -jnp.inf)
    if normalize:
        top = from_ordinal(
            vocabulary.max(to_ordinal(lax.stop_gradient(logits).max(-1, keepdims=True)))
        )
        mass = vocabulary.sum(jnp.exp(logits - jnp.where(top == -jnp.inf, 0.0, top)).sum(-1))
        beam_scores = beam_scores - jnp.log(jnp.where(mass > 0, mass, 1.0))
    beams = jnp.maximum(parents, 0)
    every_beam = vocabulary.take(logits, tokens[:, None, :]) + beam_scores[..., None]
    scores = jnp.take_along_axis(every_beam, beams[:, None, :], axis=1)[:, 0]
    return jnp.where(parents >= 0, scores, 0.0), parents, tokens


def _limit(logits: jax.Array, *_: jax.Array, k: int, normalize: bool) -> str | None:
    if logits.shape[-2] > _MAX_KERNEL_BEAMS:
        return f"the kernel covers up to {_MAX_KERNEL_BEAMS} beams, not {logits.shape[-2]}"
    return too_wide(logits, k=k)


_NATIVE = "jaxdecode.native.ops:beam_top_k"
_KERNEL = "pallas_kernels.beam_top_k:beam_top_k"
_beam_top_k = Op(
    "beam_top_k",
    ranks=(2, 1),
    xla=_beam_top_k_xla,
    kernel=_KERNEL,
    limit=_limit,
    differentiable=_differentiable,
    sharded=_beam_top_k_sharded,
    native=_NATIVE,
)
# For a shard, whose logits are shifted by the maximum over all shards.
_shifted_beam_top_k = Op("beam_top_k", (2, 1, 1), _beam_top_k_xla, _KERNEL, _limit, native=_NATIVE)
