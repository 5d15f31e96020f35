"""The sampler's view of a row in XLA, whole or as one shard of a vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.ranking import (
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
from jaxdecode.sampling.row import Groups, Prefix, Row, T
from jaxdecode.sampling.settings import MAX_RACE, SHORT_LIST, SamplingSettings
from jaxdecode.sampling.split import VocabularySplit, vary
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla import bisection, selector, summary
from jaxdecode.xla.batch import (
    BatchSummary,
    Shard,
    among_all_groups,
    as_tiles,
    shortlist,
    summarise_batch,
)


class Found(NamedTuple):
    cut: Cut
    tally: Tally


def map_rows(
    function: Callable[..., Any],
    logits: jax.Array,
    settings: SamplingSettings,
    *others: Any,
    shard: Shard,
    best: int = 0,
) -> Any:
    """Calls `function(row, settings, *others)` on the rows of `logits[rows, V]`, under `vmap`.

    `best` is the most that `function` asks of `row.best`.
    """
    settings = lax.optimization_barrier(settings)  # A folded constant might round differently.
    settings, others = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(logits), *x.shape[1:])), (settings, others)
    )
    shared = summarise_batch(logits, settings, shard, least=best)

    def one_row(x: jax.Array, shared: BatchSummary, settings: SamplingSettings, others: Any) -> Any:
        return function(XlaRow(x, shared, settings, shard.vocabulary), settings, *others)

    return jax.vmap(one_row)(logits, shared, settings, others)


class XlaRow(Row):
    """A row under `vmap`, which reads whole groups, and takes each branch that any row needs.

    On a shard, each step ends in a collective.
    """

    def __init__(
        self,
        logits: jax.Array,
        shared: BatchSummary,
        settings: SamplingSettings,
        vocabulary: VocabularySplit,
    ) -> None:
        self.logits, self.shared, self.vocabulary = logits, shared, vocabulary
        self.width, self.scale = len(logits), settings.scale()
        self.branches = not settings.only_races  # With one list for all, none would save work.
        self.size = self.width * vocabulary.shards
        self.maxima, self.axes = shared.group_maxima, vocabulary.row_axes(logits)
        self.top, self.listed = self.maxima.max(), shared.lengths is not None

    def weight(self, ordinals: jax.Array) -> jax.Array:
        return jnp.exp((from_ordinal(ordinals) - from_ordinal(self.top)) * self.scale)

    def groups(self, wanted: jax.Array) -> Groups:
        def weigh() -> Groups:
            maxima, masses = self.shared.own_maxima, self.shared.own_masses
            if masses is None:
                masses = summary.masses(jnp.float32(self._in_groups()), maxima, self.scale)
            masses = self._placed(masses * self.weight(logit_ordinal(maxima)))
            masses = as_tiles(self.vocabulary.sum(masses), 0)
            # A plain sum's order, and so its last bit, would depend on the number of rows. XLA
            # makes a plain sum of a tally whose count is not used.
            whole = self.tally(masses > 0, masses)
            return Groups(masses, jnp.where(whole.tokens > 0, whole.mass, 0.0))

        return self.when(wanted, weigh, self.unweighed())

    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        tokens, masses = map(self._placed, self._within(cut))
        tally, masses = self.vocabulary.sum((_total(tokens, masses), masses))
        return tally, as_tiles(masses, 0)

    def load(self, group: jax.Array) -> jax.Array:
        first = self.vocabulary.offset(self.width) // GROUP
        (values,), (here,) = selector.read(self._in_groups(), group[None] - first)
        # A group may straddle two shards, each of which has -inf for the other's tokens.
        ordinals = self.vocabulary.max(jnp.where(here, logit_ordinal(values), ABSENT))
        return jnp.where(group * GROUP + self.lanes() < self.size, ordinals, ABSENT)

    def nothing_found(self) -> Found:
        return Found(Cut.at(ABSENT), Tally.empty())

    def find(self, goal: Goal, earlier: Prefix, wanted: jax.Array) -> Found:
        listed = jnp.full(MAX_RACE, ABSENT, jnp.int32), jnp.zeros(MAX_RACE, jnp.int32)
        length = jnp.int32(0)
        if self.shared.lengths is not None:
            listed, length = self.best(MAX_RACE), self.shared.lengths
        # A nucleus is usually short. Its list is made here, and not for the batch, since `sample`
        # rarely needs it, and yet must round as `logprobs` does when it does.
        may_be_short = wanted & (length == 0) & (goal.mass < jnp.inf)
        ordinals, ids = self.when(may_be_short, self._short_list, listed)
        length = jnp.where(may_be_short, SHORT_LIST, length)
        found, complete = self._search_list(goal, ordinals, ids, length)
        needed = wanted & ~complete
        return self.when(needed, lambda: self._search_row(goal, needed), found)

    def find_listed(self, goal: Goal) -> Found:
        assert self.shared.lengths is not None
        return self._search_list(goal, *self.best(MAX_RACE), self.shared.lengths)[0]

    def best_listed(self, found: Prefix, score: Callable[..., jax.Array]) -> jax.Array:
        ordinals, ids = self.best(MAX_RACE)
        return ids[self.argmax(score(ordinals, ids))]

    def best(self, count: int) -> tuple[jax.Array, jax.Array]:
        """The ordinals and ids at the head of the list."""
        assert self.shared.listed is not None
        ordinals, ids = self.shared.listed
        return ordinals[:count], ids[:count]

    def lanes(self) -> jax.Array:
        return jnp.arange(GROUP, dtype=jnp.int32)

    def positions(self, rows: int) -> jax.Array:
        return jnp.arange(rows * GROUP, dtype=jnp.int32).reshape(rows, GROUP)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        return as_tiles(jnp.where((self.lanes() == index)[None], masses, 0.0).sum(1), 0.0)

    def tally(self, chosen: jax.Array, masses: jax.Array) -> Tally:
        return summary.total(chosen, jnp.where(chosen, masses, 0.0))

    def pick(self, ordinals: jax.Array, lane: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(
            ordinals, lane, keepdims=False, allow_negative_indices=False
        )

    def first(self, mask: jax.Array) -> jax.Array:
        return self.argmax(mask)

    def argmax(self, scores: jax.Array) -> jax.Array:
        return lax.argmax(scores.ravel(), 0, jnp.int32)

    def when(self, condition: jax.Array, then: Callable[[], T], otherwise: T) -> T:
        if not self.branches:
            return select(condition, then(), otherwise)
        otherwise = vary(otherwise, self.axes)
        result = lax.cond(any_row(condition), lambda: vary(then(), self.axes), lambda: otherwise)
        return select(condition, result, otherwise)

    def while_loop(self, condition: Callable[[T], jax.Array], body: Callable[[T], T], init: T) -> T:
        return lax.while_loop(condition, lambda s: vary(body(s), self.axes), vary(init, self.axes))

    def _in_groups(self) -> jax.Array:
        """This device's logits, as `[G, 128]`."""
        groups = self.shared.groups
        return summary.in_groups(self.logits) if groups is None else groups

    def _short_list(self) -> tuple[jax.Array, jax.Array]:
        maxima = self.maxima.ravel()[: -(-self.size // GROUP)]
        return shortlist(
            self._in_groups(), maxima, SHORT_LIST, MAX_RACE, self.vocabulary, self.width
        )

    def _search_list(
        self, goal: Goal, ordinals: jax.Array, ids: jax.Array, length: jax.Array
    ) -> tuple[Found, jax.Array]:
        """The prefix of a list in order that meets `goal`, and whether one does."""
        tokens = jnp.arange(1, MAX_RACE + 1, dtype=jnp.int32)
        through = Tally(
            tokens, jnp.cumsum(jnp.where(ordinals > ABSENT, self.weight(ordinals), 0.0))
        )
        following = jnp.where(tokens < length, jnp.roll(ordinals, -1), INF_ORDINAL)
        ends = goal.ends(through, following)
        last = self.first(ends)
        found = Found(Cut(ordinals[last], ids[last]), Tally(last + 1, through.mass[last]))
        return found, ends[last] & (last < length)

    def _search_row(self, goal: Goal, wanted: jax.Array) -> Found:
        cut, tally = bisection.shortest_prefix(
            self._measure,
            goal,
            top=self.top,
            size=self.size,
            dtype=self.logits.dtype,
            skip=~wanted,
            while_loop=self.while_loop,
        )
        return Found(cut, tally)

    def _measure(self, cut: Cut) -> Tally:
        return self.vocabulary.sum(_total(*map(self._placed, self._within(cut))))

    def _within(self, cut: Cut) -> Tally:
        """What `cut` keeps of each of this device's groups."""
        values = self._in_groups().astype(jnp.float32)
        first_id = self.vocabulary.offset(self.width) & -GROUP
        # Ids count from each group's first. XLA would store a whole row of them for a bisection.
        firsts = first_id + GROUP * jnp.arange(len(values), dtype=jnp.int32)
        cut = Cut(cut.ordinal, (cut.last - firsts)[:, None])
        ids = lax.broadcasted_iota(jnp.int32, values.shape, 1)
        weights = jnp.exp((values - from_ordinal(self.top)) * self.scale)
        return summary.tally(cut.keeps(logit_ordinal(values), ids), weights)

    def _placed(self, masses: jax.Array) -> jax.Array:
        """Ready to be summed over the shards, since a group may straddle two."""
        return among_all_groups(masses, 0, self.vocabulary, self.width)


def _total(tokens: jax.Array, masses: jax.Array) -> Tally:
    return summary.total(as_tiles(tokens, 0), as_tiles(masses, 0))
