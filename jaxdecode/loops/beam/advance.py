"""One step of beam search at a time, by the rules of transformers."""

import dataclasses
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks, check_eos_ids
from jaxdecode.core.rows import each_row
from jaxdecode.loops.callbacks import Static
from jaxdecode.loops.eager.program import jit_when_eager
from jaxdecode.ops.beam_top_k import BeamCandidates, best_continuations

EarlyStopping: TypeAlias = bool | Literal["never"]
# Held as numbers, so that all three modes share a compiled loop.
_AT_ONCE, _NEVER = 1, 2
_HUGE = -1e30  # No finite logprob can take a higher score than this to -inf.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeamResult:
    """Each request's beams, best first. A beam with no output has score -inf and length 0.

    Attributes:
        tokens: int32[B, K, N], the new tokens with their EOS, padded with -1.
        lengths: int32[B, K], how many there are.
        scores: float32[B, K], the summed logprobs over `lengths ** length_penalty`.
        ok: bool[B], False for a request with no beam. If its logits or its traced parameters were
            bad, its scores are NaN.
    """

    tokens: jax.Array
    lengths: jax.Array
    scores: jax.Array
    ok: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeamState:
    """A search in progress. Every array has the request as its first axis.

    A beam is live if it is still being extended.

    Attributes:
        parents: int32[B, K], the beam that each live beam continues. Reorder the model's state by
            it. A beam that is not live names itself.
        next_tokens: int32[B, K], the tokens to feed the model then, or 0 if the beam is not live.
        done: bool[B], the requests that further steps leave unchanged.
        tokens: int32[B, K, N], the live beams' tokens, padded with -1.
        length: int32[B], how many each has.
        scores: float32[B, K], their summed logprobs, or -inf if the beam is not live.
        finished: The best beams that have ended so far. Its `ok` turns False on bad data.
        eos_ids: int32[B, E], as given to `beam_init`.
        length_penalty: float32[B], likewise.
        min_new_tokens: int32[B], likewise.
        early_stopping: int32[B], 0 for False, 1 for True and 2 for `"never"`.
    """

    parents: jax.Array
    next_tokens: jax.Array
    done: jax.Array
    tokens: jax.Array
    length: jax.Array
    scores: jax.Array
    finished: BeamResult
    eos_ids: jax.Array
    length_penalty: jax.Array
    min_new_tokens: jax.Array
    early_stopping: jax.Array


def beam_init(
    batch_size: int,
    *,
    num_beams: int,
    max_new_tokens: int,
    eos_ids: ArrayLike = (),
    length_penalty: ArrayLike = 1.0,
    early_stopping: EarlyStopping = False,
    min_new_tokens: ArrayLike = 0,
) -> BeamState:
    """Starts a beam search, for an engine that owns its loop.

    Args:
        batch_size: The number of requests, B.
        num_beams: The beams per request, K. Only the first is live until the first step.
        max_new_tokens: The length N of the output.
        eos_ids: As in `beam_search`.
        length_penalty: As in `beam_search`.
        early_stopping: As in `beam_search`.
        min_new_tokens: As in `beam_search`.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.beam_init(1, num_beams=2, max_new_tokens=4).scores.tolist()
        [[0.0, -inf]]
    """
    check = Checks("beam_init", batch=(Checks("beam_init").static_int("batch_size", batch_size),))
    return start_beams(
        check, num_beams, max_new_tokens, eos_ids, length_penalty, early_stopping, min_new_tokens
    )


def beam_step(
    beams: BeamState,
    logits: ArrayLike,
    *,
    normalize: bool = True,
    implementation: Implementation = "auto",
) -> BeamState:
    """Extends every request that is not done by one token.

    Args:
        beams: From `beam_init` or the last step.
        logits: float[B, K, V] or [B * K, V]. Those of a beam that is not live are ignored, so the
            first step may repeat the prefill's logits K times.
        normalize: False if `logits` are logprobs already, and must be added as they are.
        implementation: As in `beam_top_k`.

    Returns:
        The new state. Reorder the model's state by its `parents`, feed the model its
        `next_tokens`, and step again until all are `done`.

    Example:
        >>> import jaxdecode
        >>> beams = jaxdecode.beam_init(1, num_beams=2, max_new_tokens=4)
        >>> beams = jaxdecode.beam_step(beams, [[[1, 0, 2], [1, 0, 2]]])
        >>> beams.parents.tolist(), beams.next_tokens.tolist(), beams.done.tolist()
        ([[0, 0]], [[2, 0]], [False])
    """
    check = Checks("beam_step")
    _check_state(check, beams)
    batch, num_beams = beams.scores.shape
    logits = check.logits("logits", logits)
    if logits.shape[:-1] not in ((batch, num_beams), (batch * num_beams,)):
        need = f"of shape [{batch}, {num_beams}, V] or [{batch * num_beams}, V], a row per beam"
        raise check.error("logits", f"shape {logits.shape}", need)
    backend = Backend.resolve(check, implementation, logits)
    logits = logits.reshape(batch, num_beams, logits.shape[-1])
    normalize, k = check.flag("normalize", normalize), candidates_needed(beams)
    return extend(beams, continuations(logits, beams.scores, None, k, normalize, backend))


def continuations(
    logits: jax.Array,
    scores: jax.Array,
    bitmask: jax.Array | None,
    k: int,
    normalize: bool,
    backend: Backend,
) -> BeamCandidates:
    """The best `k` of each request. Their sums saturate, since -inf would stand for a ban."""
    rebased, base = each_row(_rebased, scores)
    best = best_continuations(logits, rebased, bitmask, k=k, normalize=normalize, backend=backend)
    return best._replace(scores=each_row(_restored, best.scores, base))


def candidates_needed(beams: BeamState) -> int:
    """Enough that K of them go on even if every EOS of every beam is among them."""
    return (1 + beams.eos_ids.shape[-1]) * beams.scores.shape[-1]


def extend(
    beams: BeamState,
    best: BeamCandidates,
    spelt: jax.Array | None = None,
    others: BeamCandidates | None = None,
) -> BeamState:
    """The beams after a step whose `best` continuations are given.

    Those that an automaton has `spelt` end without an EOS, and the `others` then go on instead.
    """
    return each_row(_advance_beams, beams, best, spelt, others or best)


def beam_finalize(beams: BeamState) -> BeamResult:
    """The best beams of each request. In one that is not done, unfinished beams count as ended.

    Args:
        beams: From `beam_step`.

    Example:
        >>> import jaxdecode
        >>> beams = jaxdecode.beam_init(1, num_beams=2, max_new_tokens=2)
        >>> beams = jaxdecode.beam_step(beams, [[[1, 0, 2], [1, 0, 2]]])
        >>> jaxdecode.beam_finalize(beams).tokens.tolist()
        [[[2, -1], [0, -1]]]
    """
    _check_state(Checks("beam_finalize"), beams)
    return each_row(_finalize_beams, beams)


def start_beams(
    check: Checks,
    num_beams: int,
    max_new_tokens: int,
    eos_ids: ArrayLike,
    length_penalty: ArrayLike,
    early_stopping: object,
    min_new_tokens: ArrayLike,
) -> BeamState:
    """`beam_init`, with errors in the name of the op that `check` belongs to."""
    if not isinstance(early_stopping, str):
        early_stopping = check.flag("early_stopping", early_stopping)
    elif early_stopping != "never":
        raise check.error("early_stopping", repr(early_stopping), "True, False or 'never'")
    shape = (
        *check.batch,
        check.static_int("num_beams", num_beams, low=1),
        check.static_int("max_new_tokens", max_new_tokens, low=1),
    )
    return _start_beams(
        check_eos_ids(check, eos_ids),
        check.reals("length_penalty", length_penalty),
        check.ints("min_new_tokens", min_new_tokens, low=0),
        check.ints("early_stopping", _NEVER if early_stopping == "never" else int(early_stopping)),
        Static(shape),
    )


def _check_state(check: Checks, beams: object) -> None:
    if not isinstance(beams, BeamState):
        raise check.type_error("beams", type(beams).__name__, "a BeamState, from beam_init")


@jit_when_eager
def _start_beams(
    eos_ids: jax.Array,
    length_penalty: jax.Array,
    min_new_tokens: jax.Array,
    early_stopping: jax.Array,
    shape: tuple[int, int, int],
) -> BeamState:
    batch, num_beams, _ = shape
    ok = jnp.broadcast_to(jnp.isfinite(length_penalty) & (min_new_tokens >= 0), (batch,))
    beam = jnp.broadcast_to(jnp.arange(num_beams, dtype=jnp.int32), (batch, num_beams))
    tokens, zeros = jnp.full(shape, -1, jnp.int32), jnp.zeros_like(beam)
    unfilled = jnp.full_like(beam, -jnp.inf, jnp.float32)
    return BeamState(
        parents=beam,
        next_tokens=zeros,
        done=~ok,
        tokens=tokens,
        length=zeros[:, 0],
        scores=jnp.where((beam == 0) & ok[:, None], 0, unfilled),
        finished=BeamResult(tokens, zeros, unfilled, ok),
        eos_ids=jnp.broadcast_to(eos_ids, (batch, eos_ids.shape[-1])),
        length_penalty=jnp.broadcast_to(length_penalty, (batch,)),
        min_new_tokens=jnp.broadcast_to(min_new_tokens, (batch,)),
        early_stopping=jnp.broadcast_to(early_stopping, (batch,)),
    )


# The functions below see one request.


def _rebased(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    best = scores.max()
    base = jnp.where((best < _HUGE) & (best > -jnp.inf), best, 0.0)
    return scores - base, base


def _restored(scores: jax.Array, base: jax.Array) -> jax.Array:
    lowest = jnp.finfo(jnp.float32).min
    return jnp.where(scores > -jnp.inf, jnp.maximum(scores + base, lowest), scores)


def _advance_beams(
    beams: BeamState, best: BeamCandidates, spelt: jax.Array | None, others: BeamCandidates
) -> BeamState:
    num_beams, size = beams.tokens.shape
    length = beams.length + jnp.int32(~beams.done)

    def is_eos(tokens: jax.Array) -> jax.Array:
        return (tokens[:, None] == beams.eos_ids[None]).any(-1)

    def extended(parents: jax.Array, tokens: jax.Array) -> jax.Array:
        newest = jnp.arange(size, dtype=jnp.int32)[None] == beams.length
        return jnp.where(newest, tokens[:, None], beams.tokens[jnp.maximum(parents, 0)])

    # Nothing is renormalised after a ban, so dropping these equals banning them in the logprobs.
    real = (best.tokens >= 0) & ~(is_eos(best.tokens) & (length <= beams.min_new_tokens))
    ends = is_eos(best.tokens) | (length >= size) | (False if spelt is None else spelt)
    totals = jnp.where(real & ends & (real.cumsum() <= num_beams), best.scores, -jnp.inf)
    finished = _keep_best(beams, extended(best.parents, best.tokens), length, totals)
    ok = finished.ok & ~jnp.isnan(best.scores).any()

    goes_on = (others.tokens >= 0) & ~is_eos(others.tokens) & (length < size) & ok
    scores, chosen = jax.lax.top_k(jnp.where(goes_on, others.scores, -jnp.inf), num_beams)
    parents, tokens = others.parents[chosen], others.tokens[chosen]
    done = ~_can_improve(beams, scores[0], length, finished.scores[-1])
    live = (scores > -jnp.inf) & ~done
    return dataclasses.replace(
        beams,
        parents=jnp.where(live, parents, jnp.arange(num_beams, dtype=jnp.int32)),
        next_tokens=jnp.where(live, tokens, 0),
        done=done,
        tokens=jnp.where(live[:, None], extended(parents, tokens), -1),
        length=length,
        scores=jnp.where(live, scores, -jnp.inf),
        finished=dataclasses.replace(finished, ok=ok),
    )


def _can_improve(
    beams: BeamState, best_live: jax.Array, length: jax.Array, worst_finished: jax.Array
) -> jax.Array:
    hopeful = (beams.early_stopping == _NEVER) & (beams.length_penalty > 0)
    horizon = jnp.where(hopeful, beams.tokens.shape[-1], length)
    satisfied = (beams.early_stopping == _AT_ONCE) & (worst_finished > -jnp.inf)
    return ~satisfied & (_score(best_live, horizon, beams.length_penalty) > worst_finished)


def _score(total: jax.Array, length: jax.Array, length_penalty: jax.Array) -> jax.Array:
    # However extreme the penalty, a real beam must not look like an unfilled one.
    limits = jnp.finfo(jnp.float32)
    divisor = jnp.clip(length.astype(jnp.float32) ** length_penalty, limits.tiny, limits.max)
    return jnp.where(total > -jnp.inf, jnp.maximum(total / divisor, limits.min), -jnp.inf)


def _keep_best(
    beams: BeamState, tokens: jax.Array, length: jax.Array, totals: jax.Array
) -> BeamResult:
    """Merges beams that end at `length` into the finished ones. The older wins a tie."""
    old = beams.finished
    scores = jnp.concatenate([old.scores, _score(totals, length, beams.length_penalty)])
    scores, best = jax.lax.top_k(scores, len(old.scores))
    lengths = jnp.concatenate([old.lengths, jnp.broadcast_to(length, totals.shape)])
    return BeamResult(jnp.concatenate([old.tokens, tokens])[best], lengths[best], scores, old.ok)


def _finalize_beams(beams: BeamState) -> BeamResult:
    totals = jnp.where(beams.length > 0, beams.scores, -jnp.inf)
    best = _keep_best(beams, beams.tokens, beams.length, totals)
    return BeamResult(
        jnp.where(best.ok, best.tokens, -1),
        jnp.where(best.ok, best.lengths, 0),
        jnp.where(best.ok, best.scores, jnp.nan),
        best.ok & (best.lengths[0] > 0),
    )
