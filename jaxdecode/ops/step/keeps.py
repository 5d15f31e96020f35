"""Draws from the tokens that the rules keep, of those that the filters left.

The first draw is the one that the row would make with no rule, and it stands if it is kept.
Otherwise a second is made among the kept tokens alone. That is an exact draw from them, and a rule
that keeps everything changes no token. A row with a small top-k shows the rules only its list.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.core.history import History
from jaxdecode.core.rows import each_row
from jaxdecode.ops.kept_bans import bitmask_of
from jaxdecode.ops.step.effects import Call, Stacks, calls, when
from jaxdecode.ops.step.fused import NextToken, as_result, fused_step
from jaxdecode.sampling import noise
from jaxdecode.sampling.edits import WORD, Edits, Penalties
from jaxdecode.sampling.ranking import GROUP, cdiv, logit_ordinal
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import MAX_RACE, SamplingSettings

_HOLD_IDS = ("token", "top_tokens", "kept")


class Kept(NamedTuple):
    drawn: NextToken
    spared: jax.Array | None  # With `max_kept`, a bitmask of all but the tokens that rules cut.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Drawer:
    report: Report  # Not a raw one.
    backend: Backend

    def step(
        self, key: noise.Key, logits: jax.Array, settings: SamplingSettings, report: Report
    ) -> Step:
        return fused_step(key, logits, settings, Edits(), Penalties(), report, self.backend)


def draw_kept(
    rules: Stacks,
    history: History,
    logits: jax.Array,
    settings: SamplingSettings,
    report: Report,
    backend: Backend,
) -> Kept:
    """From `logits[rows, V]` that have had all their edits."""
    settings = jax.tree.map(jnp.atleast_1d, settings)
    return each_row(_draw_kept, logits, history, rules, settings, _Drawer(report, backend))


def _draw_kept(
    logits: jax.Array, history: History, rules: Stacks, settings: SamplingSettings, how: _Drawer
) -> Kept:
    key = history._noise
    assert key is not None
    keepers, size = list(calls(rules, history, "keeps")), history.vocab_size
    words = cdiv(len(logits), GROUP) * GROUP // WORD
    everything = jnp.full_like(history.length, 2**WORD - 1, jnp.uint32, shape=words)
    cut_among = functools.partial(_cut_among, keepers, key, settings, how)

    def from_a_list() -> Kept:
        most = min(1 if settings.greedy else settings.most or MAX_RACE, size)
        first = how.step(key, logits, settings, Report("filtered", most))
        assert first.top_tokens is not None and first.top_logprobs is not None
        padding = 0, max(MAX_RACE, how.report.top_n) - most  # One width gives one second draw.
        ids = jnp.pad(first.top_tokens, padding, constant_values=-1)
        logprobs = jnp.pad(first.top_logprobs, padding, constant_values=-jnp.inf)
        place = (ids == first.token).argmax().astype(jnp.int32)
        drawn, cut = cut_among(ids, logits[ids], logprobs, place)
        named: dict[str, Any] = {name: _ids_at(ids, getattr(drawn, name)) for name in _HOLD_IDS}
        drawn = dataclasses.replace(drawn, **named)
        bits = jnp.where(cut, jnp.uint32(1) << (ids % WORD).astype(jnp.uint32), 0)
        return Kept(drawn, everything.at[ids // WORD].subtract(bits))

    def from_the_row() -> Kept:
        first = how.step(key, logits, settings, Report("filtered"))
        ids = jnp.arange(size, dtype=jnp.int32)
        logprobs = _logprobs(first.cutoff, settings, logits[:size], ids)
        drawn, cut = cut_among(ids, logits[:size], logprobs, first.token)
        return Kept(
            drawn, bitmask_of(jnp.pad(jnp.where(cut, -jnp.inf, 0), (0, len(logits) - size)))
        )

    is_short: jax.Array | bool = settings.greedy or settings.only_races
    if settings.top_k is not None and not is_short:
        is_short = settings.limit(size) <= MAX_RACE
    if any(call.on is None for call in keepers) and isinstance(is_short, bool):
        kept = from_a_list() if is_short else from_the_row()
    else:
        wanted = [True if x.history._wanted is None else x.history._wanted for x in keepers]
        on = jnp.array(wanted).any()
        kept = Kept(
            as_result(how.step(key, logits, settings, how.report), settings, how.report), everything
        )
        if is_short is not False:
            kept = when(on & is_short, from_a_list, kept)
        if is_short is not True:
            kept = when(on & jnp.logical_not(is_short), from_the_row, kept)
    return kept if how.report.max_kept else Kept(kept.drawn, None)


def _ids_at(ids: jax.Array, places: jax.Array | None) -> jax.Array | None:
    """A negative entry is no place, and keeps its meaning."""
    return None if places is None else jnp.where(places < 0, places, ids[places.clip(0)])


def _cut_among(
    keepers: list[Call],
    key: noise.Key,
    settings: SamplingSettings,
    how: _Drawer,
    ids: jax.Array,
    logits: jax.Array,
    logprobs: jax.Array,
    first: jax.Array,
) -> tuple[NextToken, jax.Array]:
    """The draw, with places in `ids` for its tokens, and whether the rules cut each of those."""
    logprobs = lax.stop_gradient(logprobs)
    left, log_mass = logprobs > -jnp.inf, jnp.zeros_like(logprobs, shape=())
    for call in keepers:
        narrowed = functools.partial(_narrowed, call, ids, logprobs, left, log_mass)
        left, log_mass = when(call.on, narrowed, (left, log_mass))

    logits = jnp.where(left, logits, -jnp.inf)
    settings = SamplingSettings(settings.temperature, greedy=settings.greedy)
    step = how.step(key.derived(noise.SECOND_DRAW, 0), logits, settings, how.report)
    token = jnp.where(left[first] & (step.token >= 0), first, step.token)
    step = step._replace(token=token)
    if how.report.of:
        logprob = _logprobs(step.cutoff, settings, logits[token], token)
        step = step._replace(logprob=jnp.where(token < 0, 0.0, logprob))
    return as_result(step, settings, how.report), (logprobs > -jnp.inf) & ~left


def _narrowed(
    call: Call, ids: jax.Array, logprobs: jax.Array, left: jax.Array, log_mass: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The tokens that one more rule leaves, and their share of what the filters left."""
    seen = jnp.where(left, logprobs - log_mass, -jnp.inf)
    kept = left & call.flags(ids, seen, shape=str(len(ids)))
    best = when(
        ~kept.any(), lambda: seen.argmax().astype(jnp.int32), jnp.full_like(log_mass, -1, jnp.int32)
    )
    kept |= left & (jnp.arange(len(ids), dtype=jnp.int32) == best)
    for name, low, high in call.rule._ranges:  # A row with no token left fails.
        value = getattr(call.rule, name)
        kept &= (low <= value) & (value <= high)
    return kept, jax.nn.logsumexp(jnp.where(kept, logprobs, -jnp.inf))


def _logprobs(
    cutoff: Cutoff | None, settings: SamplingSettings, logits: jax.Array, ids: jax.Array
) -> jax.Array:
    """-inf for a token that was cut. The mask comes first, or a ban would spoil the gradient."""
    assert cutoff is not None
    survives = cutoff.cut.keeps(logit_ordinal(lax.stop_gradient(logits)), ids)
    scaled = jnp.where(survives, logits.astype(jnp.float32) - cutoff.top, 0.0) * settings.scale()
    return jnp.where(survives, scaled, -jnp.inf) - jnp.log(cutoff.mass)
