"""The sampler's view of a row in XLA, whole or as one shard of a vocabulary."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.vocabulary import Vocabulary, vary
from jaxdecode.xla import bisection, summary
from jaxdecode.xla.batch import SHORT_LIST, BatchSummary, among_all_groups, as_tiles, shortlist
from jaxdecode.xla.sweep import Swept
from pallas_kernels.portable.ranking import (
    ABSENT,
    GROUP,
    INF_ORDINAL,
    Cut,
    Goal,
    Tally,
    from_ordinal,
    logit_ordinal,
)
from pallas_kernels.portable.row import Groups, Row
from pallas_kernels.portable.sampler import MAX_RACE


class Found(NamedTuple):
    cut: Cut
    tally: Tally
    swept: Swept | None = None  # On a CPU, the list that it was found in, for the next search.

    def lists_prefix(self) -> jax.Array:
        return jnp.bool_(False) if self.swept is None else self.swept.starts_at_the_top()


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
            masses = self._placed(masses * self.weight(logit_ordinal(maxima)))
            masses = as_tiles(self.vocabulary.sum(masses), 0)
            return Groups(masses, masses.sum())

        return self.when(
            wanted, weigh, Groups(jnp.zeros(self.maxima.shape, jnp.float32), jnp.float32(1))
        )

    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        tokens, masses = map(self._placed, self._within_reach(cut))
        tally, masses = self.vocabulary.sum((_total(tokens, masses), masses))
        return tally, as_tiles(masses, 0)

    def nothing_found(self) -> Found:
        return Found(Cut.at(ABSENT), Tally.empty())

    def find(self, goal: Goal, earlier: Found, wanted: jax.Array) -> Found:
        listed = jnp.full(MAX_RACE, ABSENT, jnp.int32), jnp.zeros(MAX_RACE, jnp.int32)
        length = jnp.int32(0)
        if self.listed:
            listed, length = self.best(MAX_RACE), self._own(self.shared.lengths)
        # A nucleus is usually short. Its list is made here, and not for the batch, since `sample`
        # rarely needs it, and yet must round as `logprobs` does when it does.
        may_be_short = wanted & (length == 0) & (goal.mass < jnp.inf) & ~earlier.lists_prefix()
        ordinals, ids = self.when(may_be_short, self._short_list, listed)
        length = jnp.where(may_be_short, SHORT_LIST, length)
        found, complete = self._search_list(goal, ordinals, ids, length)
        needed = wanted & ~complete
        found = found._replace(swept=earlier.swept)
        return self.when(needed, lambda: self._search_row(goal, earlier, needed), found)

    def find_listed(self, goal: Goal) -> Found:
        found, _ = self._search_list(goal, *self.best(MAX_RACE), self._own(self.shared.lengths))
        return found._replace(swept=self.nothing_found().swept)

    def best_listed(self, found: Found, score: Callable[..., jax.Array]) -> jax.Array:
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

    def tally(self, chosen: jax.Array, masses: jax.Array) -> Tally:
        return summary.total(chosen, jnp.where(chosen, masses, 0.0))

    def pick(self, ordinals: jax.Array, lane: jax.Array) -> jax.Array:
        return at(ordinals, lane)

    def first(self, mask: jax.Array) -> jax.Array:
        return self.argmax(mask)

    def argmax(self, scores: jax.Array) -> jax.Array:
        return lax.argmax(scores.ravel(), 0, jnp.int32)

    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        otherwise = vary(otherwise, self.axes)
        return lax.cond(condition, lambda: vary(then(), self.axes), lambda: otherwise)

    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
        return lax.while_loop(condition, lambda s: vary(body(s), self.axes), vary(init, self.axes))

    @abc.abstractmethod
    def _logits(self) -> jax.Array:
        """This device's, as `shortlist` takes them."""

    @abc.abstractmethod
    def _grouped(self) -> jax.Array:
        """This device's logits, as float32 `[G, 128]`."""

    def _short_list(self) -> tuple[jax.Array, jax.Array]:
        maxima = self.maxima.ravel()[: -(-self.size // GROUP)]
        return shortlist(self._logits(), maxima, SHORT_LIST, MAX_RACE, self.vocabulary, self.width)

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

    def _search_row(self, goal: Goal, earlier: Found, wanted: jax.Array) -> Found:
        bracket = self._narrow(self._measure, goal, skip=~wanted)
        return Found(bracket.enough, bracket.tally)

    def _narrow(self, measure: Callable[[Cut], Tally], goal: Goal, **how: Any) -> bisection.Bracket:
        row: Any = {"top": self.top, "size": self.size, "dtype": self.batch.dtype}
        return bisection.narrow(measure, goal, while_loop=self.while_loop, **row, **how)

    def _measure(self, cut: Cut) -> Tally:
        return self.vocabulary.sum(_total(*map(self._placed, self._within(cut))))

    def _own(self, arrays: Any) -> Any:
        index = self.index
        return arrays if index is None else jax.tree.map(lambda x: at(x, index), arrays)

    def _within(self, cut: Cut) -> Tally:
        """What `cut` keeps of each of this device's groups."""
        return self._within_groups(
            cut, self._grouped(), self.vocabulary.offset(self.width) & -GROUP
        )

    def _within_reach(self, cut: Cut) -> Tally:
        """`_within`, by a way that may skip the groups that do not reach `cut`."""
        return self._within(cut)

    def _within_groups(self, cut: Cut, values: jax.Array, first_id: jax.Array | int) -> Tally:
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


def at(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]`, with no code for a negative index."""
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
