"""The sums over a row's survivors that give a logprob or an entropy.

The survivors are those of a cut, or those that an earlier draw kept. The values come from the
sampler's own code, so they have the bits that a draw reported. The logits' gradient is one
elementwise function of them, and stores nothing as wide. Only several ids a row add a scatter.
"""

import dataclasses
import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.ops.cutoff import exact_sum, normalised, scaled_logits, weigh
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.ranking import (
    INF_ORDINAL,
    INT_MAX,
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
from jaxdecode.scoring.moment import in_one_pass, in_two_passes, takes_one_pass
from jaxdecode.scoring.replay import Members, best_members, count_ids, distinct, select_rows
from jaxdecode.xla import summary

T = TypeVar("T")


class Sums(NamedTuple):
    """For each row. A scaled logit is `(logit - max) / temperature`, and a weight is its `exp`."""

    mass: jax.Array  # [rows]. Of the survivors' weights.
    moment: jax.Array  # [rows]. The sum of weights times scaled logits.
    own: jax.Array | None = None  # [rows, N]. The logits of the scored tokens, if there are any.


class Distribution(NamedTuple):
    """What each row draws from. What a caller does not use compiles to nothing."""

    sums: Sums  # They have the gradients.
    cutoff: Cutoff  # Its `top` is NaN in a bad row.
    outside: jax.Array | None = None  # [rows, N]. In a replay, the tokens that were not kept.
    banned: jax.Array | None = None  # [rows]. In a replay, whether all that were are -inf.

    def logprobs(self, tokens: jax.Array, settings: SamplingSettings, size: int) -> jax.Array:
        """Of the scored `tokens[rows, N]`, in a vocabulary of `size`."""
        assert self.sums.own is not None
        usable = self.sums.own < jnp.inf
        own = jnp.where(usable, self.sums.own, -jnp.inf)
        if self.outside is not None and self.banned is not None:
            own = jnp.where(self.banned[:, None] & ~self.outside, 0.0, own)  # As in `listed`.
        scaled = scaled_logits(self.cutoff, settings, own, tokens)
        logprobs = normalised(scaled, self.sums.mass[:, None])
        if self.outside is not None and self.banned is not None:
            # Such a token joins the survivors, so `logprobs` holds its odds against them.
            possible = logprobs > -jnp.inf
            joined = jax.nn.log_sigmoid(jnp.where(possible, logprobs, 0.0))
            joined = jnp.where(_is_greedy(settings).reshape(-1, 1), 0.0, joined)
            joined = jnp.where(possible, joined, logprobs)
            alone = (own > -jnp.inf) & jnp.reshape(in_range(settings), (-1, 1))
            joined = jnp.where(self.banned[:, None], jnp.where(alone, 0.0, jnp.nan), joined)
            logprobs = jnp.where(self.outside, joined, logprobs)
        known = (tokens >= 0) & (tokens < size) & usable
        return jnp.where(tokens == -1, 0.0, jnp.where(known, logprobs, jnp.nan))

    def entropy(self) -> jax.Array:
        good = ~jnp.isnan(self.cutoff.top)
        mass, moment = jnp.where(good, self.sums.mass, 1.0), jnp.where(good, self.sums.moment, 0.0)
        return jnp.where(good, jnp.log(mass) - moment / mass, jnp.nan)


def distribution(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: SamplingSettings,
    backend: Backend,
    *,
    kept: jax.Array | None = None,
    wanted: jax.Array | bool = True,
    stores: bool = False,
    entropy: bool = False,
) -> Distribution:
    """Of `logits[rows, V]`, for scoring `tokens[rows, N]`. A row not `wanted` means nothing.

    A caller with few rows says that it `stores` float32 copies of them, which is faster on a CPU.
    One that will read the `entropy` says so too, and the native call then finds it with the cut.
    """
    x, fixed = lax.stop_gradient((logits, settings))
    if tokens is not None:
        tokens = jnp.broadcast_to(tokens, (len(x), tokens.shape[1]))
    own = None if tokens is None else backend.vocabulary.take(x, tokens).astype(jnp.float32)
    if kept is None:
        found, members = _measure(x, fixed, backend, stores, entropy), None
    else:
        kept = jnp.broadcast_to(kept, (len(x), kept.shape[-1]))
        found, members = _replay(x, kept, wanted, fixed, backend, stores)
        if tokens is not None and own is not None:
            found = found._replace(outside=~members.has(tokens, own))
    survivors = members.mask(x, backend.vocabulary) if members is not None and stores else members
    formula = jax.checkpoint(functools.partial(_formula, backend.vocabulary))
    values = found.sums._replace(own=own)
    sums = differentiated_as(formula, values, logits, tokens, settings, found.cutoff, survivors)
    return found._replace(sums=sums)


def listed(logits: jax.Array, ids: jax.Array, settings: SamplingSettings) -> Distribution:
    """Over `ids[rows, K]` alone, which are distinct or -1, given only their `logits`."""
    logits = jnp.where(ids >= 0, logits.astype(jnp.float32), -jnp.inf)
    banned = (logits == -jnp.inf).all(1)
    # A lone survivor is certain, even a forced token whose logit is -inf.
    logits = jnp.where((banned & ((ids >= 0).sum(1) == 1))[:, None] & (ids >= 0), 0.0, logits)
    cutoff = _cutoff(*summary.best(to_ordinal(flushed(lax.stop_gradient(logits))), ids), settings)
    weights, scaled = weigh(cutoff, settings, logits, ids)
    return Distribution(Sums(exact_sum(weights), (weights * scaled).sum(1)), cutoff, banned=banned)


def _measure(
    logits: jax.Array,
    settings: SamplingSettings,
    backend: Backend,
    stores: bool,
    entropy: bool = False,
) -> Distribution:
    """Over what the filters keep."""
    if entropy and takes_one_pass(backend):
        cutoff, moment = in_one_pass(logits, settings, None, backend=backend)
    else:
        cutoff, moment = in_two_passes(logits, settings, backend, stores=stores)
    return Distribution(Sums(cutoff.mass, moment), cutoff)


def _replay(
    logits: jax.Array,
    kept: jax.Array,
    wanted: jax.Array | bool,
    settings: SamplingSettings,
    backend: Backend,
    stores: bool,
) -> tuple[Distribution, Members]:
    """Over what `kept` stands for. Unless some row overflowed, it reads only those ids."""
    vocabulary = backend.vocabulary
    size, axes = logits.shape[-1] * vocabulary.shards, vocabulary.row_axes(logits)
    overflowed, ids = wanted & (count_ids(kept, size) == 0), distinct(kept, size)
    few = vary((listed(vocabulary.take(logits, ids), ids, settings), Members.listed(ids)), axes)

    def with_whole_rows() -> tuple[Distribution, Members]:
        members, count, good = best_members(logits, kept, overflowed, backend)
        if takes_one_pass(backend):
            found = _measure_best(logits, settings, count, members.flipped, backend)
        elif stores:
            only = jnp.where(members.mask(logits, vocabulary), logits, -jnp.inf)
            found = _measure(only, settings, backend, stores)
        else:
            found = _measure_members(logits, settings, members, vocabulary)
        cutoff = select(good, found.cutoff, Cutoff.of_bad_row())
        found = found._replace(cutoff=cutoff, banned=jnp.zeros_like(good))
        return select_rows(overflowed, vary((found, members), axes), few)

    return lax.cond(any_row(overflowed.any()), with_whole_rows, lambda: few)


def _measure_best(
    logits: jax.Array,
    settings: SamplingSettings,
    count: jax.Array,
    bans: jax.Array,
    backend: Backend,
) -> Distribution:
    """Over the best `count` tokens that are not among `bans`, by the native call."""
    best = dataclasses.replace(settings, top_k=count)
    found, moment = in_one_pass(logits, best, bans if bans.size else None, backend=backend)
    # A token that was not kept is scored too, so the cut must not hide it.
    cutoff = _cutoff(to_ordinal(found.top), found.cut.last, settings)
    return Distribution(Sums(found.mass, moment), cutoff)


def _measure_members(
    logits: jax.Array, settings: SamplingSettings, members: Members, vocabulary: VocabularySplit
) -> Distribution:
    """Over `members`, with no copy of the logits. It reads the whole row twice."""

    def best_member(x: jax.Array, members: Members) -> tuple[jax.Array, jax.Array]:
        x, ids = members.only(x, vocabulary)
        return summary.best(logit_ordinal(x), ids, rank=2)

    def add_up(
        x: jax.Array, members: Members, shared: tuple[Cutoff, SamplingSettings]
    ) -> tuple[jax.Array, ...]:
        x, ids = members.only(x, vocabulary)
        cutoff, settings = jax.tree.map(lambda value: value[None], shared)
        weights, scaled = weigh(cutoff, settings, x, ids)
        return tuple(x.sum() for x in summary.sums(weights, weights * scaled))

    # Without a barrier, XLA would store what the two passes have in common, or both their masks.
    best = jax.vmap(best_member)(logits, members)
    best, logits, members = lax.optimization_barrier((best, logits, members))
    cutoff = _cutoff(*summary.best(*vocabulary.concatenate(*(x[:, None] for x in best))), settings)
    shared = _for_each_row((cutoff, settings), len(logits))
    return Distribution(Sums(*vocabulary.sum(jax.vmap(add_up)(logits, members, shared))), cutoff)


def _is_greedy(settings: SamplingSettings) -> jax.Array:
    return settings.greedy | (settings.limit(INT_MAX) == 1)


def _cutoff(top: jax.Array, best: jax.Array, settings: SamplingSettings) -> Cutoff:
    """With no mass yet, from the ordinal and the id of the best survivor."""
    cut = select(_is_greedy(settings), Cut(top, best), Cut.at(MIN_ORDINAL))
    good = (top > -INF_ORDINAL) & (top < INF_ORDINAL) & in_range(settings)
    return select(good, Cutoff(from_ordinal(top), cut, jnp.float32(1)), Cutoff.of_bad_row())


def _for_each_row(tree: T, rows: int) -> T:
    return jax.tree.map(lambda value: jnp.broadcast_to(value, (rows, *value.shape[1:])), tree)


def _formula(
    vocabulary: VocabularySplit,
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: SamplingSettings,
    cutoff: Cutoff,
    members: Members | jax.Array | None,
) -> Sums:
    """The sums as JAX differentiates them, with the survivors, or a mask of them, held fixed."""
    logits = logits.astype(jnp.float32)  # So that a token's gradient is `1 - p` before it rounds.
    if tokens is not None and tokens.shape[1] != 1:
        sums = _formula(vocabulary, logits, None, settings, cutoff, members)
        return sums._replace(own=vocabulary.take(logits, tokens))

    def add_up(
        x: jax.Array, kept: jax.Array, ids: jax.Array, shared: tuple[Cutoff, SamplingSettings, T]
    ) -> Sums:
        cutoff, settings, token = shared
        weights, scaled = weigh(cutoff, settings, kept, ids)
        # A mask, since the gradient of a gather is a scatter, which needs a row of its own.
        own = None if token is None else jnp.where(ids == token, x, 0.0).sum(-1, keepdims=True)
        return Sums(weights.sum(-1), (weights * scaled).sum(-1), own)

    def one_row(x: jax.Array, members: Members, shared: tuple[Cutoff, SamplingSettings, T]) -> Sums:
        shared = jax.tree.map(lambda value: value[None], shared)
        groups = add_up(summary.in_groups(x), *members.only(x, vocabulary), shared)
        return jax.tree.map(lambda x: x.sum(0), groups)

    shared = cutoff, settings, tokens
    if not isinstance(members, Members):
        kept = logits if members is None else jnp.where(members, logits, -jnp.inf)
        return vocabulary.sum(add_up(logits, kept, vocabulary.ids(logits.shape[1])[None], shared))
    return vocabulary.sum(jax.vmap(one_row)(logits, members, _for_each_row(shared, len(logits))))
