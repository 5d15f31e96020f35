"""The sampler's view of a row in XLA, whole or as one shard of a vocabulary."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.implementation import target
from jaxdecode.core.vocabulary import WHOLE, Vocabulary, vary
from jaxdecode.xla import summary
from jaxdecode.xla.bisection import search
from jaxdecode.xla.selector import best, best_tokens
from pallas_kernels.portable.ranking import (
    ABSENT,
    GROUP,
    INF_KEY,
    Cut,
    Goal,
    Tally,
    from_key,
    logit_key,
    select,
)
from pallas_kernels.portable.row import Groups, Row
from pallas_kernels.portable.sampler import MAX_RACE, renormalises
from pallas_kernels.portable.settings import Settings

# Shapes are static, so a batch whose every list is this short gets a cheaper selection.
_SHORT_LIST = 64


class Digest(NamedTuple):
    """What is worked out for all the rows of a batch together."""

    maxima: jax.Array  # Of this device's groups.
    masses: jax.Array | None  # Likewise. A whole row weighs its groups only if it must.
    heads: jax.Array  # The best key in each group of the whole vocabulary, as tiles.
    # The keys and ids of the best tokens, in order, and how many of them the row may use.
    listed: tuple[jax.Array, jax.Array, jax.Array] | None


class _Found(NamedTuple):
    cut: Cut
    tally: Tally


def map_rows(
    function: Callable[..., Any],
    logits: jax.Array,
    settings: Settings,
    *others: Any,
    vocabulary: Vocabulary = WHOLE,
    implementation: str = "xla",
    cpu: bool = False,
) -> Any:
    """Calls `function(row, settings, *others)` on each row of `logits[rows, V]`.

    `cpu` asks for the CPU's way whatever the target. It is also the quicker to trace.
    """
    settings, others = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(logits), *x.shape[1:])), (settings, others)
    )
    summarised = digest(logits, settings, vocabulary, implementation)

    def among_others(x: jax.Array, digest: Digest, settings: Settings, others: Any) -> Any:
        x, digest = jax.tree.map(lambda x: x[None], (x, digest))
        return function(_VmappedRow(x, 0, digest, settings.scale(), vocabulary), settings, *others)

    def alone(index: jax.Array) -> Any:
        own, rest = jax.tree.map(lambda x: _at(x, index), (settings, others))
        return function(XlaRow(logits, index, summarised, own.scale(), vocabulary), own, *rest)

    # An accelerator needs the rows together, and so do collectives.
    together = vocabulary != WHOLE or not (cpu or target(logits) == "cpu")
    if together or settings.greedy or not len(logits):
        return jax.vmap(among_others)(logits, summarised, settings, others)
    # On the CPU each row takes only its own branches.
    return lax.map(alone, jnp.arange(len(logits), dtype=jnp.int32))


def digest(
    logits: jax.Array, settings: Settings, vocabulary: Vocabulary, implementation: str
) -> Digest:
    width = logits.shape[1]
    if vocabulary == WHOLE:
        maxima, masses = summary.maxima(summary.grouped(logits)), None
    else:
        scale, phase = jnp.asarray(settings.scale(), jnp.float32), _phase(vocabulary, width)
        maxima, masses = summary.of_shard(logits, implementation, scale, phase)
    heads = vocabulary.max(_place(logit_key(maxima), ABSENT, vocabulary, width))
    unlisted = Digest(maxima, masses, _tiled(heads, -INF_KEY), None)
    if settings.greedy or (settings.top_k is None and not settings.min_p_first):
        return unlisted

    def shortlist(k: int) -> tuple[jax.Array, jax.Array]:
        def one(x: jax.Array, heads: jax.Array) -> Any:
            offset = vocabulary.offset(width)
            return best_tokens(x[None], heads[None], k, lambda x, _: logit_key(x), offset)

        keys = ids = jnp.zeros_like(heads[:, :0])
        if k:
            keys, _, ids = jax.vmap(one)(logits, heads)
        if k and vocabulary != WHOLE:
            keys, ids = vocabulary.concatenate(keys, ids)
            found = best(keys, k)
            keys, ids = (jnp.take_along_axis(x, found, axis=1) for x in (keys, ids))
        padding = (0, 0), (0, MAX_RACE - keys.shape[1])
        return jnp.pad(keys, padding, constant_values=ABSENT), jnp.pad(ids, padding)

    # A race needs its k tokens. A nucleus that must be found is usually in a short list too.
    size = width * vocabulary.shards
    k = jnp.broadcast_to(settings.limit(size), len(logits))
    lengths = jnp.where(k <= MAX_RACE, k, _SHORT_LIST * jnp.int32(renormalises(settings, size)))
    longest = lengths.max(initial=0)
    branches = [functools.partial(shortlist, k) for k in (0, _SHORT_LIST, MAX_RACE)]
    keys, ids = lax.switch(jnp.int32(longest > 1) + jnp.int32(longest > _SHORT_LIST), branches)
    return unlisted._replace(listed=(keys, ids, lengths))


class XlaRow(Row):
    """Row `index` of a batch and its digest. On a shard, each step ends in a sum.

    The row is read where it is used, so that XLA fuses the slices away.
    """

    def __init__(
        self,
        batch: jax.Array,
        index: jax.Array | int,
        digest: Digest,
        scale: jax.Array | float,
        vocabulary: Vocabulary,
    ) -> None:
        self.batch, self.index, self.digest, self.vocabulary = batch, index, digest, vocabulary
        self.width, self.scale = batch.shape[1], scale
        self.size = self.width * vocabulary.shards
        self.maxima, self.axes = _at(digest.heads, index), vocabulary.row_axes(batch)
        self.top, self.listed = self.maxima.max(), digest.listed is not None

    def weight(self, keys: jax.Array) -> jax.Array:
        return jnp.exp((from_key(keys) - from_key(self.top)) * self.scale)

    def groups(self, wanted: jax.Array) -> Groups:
        def weigh() -> Groups:
            maxima, masses = self._own(self.digest[:2])
            if masses is None:
                masses = summary.masses(self._grouped(), maxima, self.scale)
            masses = self.vocabulary.sum(self._placed(masses * self.weight(logit_key(maxima))))
            return Groups(masses, masses.sum())

        return self.when(
            wanted, weigh, Groups(jnp.zeros(self.maxima.shape, jnp.float32), jnp.float32(1))
        )

    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        tokens, masses = map(self._placed, self._within(cut))
        return self.vocabulary.sum((summary.total(tokens, masses), masses))

    def load(self, group: jax.Array) -> jax.Array:
        ids = group * GROUP + jnp.arange(GROUP, dtype=jnp.int32)
        keys = logit_key(self.vocabulary.take(self.batch, ids, row=self.index))
        return jnp.where(ids < self.size, keys, ABSENT)

    def nothing_found(self) -> _Found:
        return _Found(Cut.at(ABSENT), Tally.empty())

    def find(self, goal: Goal, earlier: _Found, wanted: jax.Array) -> _Found:
        def measure(cut: Cut) -> Tally:
            return self.vocabulary.sum(summary.total(*map(self._placed, self._within(cut))))

        def bisect(needed: jax.Array) -> _Found:
            cut, tally = search(
                measure,
                goal,
                top=self.top,
                size=self.size,
                dtype=self.batch.dtype,
                skip=~needed,
                while_loop=self.while_loop,
            )
            return _Found(cut, tally)

        if not self.listed:
            return bisect(wanted)
        found, complete = self._search_list(goal)
        needed = wanted & ~complete
        return self.when(needed, lambda: bisect(needed), found)

    def find_listed(self, goal: Goal) -> _Found:
        return self._search_list(goal)[0]

    def best_listed(self, found: _Found, score: Callable[..., jax.Array]) -> jax.Array:
        assert self.digest.listed is not None
        keys, ids, _ = self._own(self.digest.listed)
        return ids[self.argmax(score(keys, ids))]

    def lanes(self) -> jax.Array:
        return jnp.arange(GROUP, dtype=jnp.int32)

    def positions(self, rows: int) -> jax.Array:
        return jnp.arange(rows * GROUP, dtype=jnp.int32).reshape(rows, GROUP)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        return _tiled(masses[:, index], 0.0)

    def tally(self, chosen: jax.Array, masses: jax.Array) -> Tally:
        return summary.total(chosen, jnp.where(chosen, masses, 0.0))

    def pick(self, keys: jax.Array, lane: jax.Array) -> jax.Array:
        return _at(keys, lane)

    def first(self, mask: jax.Array) -> jax.Array:
        return self.argmax(mask)

    def argmax(self, scores: jax.Array) -> jax.Array:
        return lax.argmax(scores.ravel(), 0, jnp.int32)

    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        otherwise = vary(otherwise, self.axes)
        return lax.cond(condition, lambda: vary(then(), self.axes), lambda: otherwise)

    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
        return lax.while_loop(condition, lambda s: vary(body(s), self.axes), vary(init, self.axes))

    def _search_list(self, goal: Goal) -> tuple[_Found, jax.Array]:
        """The prefix of the list that meets `goal`, and whether one does."""
        keys, ids, length = self._own(self.digest.listed)
        tokens = jnp.arange(1, MAX_RACE + 1, dtype=jnp.int32)
        through = Tally(tokens, jnp.cumsum(jnp.where(keys > ABSENT, self.weight(keys), 0.0)))
        following = jnp.where(tokens < length, jnp.roll(keys, -1), INF_KEY)
        ends = goal.ends(through, following)
        last = self.first(ends)
        found = _Found(Cut(keys[last], ids[last]), Tally(last + 1, through.mass[last]))
        return found, ends[last] & (last < length)

    def _own(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: _at(x, self.index), arrays)

    def _grouped(self) -> jax.Array:
        return summary.grouped(self._own(self.batch), _phase(self.vocabulary, self.width))

    def _within(self, cut: Cut) -> Tally:
        """What `cut` keeps of each of this device's groups."""
        values = self._grouped()
        # Ids count from each group's first. XLA would store a whole row of them for a bisection.
        firsts = self.vocabulary.offset(self.width) & -GROUP
        firsts += GROUP * jnp.arange(len(values), dtype=jnp.int32)
        cut = Cut(cut.key, (cut.last - firsts)[:, None])
        ids = lax.broadcasted_iota(jnp.int32, values.shape, 1)
        weights = jnp.exp((values - from_key(self.top)) * self.scale)
        return summary.tally(cut.keeps(logit_key(values), ids), weights)

    def _placed(self, masses: jax.Array) -> jax.Array:
        """Ready to be summed over the shards, since a group may straddle two."""
        return _tiled(_place(masses, 0, self.vocabulary, self.width), 0)


class _VmappedRow(XlaRow):
    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        result = super().when(_any_row(condition), then, otherwise)
        return select(condition, result, vary(otherwise, self.axes))


def _at(x: jax.Array, index: jax.Array | int) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _tiled(entries: jax.Array, blank: float) -> jax.Array:
    """An entry for each group, as `[..., height, 128]`."""
    *batch, groups = entries.shape
    padding = [(0, 0)] * len(batch) + [(0, -groups % GROUP)]
    return jnp.pad(entries, padding, constant_values=blank).reshape(
        *batch, -(-groups // GROUP), GROUP
    )


def _phase(vocabulary: Vocabulary, width: int) -> jax.Array | None:
    """How far into a group this shard starts, unless every shard starts on one."""
    if vocabulary == WHOLE or width % GROUP == 0:
        return None
    return jnp.asarray(vocabulary.offset(width) % GROUP)


def _place(entries: jax.Array, blank: float, vocabulary: Vocabulary, width: int) -> jax.Array:
    """This device's groups among those of the whole vocabulary."""
    if vocabulary == WHOLE:
        return entries
    groups = -(-width * vocabulary.shards // GROUP)
    # One spare, since the last shard's last group may lie wholly past the end.
    whole = jnp.full_like(entries, blank, shape=(*entries.shape[:-1], groups + 1))
    first = vocabulary.offset(width) // GROUP
    return lax.dynamic_update_slice_in_dim(whole, entries, first, axis=-1)[..., :groups]


@jax.custom_batching.custom_vmap
def _any_row(condition: jax.Array) -> jax.Array:
    """Under `vmap`, one answer for all rows, so that a `cond` on it stays a branch."""
    return condition


@_any_row.def_vmap
def _any_row_vmap(size: int, mapped: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return _any_row(condition.any(0)), False
