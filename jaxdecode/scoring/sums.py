"""The sums over a row's survivors that give a logprob or an entropy.

The survivors are those of a cut, or those that an earlier draw kept. Either way the
logits' gradient is one elementwise function of them, so it stores nothing as wide as they are.
Only several ids a row add a scatter to it.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.ops.cutoff import find_cutoff, normalised, scaled_logits, weigh
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.ranking import (
    INF_ORDINAL,
    INT_MAX,
    INT_MIN,
    MIN_ORDINAL,
    Cut,
    flushed,
    from_ordinal,
    logit_ordinal,
    select,
    to_ordinal,
)
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import VocabularySplit, vary
from jaxdecode.sampling.transforms import any_row, differentiated_as
from jaxdecode.scoring.replay import (
    Members,
    best_members,
    certain_if_alone,
    count_ids,
    distinct,
    select_rows,
)
from jaxdecode.xla import summary

T = TypeVar("T")


class Sums(NamedTuple):
    """For each row. A scaled logit is `(logit - max) / temperature`, and a weight is its `exp`.

    What a caller does not use compiles to nothing.
    """

    mass: jax.Array  # [rows]. Of the survivors' weights, and 0 in a bad row.
    moment: jax.Array  # [rows]. The sum of weights times scaled logits.
    own: jax.Array | None = None  # [rows, N]. The scaled logits of the scored tokens, if any.

    def logprobs(self, tokens: jax.Array, size: int) -> jax.Array:
        """Of the scored `tokens[rows, N]`, in a vocabulary of `size`."""
        assert self.own is not None
        known = (tokens >= 0) & (tokens < size)
        logprobs = normalised(self.own, self.mass[:, None])
        return jnp.where(tokens == -1, 0.0, jnp.where(known, logprobs, jnp.nan))

    def entropy(self, known: jax.Array | None = None) -> jax.Array:
        """If its value is `known` from an earlier pass, its gradient saves one over the logits."""
        good = self.mass > 0
        mass = jnp.where(good, self.mass, 1.0)
        moment = self.moment
        if known is not None:
            value = lax.stop_gradient((jnp.log(mass) - known) * mass)
            moment = differentiated_as(lambda x: x, value, moment)
        return jnp.where(good, jnp.log(mass) - jnp.where(good, moment, 0.0) / mass, jnp.nan)


def sums(
    logits: jax.Array,
    tokens: jax.Array | None,
    kept: jax.Array | None,
    wanted: jax.Array,
    settings: SamplingSettings,
    backend: Backend,
) -> Sums:
    """The sums of `logits[rows, V]`. They mean nothing in a row that is not `wanted`.

    `tokens` is `[rows, N]`. With `kept`, N is 1, and that token joins the survivors.
    """
    x, fixed = lax.stop_gradient((logits, settings))
    if tokens is not None:
        tokens = jnp.broadcast_to(tokens, (len(x), tokens.shape[1]))
    if kept is None:
        (values, cutoff), members = _measure(x, tokens, fixed, backend), None
    else:
        kept = jnp.broadcast_to(kept, (len(x), kept.shape[-1]))
        values, cutoff, members = _replay(x, tokens, kept, wanted, fixed, backend)
    formula = jax.checkpoint(functools.partial(_formula, backend.vocabulary))
    return differentiated_as(formula, values, logits, tokens, settings, cutoff, members)


def listed_sums(
    logits: jax.Array, ids: jax.Array, tokens: jax.Array | None, settings: SamplingSettings
) -> tuple[Sums, Cutoff]:
    """The sums over `ids[rows, K]` alone, which are distinct or -1, given only their `logits`."""
    logits = certain_if_alone(logits.astype(jnp.float32), (ids >= 0).sum(1))
    logits = jnp.where(ids >= 0, logits, -jnp.inf)
    best = summary.best(to_ordinal(flushed(lax.stop_gradient(logits))), ids)
    cutoff = _cutoff(*best, settings)
    return _add_up(cutoff, ids, logits, tokens, settings), cutoff


def _replay(
    logits: jax.Array,
    tokens: jax.Array | None,
    kept: jax.Array,
    wanted: jax.Array,
    settings: SamplingSettings,
    backend: Backend,
) -> tuple[Sums, Cutoff, Members]:
    """The sums over what `kept` stands for. Unless some row overflowed, it reads only those ids."""
    vocabulary = backend.vocabulary
    size, axes = logits.shape[-1] * vocabulary.shards, vocabulary.row_axes(logits)
    overflowed = wanted & (count_ids(kept, size) == 0)
    members = Members.listed(kept, tokens, size)
    ids = members.flipped
    listed = *listed_sums(vocabulary.take(logits, ids), ids, tokens, settings), members
    listed = vary(listed, axes)

    def with_whole_rows() -> tuple[Sums, Cutoff, Members]:
        members, good = best_members(logits, kept, tokens, overflowed, backend)
        whole = _measure_members(logits, tokens, settings, members, good, vocabulary)
        return select_rows(overflowed, vary((*whole, members), axes), listed)

    return lax.cond(any_row(overflowed.any()), with_whole_rows, lambda: listed)


def _measure(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: SamplingSettings,
    backend: Backend,
) -> tuple[Sums, Cutoff]:
    """The sums over what the filters keep, and its cutoff."""
    cutoff, vocabulary = find_cutoff(logits, settings, backend=backend), backend.vocabulary
    ids = vocabulary.ids(logits.shape[-1])[None]
    weights, scaled = weigh(scaled_logits(cutoff, settings, logits, ids))
    # The cutoff has a mass too, but a CPU stores the operands of a sum that is not one of two.
    mass, moment = vocabulary.sum(summary.row_sums(weights, weights * scaled))
    known = jnp.where(jnp.isnan(cutoff.top), 0.0, cutoff.mass)
    own = _own(cutoff, settings, logits, tokens, vocabulary)
    return Sums(known, moment / mass * known, own), cutoff


def _own(
    cutoff: Cutoff,
    settings: SamplingSettings,
    logits: jax.Array,
    tokens: jax.Array | None,
    vocabulary: VocabularySplit,
) -> jax.Array | None:
    if tokens is None:
        return None
    return scaled_logits(cutoff, settings, vocabulary.take(logits, tokens), tokens)


def _measure_members(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: SamplingSettings,
    members: Members,
    good: jax.Array,
    vocabulary: VocabularySplit,
) -> tuple[Sums, Cutoff]:
    """`_measure`, for the distribution over `members`. It reads the whole row twice."""

    def best_member(x: jax.Array, members: Members) -> tuple[jax.Array, jax.Array]:
        x, ids = members.only(x, vocabulary)
        return summary.best(logit_ordinal(x), ids, rank=2)

    def add_up(
        x: jax.Array, members: Members, shared: tuple[Cutoff, SamplingSettings]
    ) -> tuple[jax.Array, jax.Array]:
        x, ids = members.only(x, vocabulary)
        cutoff, settings = jax.tree.map(lambda value: value[None], shared)
        weights, scaled = weigh(scaled_logits(cutoff, settings, x, ids))
        return summary.row_sums(*summary.sums(weights, weights * scaled))

    # Without a barrier, XLA would store what the two passes have in common, or both their masks.
    best = jax.vmap(best_member)(logits, members)
    best, logits, members = lax.optimization_barrier((best, logits, members))
    cutoff = _cutoff(
        *summary.best(*vocabulary.concatenate(*(x[:, None] for x in best))), settings, good
    )
    shared = _for_each_row((cutoff, settings), len(logits))
    mass, moment = vocabulary.sum(jax.vmap(add_up)(logits, members, shared))
    return Sums(mass, moment, _own(cutoff, settings, logits, tokens, vocabulary)), cutoff


def _cutoff(
    top: jax.Array, best: jax.Array, settings: SamplingSettings, good: jax.Array | bool = True
) -> Cutoff:
    """With no mass yet, from the ordinal and the id of the best survivor."""
    greedy = settings.greedy | (settings.limit(INT_MAX) == 1)
    cut = select(greedy, Cut(top, best), Cut.at(MIN_ORDINAL))
    good &= (top > -INF_ORDINAL) & (top < INF_ORDINAL) & in_range(settings)
    return select(good, Cutoff(from_ordinal(top), cut, jnp.float32(1)), Cutoff.of_bad_row())


def _for_each_row(tree: T, rows: int) -> T:
    return jax.tree.map(lambda value: jnp.broadcast_to(value, (rows, *value.shape[1:])), tree)


def _formula(
    vocabulary: VocabularySplit,
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: SamplingSettings,
    cutoff: Cutoff,
    members: Members | None,
) -> Sums:
    """The sums as JAX differentiates them, with the survivors held fixed."""
    if tokens is not None and tokens.shape[1] != 1:
        return _formula_for_several(vocabulary, logits, tokens, settings, cutoff)
    if members is None:
        ids = vocabulary.ids(logits.shape[1])[None]
        return vocabulary.sum(_add_up(cutoff, ids, logits, tokens, settings))

    def one_row(
        x: jax.Array, members: Members, shared: tuple[Cutoff, jax.Array | None, SamplingSettings]
    ) -> Sums:
        x, ids = members.only(x, vocabulary)
        cutoff, token, settings = jax.tree.map(lambda value: value[None], shared)
        return jax.tree.map(lambda x: x.sum(0), _add_up(cutoff, ids, x, token, settings))

    shared = _for_each_row((cutoff, tokens, settings), len(logits))
    return vocabulary.sum(jax.vmap(one_row)(logits, members, shared))


def _formula_for_several(
    vocabulary: VocabularySplit,
    logits: jax.Array,
    tokens: jax.Array,
    settings: SamplingSettings,
    cutoff: Cutoff,
) -> Sums:
    """A mask for each token would cost a pass, so they are gathered, and left out of the one pass.

    The whole gradient of a token then comes through the gather, and is rounded once.
    """
    ids = distinct(tokens, logits.shape[1] * vocabulary.shards)
    everything = Cut(*[jnp.full_like(cutoff.cut.last, INT_MIN)] * 2)
    others = _formula(vocabulary, logits, None, settings, cutoff, Members(everything, ids))
    values = jnp.where(ids >= 0, vocabulary.take(logits, ids).astype(jnp.float32), -jnp.inf)
    listed = _add_up(cutoff, ids, values, None, settings)
    places = jax.vmap(functools.partial(jnp.searchsorted, method="scan_unrolled"))(
        lax.sort(tokens), tokens
    )
    own = jnp.take_along_axis(scaled_logits(cutoff, settings, values, ids), places, axis=1)
    return Sums(others.mass + listed.mass, others.moment + listed.moment, own)


def _add_up(
    cutoff: Cutoff,
    ids: jax.Array,
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: SamplingSettings,
) -> Sums:
    """For at most one token a row."""
    scaled = scaled_logits(cutoff, settings, logits, ids)
    weights, finite = weigh(scaled)
    # A mask and not a gather, so that the token's gradient is `1 - p` before it is rounded.
    own = None if tokens is None else jnp.where(ids == tokens, scaled, 0.0).sum(-1, keepdims=True)
    return Sums(weights.sum(-1), (weights * finite).sum(-1), own)
