"""The sampler's view of a row in XLA, whole or as one shard of a vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.implementation import targets_cpu
from jaxdecode.core.rules import any_row
from jaxdecode.core.vocabulary import WHOLE, Vocabulary, vary
from jaxdecode.xla import accelerator, summary
from jaxdecode.xla.batch import BatchSummary, among_all_groups, as_tiles, summarise_batch
from jaxdecode.xla.bisection import search
from pallas_kernels.portable.ranking import (
    ABSENT,
    GROUP,
    INF_ORDINAL,
    Cut,
    Goal,
    Tally,
    from_ordinal,
    logit_ordinal,
    select,
)
from pallas_kernels.portable.row import Groups, Row
from pallas_kernels.portable.sampler import MAX_RACE
from pallas_kernels.portable.settings import Settings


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
    best: int = 0,
) -> Any:
    """Calls `function(row, settings, *others)` on each row of `logits[rows, V]`.

    `cpu` asks for the CPU's way whatever the target. It is also the quicker to trace. `best` is the
    most that `function` asks of `row.best`.
    """
    settings, others = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(logits), *x.shape[1:])), (settings, others)
    )
    # An accelerator needs the rows together, and so do collectives.
    cpu = vocabulary == WHOLE and (cpu or targets_cpu(logits))
    shared = summarise_batch(logits, settings, vocabulary, implementation, least=best, cpu=cpu)

    def among_others(x: jax.Array, shared: BatchSummary, settings: Settings, others: Any) -> Any:
        row = (XlaRow if cpu else _BatchedRow)(x, None, shared, settings.scale(), vocabulary)
        return function(row, settings, *others)

    def alone(index: jax.Array) -> Any:
        own, rest = jax.tree.map(lambda x: _at(x, index), (settings, others))
        return function(XlaRow(logits, index, shared, own.scale(), vocabulary), own, *rest)

    if not cpu or settings.greedy or not len(logits):
        return jax.vmap(among_others)(logits, shared, settings, others)
    # On the CPU each row takes only its own branches.
    return lax.map(alone, jnp.arange(len(logits), dtype=jnp.int32))


class XlaRow(Row):
    """Row `index` of a batch and its summary, or with None, one that `vmap` has sliced already.

    The row is read where it is used, so that XLA fuses the slices away. On a shard, each step ends
    in a collective.
    """

    def __init__(
        self,
        batch: jax.Array,
        index: jax.Array | None,
        shared: BatchSummary,
        scale: jax.Array | float,
        vocabulary: Vocabulary,
    ) -> None:
        self.batch, self.index, self.shared, self.vocabulary = batch, index, shared, vocabulary
        self.width, self.scale = batch.shape[-1], scale
        self.size = self.width * vocabulary.shards
        self.maxima, self.axes = self._own(shared.group_maxima), vocabulary.row_axes(batch)
        self.top, self.listed = self.maxima.max(), shared.lengths is not None

    def weight(self, ordinals: jax.Array) -> jax.Array:
        return jnp.exp((from_ordinal(ordinals) - from_ordinal(self.top)) * self.scale)

    def groups(self, wanted: jax.Array) -> Groups:
        def weigh() -> Groups:
            maxima, masses = self._own((self.shared.own_maxima, self.shared.own_masses))
            if masses is None:
                masses = summary.masses(self._grouped(), maxima, self.scale)
            masses = self.vocabulary.sum(self._placed(masses * self.weight(logit_ordinal(maxima))))
            return Groups(masses, masses.sum())

        return self.when(
            wanted, weigh, Groups(jnp.zeros(self.maxima.shape, jnp.float32), jnp.float32(1))
        )

    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        tokens, masses = map(self._placed, self._within(cut))
        return self.vocabulary.sum((summary.total(tokens, masses), masses))

    def load(self, group: jax.Array) -> jax.Array:
        ids = group * GROUP + jnp.arange(GROUP, dtype=jnp.int32)
        ordinals = logit_ordinal(self.vocabulary.take(self.batch, ids, row=self.index))
        return jnp.where(ids < self.size, ordinals, ABSENT)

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
        ordinals, ids = self.best(MAX_RACE)
        return ids[self.argmax(score(ordinals, ids))]

    def best(self, count: int) -> tuple[jax.Array, jax.Array]:
        """The ordinals and ids at the head of the list."""
        ordinals, ids = self._own(self.shared.listed)
        return ordinals[:count], ids[:count]

    def lanes(self) -> jax.Array:
        return jnp.arange(GROUP, dtype=jnp.int32)

    def positions(self, rows: int) -> jax.Array:
        return jnp.arange(rows * GROUP, dtype=jnp.int32).reshape(rows, GROUP)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        return as_tiles(masses[:, index], 0.0)

    def tally(self, chosen: jax.Array, masses: jax.Array) -> Tally:
        return summary.total(chosen, jnp.where(chosen, masses, 0.0))

    def pick(self, ordinals: jax.Array, lane: jax.Array) -> jax.Array:
        return _at(ordinals, lane)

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
        (ordinals, ids), length = self.best(MAX_RACE), self._own(self.shared.lengths)
        tokens = jnp.arange(1, MAX_RACE + 1, dtype=jnp.int32)
        through = Tally(
            tokens, jnp.cumsum(jnp.where(ordinals > ABSENT, self.weight(ordinals), 0.0))
        )
        following = jnp.where(tokens < length, jnp.roll(ordinals, -1), INF_ORDINAL)
        ends = goal.ends(through, following)
        last = self.first(ends)
        found = _Found(Cut(ordinals[last], ids[last]), Tally(last + 1, through.mass[last]))
        return found, ends[last] & (last < length)

    def _own(self, arrays: Any) -> Any:
        index = self.index
        return arrays if index is None else jax.tree.map(lambda x: _at(x, index), arrays)

    def _grouped(self) -> jax.Array:
        return summary.grouped(self._own(self.batch))

    def _within(self, cut: Cut) -> Tally:
        """What `cut` keeps of each of this device's groups."""
        values = self._grouped()
        # Ids count from each group's first. XLA would store a whole row of them for a bisection.
        firsts = self.vocabulary.offset(self.width) & -GROUP
        firsts += GROUP * jnp.arange(len(values), dtype=jnp.int32)
        cut = Cut(cut.ordinal, (cut.last - firsts)[:, None])
        ids = lax.broadcasted_iota(jnp.int32, values.shape, 1)
        weights = jnp.exp((values - from_ordinal(self.top)) * self.scale)
        return summary.tally(cut.keeps(logit_ordinal(values), ids), weights)

    def _placed(self, masses: jax.Array) -> jax.Array:
        """Ready to be summed over the shards, since a group may straddle two."""
        return as_tiles(among_all_groups(masses, 0, self.vocabulary, self.width), 0)


class _BatchedRow(XlaRow):
    """A row under `vmap` on an accelerator. It reads whole groups, and branches with its batch."""

    def load(self, group: jax.Array) -> jax.Array:
        first = self.vocabulary.offset(self.width) // GROUP
        (values,), (here,) = accelerator.read(self._own(self.shared.groups), group[None] - first)
        # A group may straddle two shards, each of which has -inf for the other's tokens.
        ordinals = self.vocabulary.max(jnp.where(here, logit_ordinal(values), ABSENT))
        return jnp.where(group * GROUP + self.lanes() < self.size, ordinals, ABSENT)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        return as_tiles(jnp.where((self.lanes() == index)[None], masses, 0.0).sum(1), 0.0)

    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        result = super().when(any_row(condition), then, otherwise)
        return select(condition, result, vary(otherwise, self.axes))

    def _grouped(self) -> jax.Array:
        return self._own(self.shared.groups).astype(jnp.float32)


def _at(x: jax.Array, index: jax.Array | int) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
