"""The sums over a row's survivors that give a logprob or an entropy.

The survivors are those of a cut, or those that an earlier draw kept. Either way the
logits' gradient is one elementwise function of them, so it stores nothing as wide as they are.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.ops.cutoff import find_cutoff, scaled_logits, weigh
from jaxdecode.ops.replay import Members, best_members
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
from jaxdecode.sampling.settings import Settings
from jaxdecode.sampling.transforms import any_row, differentiated_as
from jaxdecode.sampling.vocabulary import Vocabulary, vary
from jaxdecode.xla import summary

T = TypeVar("T")


class Sums(NamedTuple):
    """For each row. A scaled logit is `(logit - max) / temperature`, and a weight is its `exp`."""

    mass: jax.Array  # Of the survivors' weights.
    own: jax.Array | None = None  # The scaled logit of the scored token, if there is one.
    moment: jax.Array | None = None  # If not, the sum of weights times scaled logits.


def sums(
    logits: jax.Array,
    tokens: jax.Array | None,
    kept: jax.Array | None,
    wanted: jax.Array,
    settings: Settings,
    backend: Backend,
) -> Sums:
    """The sums of `logits[rows, V]`. They mean nothing in a row that is not `wanted`."""
    x, fixed = lax.stop_gradient((logits, settings))
    if kept is None:
        (values, cutoff), members = _measure(x, tokens, fixed, backend), None
    else:
        kept = jnp.broadcast_to(kept, (len(x), kept.shape[-1]))
        values, cutoff, members = _replay(x, tokens, kept, wanted, fixed, backend)
    formula = jax.checkpoint(functools.partial(_formula, backend.vocabulary))
    return differentiated_as(formula, values, logits, tokens, settings, cutoff, members)


def _replay(
    logits: jax.Array,
    tokens: jax.Array | None,
    kept: jax.Array,
    wanted: jax.Array,
    settings: Settings,
    backend: Backend,
) -> tuple[Sums, Cutoff, Members]:
    """The sums over what `kept` stands for. Unless some row overflowed, it reads only those ids."""
    vocabulary = backend.vocabulary
    size, axes = logits.shape[-1] * vocabulary.shards, vocabulary.row_axes(logits)
    overflowed = wanted & ~((kept >= 0) & (kept < size)).any(-1)
    members = Members.listed(kept, tokens, size)
    listed = *_measure_list(logits, tokens, settings, members.flipped, vocabulary), members
    listed = vary(listed, axes)

    def choose(if_overflowed: jax.Array, otherwise: jax.Array) -> jax.Array:
        # `jnp.where` fails here under a `vmap` over an Explicit mesh axis.
        return lax.select(
            lax.broadcast_in_dim(overflowed, otherwise.shape, [0]), if_overflowed, otherwise
        )

    def with_whole_rows() -> tuple[Sums, Cutoff, Members]:
        members, good = best_members(logits, kept, tokens, overflowed, backend)
        whole = _measure_members(logits, tokens, settings, members, good, vocabulary)
        return jax.tree.map(choose, vary((*whole, members), axes), listed)

    return lax.cond(any_row(overflowed.any()), with_whole_rows, lambda: listed)


def _measure(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: Settings,
    backend: Backend,
) -> tuple[Sums, Cutoff]:
    """The sums over what the filters keep, and its cutoff."""
    cutoff, vocabulary = find_cutoff(logits, settings, backend=backend), backend.vocabulary
    if tokens is None:
        ids = vocabulary.ids(logits.shape[-1])[None]
        weights, scaled = weigh(scaled_logits(cutoff, settings, logits, ids))
        mass, moment = vocabulary.sum(summary.row_sums(weights, weights * scaled))
        return Sums(mass, moment=moment), cutoff
    return Sums(cutoff.mass, _own(cutoff, settings, logits, tokens, vocabulary)), cutoff


def _own(
    cutoff: Cutoff, settings: Settings, logits: jax.Array, tokens: jax.Array, vocabulary: Vocabulary
) -> jax.Array:
    ids = jnp.broadcast_to(tokens[:, None], (len(logits), 1))
    return scaled_logits(cutoff, settings, vocabulary.take(logits, ids), ids)[:, 0]


def _measure_list(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: Settings,
    ids: jax.Array,
    vocabulary: Vocabulary,
) -> tuple[Sums, Cutoff]:
    """`_measure`, for the distribution over `ids` alone. It reads no other logit."""
    values = jnp.where(ids >= 0, flushed(vocabulary.take(logits, ids)), -jnp.inf)
    # A lone survivor is certain, even a forced token whose logit is -inf.
    is_alone = (ids >= 0) & ((ids >= 0).sum(1, keepdims=True) == 1)
    values = jnp.where(is_alone & (values == -jnp.inf), 0.0, values)
    cutoff = _cutoff(*summary.best(to_ordinal(values), ids), settings)
    return _add_up(cutoff, ids, values, tokens, settings), cutoff


def _measure_members(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: Settings,
    members: Members,
    good: jax.Array,
    vocabulary: Vocabulary,
) -> tuple[Sums, Cutoff]:
    """`_measure`, for the distribution over `members`. It reads the whole row twice."""

    def best_member(x: jax.Array, members: Members) -> tuple[jax.Array, jax.Array]:
        x, ids = members.only(x, vocabulary)
        return summary.best(logit_ordinal(x), ids, rank=2)

    def add_up(
        x: jax.Array, members: Members, shared: tuple[Cutoff, Settings]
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
    if tokens is None:
        return Sums(mass, moment=moment), cutoff
    return Sums(mass, _own(cutoff, settings, logits, tokens, vocabulary)), cutoff


def _cutoff(
    top: jax.Array, best: jax.Array, settings: Settings, good: jax.Array | bool = True
) -> Cutoff:
    """With no mass yet, from the ordinal and the id of the best survivor."""
    greedy = settings.greedy | (settings.limit(INT_MAX) == 1)
    cut = select(greedy, Cut(top, best), Cut.at(MIN_ORDINAL))
    good &= (top > -INF_ORDINAL) & (top < INF_ORDINAL) & in_range(settings)
    return select(good, Cutoff(from_ordinal(top), cut, jnp.float32(1)), Cutoff.of_bad_row())


def _for_each_row(tree: T, rows: int) -> T:
    return jax.tree.map(lambda value: jnp.broadcast_to(value, rows), tree)


def _formula(
    vocabulary: Vocabulary,
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: Settings,
    cutoff: Cutoff,
    members: Members | None,
) -> Sums:
    """The sums as JAX differentiates them, with the survivors held fixed."""
    if members is None:
        ids = vocabulary.ids(logits.shape[1])[None]
        return vocabulary.sum(_add_up(cutoff, ids, logits, tokens, settings))

    def one_row(
        x: jax.Array, members: Members, shared: tuple[Cutoff, jax.Array | None, Settings]
    ) -> Sums:
        x, ids = members.only(x, vocabulary)
        cutoff, token, settings = jax.tree.map(lambda value: value[None], shared)
        return jax.tree.map(jnp.sum, _add_up(cutoff, ids, x, token, settings))

    shared = _for_each_row((cutoff, tokens, settings), len(logits))
    return vocabulary.sum(jax.vmap(one_row)(logits, members, shared))


def _add_up(
    cutoff: Cutoff, ids: jax.Array, logits: jax.Array, tokens: jax.Array | None, settings: Settings
) -> Sums:
    scaled = scaled_logits(cutoff, settings, logits, ids)
    weights, finite = weigh(scaled)
    if tokens is None:
        return Sums(weights.sum(-1), moment=(weights * finite).sum(-1))
    # A mask and not a gather, so that the token's gradient is `1 - p` before it is rounded.
    return Sums(weights.sum(-1), jnp.where(ids == tokens[:, None], scaled, 0.0).sum(-1))
