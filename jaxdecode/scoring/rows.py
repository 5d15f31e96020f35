"""The `Score` of a few rows whose logits are at hand, as a function that JAX can differentiate."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.ops.cutoff import find_cutoff
from jaxdecode.ops.top_k import largest
from jaxdecode.sampling.ranking import Cut, logit_ordinal
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import VocabularySplit
from jaxdecode.scoring.divergence import Softmax, divergence, top_outcomes
from jaxdecode.scoring.result import Score
from jaxdecode.scoring.sums import Distribution, distribution, listed
from jaxdecode.scoring.teacher import TeacherRows
from jaxdecode.xla import edits


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is static in a call."""

    chunk: int
    backend: Backend
    precision: str | None
    on_cpu: bool
    beta: float
    raw: bool
    top_n: int


class Rows(NamedTuple):
    """The operands that have batch axes. The shapes are those of one row."""

    hidden: jax.Array  # [D]
    tokens: jax.Array  # [N]
    kept: jax.Array | None  # [K]
    bitmask: jax.Array | None  # [W]
    teacher: TeacherRows | None
    soft_cap: jax.Array | None  # [1]
    settings: SamplingSettings  # []
    extra: Any = None  # A pytree that goes along with each row, for the caller.


def from_all_logits(plan: Plan, rows: Rows, logits: jax.Array) -> Score:
    """For `logits[rows, V]`, before the cap. A teacher's are in `rows`, unless it lists its top."""
    backend, tokens, settings = plan.backend, rows.tokens, rows.settings
    vocabulary, size = backend.vocabulary, logits.shape[1] * backend.vocabulary.shards
    raw = _capped(logits, rows.soft_cap)
    logits = _masked(raw, rows.bitmask, vocabulary)
    found = distribution(
        logits, tokens, settings, backend, kept=rows.kept, stores=True, entropy=True
    )
    score = Score(found.logprobs(tokens, settings, size), found.entropy())

    unfiltered = SamplingSettings(temperature=settings.temperature, greedy=settings.greedy)
    is_whole = rows.kept is None and _is_like(settings, unfiltered)
    if (teacher := rows.teacher) is not None:
        fixed = lax.stop_gradient(unfiltered)
        cutoff = found.cutoff
        if not is_whole:
            cutoff = find_cutoff(lax.stop_gradient(logits), fixed, backend=backend)
        if teacher.logits is None:
            assert teacher.tokens is not None and teacher.logprobs is not None
            top = teacher.tokens, teacher.logprobs
            value = divergence(*top_outcomes(logits, cutoff, *top, unfiltered, backend), plan.beta)
        else:
            theirs = _masked(_capped(teacher.logits, teacher.soft_cap), rows.bitmask, vocabulary)
            models = (theirs, find_cutoff(theirs, fixed, backend=backend)), (logits, cutoff)
            p, q = (Softmax.of_row(x, cut, unfiltered, vocabulary) for x, cut in models)
            value = divergence(p, q, plan.beta, vocabulary)
        score = dataclasses.replace(score, divergence=value)

    if plan.raw or plan.top_n:
        is_raw = is_whole and rows.bitmask is None and _is_like(settings, SamplingSettings())
        score = _with_raw(score, plan, raw, tokens, found if is_raw else None)
    return score


def from_listed_logits(rows: Rows, ids: jax.Array, logits: jax.Array, size: int) -> Score:
    """For the `logits` of `ids[rows, N + K]`: the scored tokens, and then the distinct kept ids."""
    logits, count = _capped(logits, rows.soft_cap), rows.tokens.shape[1]
    if rows.bitmask is not None:
        logits = jnp.where(jax.vmap(edits.is_set)(rows.bitmask, ids), logits, -jnp.inf)
    found = listed(logits[:, count:], ids[:, count:], rows.settings)
    found = found._replace(
        sums=found.sums._replace(own=logits[:, :count]),
        outside=(rows.tokens[:, :, None] != ids[:, None, count:]).all(2),
    )
    return Score(found.logprobs(rows.tokens, rows.settings, size), found.entropy())


def _with_raw(
    score: Score, plan: Plan, logits: jax.Array, tokens: jax.Array, known: Distribution | None
) -> Score:
    """Adds the fields that describe the model's own softmax, which may be `known` already."""
    backend, count = plan.backend, tokens.shape[1]
    vocabulary, fixed, ids = backend.vocabulary, lax.stop_gradient(logits), tokens
    if plan.top_n:
        best = largest(fixed, plan.top_n, backend, flush=True).indices
        ids, known = jnp.concatenate([tokens, best], axis=1), None
    found = known or distribution(logits, ids, SamplingSettings(), backend, stores=True)
    logprobs = found.logprobs(ids, SamplingSettings(), logits.shape[1] * vocabulary.shards)
    if plan.top_n:
        top = logprobs[:, count:]
        best = jnp.where(top > -jnp.inf, best, -1)
        score = dataclasses.replace(score, top_tokens=best, top_logprobs=top)
    if not plan.raw:
        return score

    def rank(through: Cut) -> jax.Array:
        ahead = through.keeps(logit_ordinal(fixed), vocabulary.ids(logits.shape[1])[None])
        return vocabulary.sum(ahead.sum(1, jnp.int32))

    own = logit_ordinal(vocabulary.take(fixed, tokens))
    ranks = lax.map(rank, Cut(own.T[..., None], tokens.T[..., None])).T
    ranks = jnp.where((tokens >= 0) & ~jnp.isnan(logprobs[:, :count]), ranks, 0)
    return dataclasses.replace(score, raw_logprob=logprobs[:, :count], rank=ranks)


def blank(plan: Plan, rows: Rows, count: int, ids: int) -> Score:
    """The fields that a call asks for, in `count` rows of padding with so many `ids` each."""
    of_token, of_row = jnp.zeros((count, ids), jnp.float32), jnp.zeros(count, jnp.float32)
    score = Score(of_token, of_row, None if rows.teacher is None else of_row)
    if plan.raw:
        score = dataclasses.replace(score, raw_logprob=of_token, rank=of_token.astype(jnp.int32))
    if plan.top_n:
        top = jnp.full((count, plan.top_n), -1, jnp.int32)
        logprobs = jnp.full(top.shape, -jnp.inf, jnp.float32)
        score = dataclasses.replace(score, top_tokens=top, top_logprobs=logprobs)
    return score


def _is_like(a: SamplingSettings, b: SamplingSettings) -> bool:
    """Whether the same settings are on in both."""
    return a.greedy == b.greedy and len(jax.tree.leaves(a)) == len(jax.tree.leaves(b))


def _masked(logits: jax.Array, bitmask: jax.Array | None, vocabulary: VocabularySplit) -> jax.Array:
    if bitmask is None:
        return logits
    return jnp.where(edits.unpack(bitmask, logits.shape[1], vocabulary), logits, -jnp.inf)


def _capped(logits: jax.Array, soft_cap: jax.Array | None) -> jax.Array:
    """In float32. It cannot lift a ban."""
    logits = logits.astype(jnp.float32)
    if soft_cap is None:
        return logits
    valid = (soft_cap > 0) & (soft_cap < jnp.inf)
    cap = jnp.where(valid, soft_cap, 1.0)
    # What is not finite stays out of the quotient, whose gradient would be NaN.
    finite = jnp.isfinite(logits)
    unit = jnp.where(finite, jnp.tanh(jnp.where(finite, logits, 0.0) / cap), 1.0)
    capped = jnp.where(logits > -jnp.inf, cap * unit, lax.stop_gradient(logits))
    return jnp.where(valid, capped, jnp.nan)
