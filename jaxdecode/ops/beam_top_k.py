"""The best continuations of a set of beams."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from jaxdecode.ops.shard_summary import of_shard
from jaxdecode.sampling.beams import beam_offset
from jaxdecode.sampling.ranking import INF_ORDINAL, from_ordinal, to_ordinal
from jaxdecode.sampling.split import AxisName, VocabularySplit
from jaxdecode.xla import beam_top_k as xla
from jaxdecode.xla.edits import unpack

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
      candidate they are `(-inf, -1, -1)`. If a beam that is not scored -inf has NaN or +inf in its
      logits or its score, all of its request's are `(NaN, -1, -1)`.

    Example:
      >>> import jaxdecode
      >>> logits = [[0.0, 5.0, 1.0], [2.0, 2.0, 0.0]]
      >>> best = jaxdecode.beam_top_k(logits, [-1.0, 0.0], 3)
      >>> best.parents.tolist(), best.tokens.tolist()
      ([1, 1, 0], [0, 1, 1])
    """
    check = OpChecks("beam_top_k")
    logits = check.logits("logits", logits, "... K V")
    if logits.shape[-2] == 0:
        raise check.error("logits", f"shape {logits.shape}", "[..., K, V] with at least one beam")
    return best_continuations(
        logits,
        check.floats("beam_scores", beam_scores, "... K").astype(jnp.float32),
        k=check.static_int("k", k, low=1),
        normalize=check.flag("normalize", normalize),
        backend=Backend.resolve(check, implementation, logits, axis_name),
    )


def best_continuations(
    logits: jax.Array,
    beam_scores: jax.Array,
    bitmask: jax.Array | None = None,
    *,
    k: int,
    normalize: bool,
    backend: Backend,
) -> BeamCandidates:
    """`beam_top_k` of checked arguments.

    With `normalize`, a uint32 `bitmask[..., K, ceil(V / 32)]` bans tokens after the log-softmax.
    """
    assert normalize or bitmask is None
    return BeamCandidates(
        *_beam_top_k(logits, beam_scores, bitmask, k=k, normalize=normalize, backend=backend)
    )


def _beam_top_k_sharded(
    logits: jax.Array,
    beam_scores: jax.Array,
    bitmask: jax.Array | None,
    *,
    k: int,
    normalize: bool,
    backend: Backend,
) -> tuple[jax.Array, ...]:
    vocabulary, shifts = backend.vocabulary, jnp.zeros_like(beam_scores)
    if normalize:
        maxima, masses = of_shard(logits, backend=backend)
        maxima, masses = vocabulary.concatenate(
            maxima.max(-1, keepdims=True), xla.merge_masses(maxima, masses)[..., None]
        )
        shifts = maxima.max(-1)
        offsets, bad = beam_offset(
            beam_scores, to_ordinal(shifts), jnp.log(xla.merge_masses(maxima, masses))
        )
        beam_scores = jnp.where(bad, jnp.nan, offsets)
    if bitmask is not None:  # A shard may start inside a word, so it masks a copy of its logits.
        allowed = unpack(bitmask.reshape(-1, bitmask.shape[2]), logits.shape[2], vocabulary)
        logits = jnp.where(allowed.reshape(logits.shape), logits, -jnp.inf)
    scores, parents, tokens = _shifted_beam_top_k(
        logits, beam_scores, None, shifts, k=k, normalize=False, backend=backend.local
    )
    ordinals, parents, tokens = vocabulary.concatenate(
        to_ordinal(scores), parents, tokens + vocabulary.offset(logits.shape[-1])
    )
    negated, parents, tokens = lax.sort((-ordinals, parents, tokens), num_keys=3)
    return xla.finish(-negated, parents, tokens, (ordinals > INF_ORDINAL).any(-1), k)


def _differentiable(
    known: tuple[jax.Array, ...],
    logits: jax.Array,
    beam_scores: jax.Array,
    bitmask: jax.Array | None,
    *,
    k: int,
    normalize: bool,
    vocabulary: VocabularySplit,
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


def _limit(logits: jax.Array, *_: jax.Array | None, k: int, normalize: bool) -> str | None:
    if logits.shape[-2] > _MAX_KERNEL_BEAMS:
        return f"the kernel covers up to {_MAX_KERNEL_BEAMS} beams, not {logits.shape[-2]}"
    return too_wide(logits, k=k)


_beam_top_k = Op(
    "beam_top_k",
    "logits[K V] beam_scores[K] bitmask[K W]",
    xla=xla.beam_top_k,
    kernel="pallas_kernels.beam_top_k:beam_top_k",
    limit=_limit,
    differentiable=_differentiable,
    sharded=_beam_top_k_sharded,
    native="jaxdecode.native.ops:beam_top_k",
)
# For a shard, whose logits are shifted by the maximum over all shards.
_shifted_beam_top_k = dataclasses.replace(
    _beam_top_k, operands=f"{_beam_top_k.operands} shifts[K]", differentiable=None, sharded=None
)
