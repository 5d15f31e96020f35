"""The one selection behind `top_k`, `beam_top_k`, `sample` and the exact cut, run by one block.

It finds the shortest prefix of the ranking that meets a goal: so many tokens, or so much mass.

1. Guess a threshold from the group maxima (`threshold.py`).
2. Read the groups whose maximum reaches it, once, and list the tokens that do, in order of id.
3. If over 128 are listed, radix selection narrows them to the 128 or fewer around the cut, which
   are the finalists (`histogram.py`).
4. Rank the finalists by comparing all with all (`ranks.py`). Their prefix sums show the cut.

If the list overflows or is likely to, or the guess was too high, step 3's histograms run on the row
itself, and step 2 lists the range of values that they leave. Ties need no search: they are listed
in order of id and weigh the same, so arithmetic says which of them the cut falls on. A selection
therefore sweeps a row at most three times to list, and once for each byte of a logit.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling.ranking import (
    ABSENT,
    INT_MAX,
    MAX_K,
    Cut,
    Goal,
    Tally,
    from_ordinal,
    select,
)
from pallas_kernels import intrinsics, ranks, threads, tiles
from pallas_kernels.crew import Crew, Team, workers_for
from pallas_kernels.histogram import Histogram
from pallas_kernels.lists import Lister
from pallas_kernels.order import Bracket
from pallas_kernels.sweep import Listed, Rows, Slab, Source
from pallas_kernels.tiles import THREADS, WORD, Ref, smallest

# Of the list. With beams or very wide rows, only the shorter fits the least shared memory, an L4's.
_LONG_LIST, _SHORT_LIST = 8192, 6144
_MOST_GROUPS_FOR_LONG = 4096
# If more groups than this reach the threshold of a nucleus, a real row overflows the list.
_CROWDED_GROUPS = 900
_FETCHES = 4  # Loads that a thread has in flight when it fetches a list's values.


class Scratch(NamedTuple):
    """Shared memory."""

    mail: Ref
    lister: Lister
    histogram: Histogram
    groups: Ref  # The groups that a sweep reads.
    ids: Ref  # The list.
    values: Ref
    slots: Ref  # The finalists' places in the list.
    ordinals: Ref  # Their ordinals, best first once they are ranked.
    masses: Ref  # The mass up to and including each rank.

    @staticmethod
    def of(groups: int, *, segments: int = 1, blocks: int = 1) -> "Scratch":
        """For rows of so many `groups`, with `blocks` of 128 finalists."""
        staged = groups if segments == 1 else 0  # The sampler puts a row's groups in `values`.
        capacity = _LONG_LIST if 0 < staged <= _MOST_GROUPS_FOR_LONG else _SHORT_LIST
        return Scratch(
            Crew.scratch(),
            Lister.scratch(),
            Histogram.scratch(),
            Rows.scratch(groups, segments),
            plgpu.SMEM((capacity,), jnp.int32),
            plgpu.SMEM((max(capacity, staged),), jnp.float32),
            plgpu.SMEM((blocks * THREADS,), jnp.int32),
            plgpu.SMEM((blocks * THREADS,), jnp.int32),
            plgpu.SMEM((THREADS,), jnp.float32),
        )


class Found(NamedTuple):
    """A cut, and what shared memory holds from finding it."""

    cut: Cut
    tally: Tally
    listed: Bracket  # The tokens in `ids` and `values`.
    ranked: Bracket  # The finalists, in `slots`, `ordinals` and `masses`.

    @classmethod
    def nothing(cls) -> "Found":
        zero = jnp.int32(0)
        empty = Bracket(zero, zero, zero, Tally.empty())
        return cls(Cut.at(ABSENT), Tally.empty(), empty, empty)


class _Attempt(NamedTuple):
    """To list a bracket that holds the cut. One that narrows always succeeds."""

    bracket: Bracket
    narrows: jax.Array  # Whether the next attempt first narrows the bracket on the row itself.
    done: jax.Array


class _Narrowed(NamedTuple):
    """What to list."""

    bracket: Bracket
    skip: jax.Array  # Its first ties to leave out.
    ties_last: jax.Array  # Whether its lowest ties would crowd better tokens out of the list.

    @classmethod
    def of(cls, bracket: Bracket, ties_last: jax.Array) -> "_Narrowed":
        return cls(bracket, jnp.int32(0), ties_last)


class _Narrowing(NamedTuple):
    bracket: Bracket
    too_wide: jax.Array


class Selector:
    """Selects from `rows`. `guess` is `threshold.guess`, given all but the goal."""

    def __init__(
        self, rows: Rows, scratch: Scratch, guess: Callable[[Goal], tuple[jax.Array, jax.Array]]
    ) -> None:
        self.rows, self.order, self.scratch, self.guess = rows, rows.order, scratch, guess
        self.crew = rows.crew

    def find(self, goal: Goal, earlier: Found) -> Found:
        """The shortest prefix that meets `goal`, which must be no longer than an `earlier` one."""

        def reused(bracket: Bracket, make: Callable[[], Bracket]) -> Bracket:
            """An earlier bracket that starts at the best token holds any shorter prefix too."""
            is_of_no_use = (bracket.tokens == 0) | (bracket.above.tokens > 0)
            return lax.cond(is_of_no_use, make, lambda: bracket)

        listed = reused(earlier.listed, lambda: self._list(goal))
        ranked = reused(earlier.ranked, lambda: self._rank(listed, goal))
        return Found(*self._read_cut(ranked, goal), listed, ranked)

    def best(
        self, k: jax.Array | int, floor: jax.Array | int, write: Callable[..., None]
    ) -> jax.Array:
        """Calls `write(ranks, ids, values, where)` to cover the `k` best ordinals from `floor` up.

        Returns how many there are, or more if there are more than `k`.
        """
        s, goal = self.scratch, Goal(jnp.int32(k), jnp.float32(jnp.inf), jnp.int32(floor))
        [room] = s.slots.shape
        listed = self._list(goal)

        def exactly_k() -> jax.Array:
            cut, _ = self._read_cut(self._rank(listed, goal), goal)

            def add(team: Team, slab: Slab, length: jax.Array) -> jax.Array:
                ids = threads.gather_run(s.ids, slab.first, length=len(slab.values), step=4)
                word = intrinsics.pack(cut.keeps(self.order.ordinal(slab.values), ids)) & slab.valid
                return s.lister.append(s.slots, length, word, slab.first, team)

            return Listed(s.values, listed.tokens, self.crew).fold(None, add, jnp.int32(0), WORD)

        count = lax.cond(listed.tokens > room, exactly_k, lambda: self._all_are_finalists(listed))

        @pl.loop(0, room // THREADS)
        def sort_block(block: jax.Array) -> None:
            self._sort_block(block * THREADS, count)

        @pl.loop(0, tiles.steps(count, THREADS))
        def write_block(block: jax.Array) -> None:
            start, rank = block * THREADS, tiles.lanes()
            if room > THREADS:
                rank += ranks.in_other_blocks(
                    s.ordinals, block, tiles.load_lanes(s.ordinals, start)
                )
            slots = tiles.load_lanes(s.slots, start)
            wanted = (start + tiles.lanes() < count) & (rank < k)
            write(rank, threads.gather(s.ids, slots), threads.gather(s.values, slots), wanted)

        return count

    def _list(self, goal: Goal) -> Bracket:
        """Lists a bracket that holds the cut. For k up to `MAX_K`, it starts at the top."""
        s, order, floor = self.scratch, self.order, self.order.round_up(goal.floor)
        [capacity] = s.ids.shape
        room = capacity - MAX_K  # For a bracket, beside the k or fewer tokens above it.

        def narrowed(bracket: Bracket) -> _Narrowed:
            bracket = self._narrow(self.rows, bracket, goal, room)
            from_top = _Narrowed.of(Bracket.from_top(order, bracket.low), bracket.tokens > room)
            around = _Narrowed(*self._skip_ties(bracket, goal), ties_last=jnp.bool_(False))
            return select(goal.tokens <= MAX_K, from_top, around)

        def attempt(last: _Attempt) -> _Attempt:
            bracket, skip, ties_last = lax.cond(
                last.narrows, narrowed, lambda b: _Narrowed.of(b, jnp.bool_(False)), last.bracket
            )

            def collect(turn: jax.Array, length: jax.Array) -> jax.Array:
                better = bracket._replace(low=bracket.low + ties_last.astype(jnp.int32))
                part = select(turn == 0, better, bracket._replace(high=bracket.low))
                return self._collect(self.rows, part, goal, length, s.ids)

            tokens = lax.fori_loop(0, 1 + ties_last.astype(jnp.int32), collect, -skip)
            enough = (tokens >= goal.tokens) | (goal.mass < jnp.inf) | (bracket.low <= floor)
            done = last.narrows | (enough & (tokens <= capacity))
            low = jnp.where(last.narrows | enough, bracket.low, floor)
            return _Attempt(bracket._replace(low=low, tokens=tokens), jnp.bool_(True), done)

        low, groups = self.guess(goal)
        # A list that overflows late has wasted a sweep. If that is likely, start at step 3.
        by_mass = goal.mass < jnp.inf
        crowded = (groups > _CROWDED_GROUPS) & (goal.tokens > jnp.where(by_mass, MAX_K, capacity))
        low = jnp.where(crowded & ~by_mass, floor, low)
        start = _Attempt(Bracket.from_top(order, low), narrows=crowded, done=jnp.bool_(False))
        bracket = lax.while_loop(lambda last: ~last.done, attempt, start).bracket
        length = jnp.minimum(bracket.tokens, capacity)

        def fetch(team: Team) -> None:
            @pl.loop(0, tiles.steps(length, _FETCHES * team.threads))
            def _(step: jax.Array) -> None:
                slots = intrinsics.positions(_FETCHES, team.lanes(), team.threads)
                slots += step * (_FETCHES * team.threads)
                ids = threads.gather(s.ids, jnp.minimum(slots, length - 1))
                threads.scatter(s.values, slots, self.rows.take(ids), where=slots < length)

        self.crew.run(fetch)
        return bracket._replace(tokens=length)

    def _rank(self, listed: Bracket, goal: Goal) -> Bracket:
        """Ranks a bracket of at most 128 listed tokens that holds the cut."""
        s, order = self.scratch, self.order

        def narrowed() -> Bracket:
            source = Listed(s.values, listed.tokens, self.crew)
            bracket = listed._replace(low=jnp.maximum(listed.low, order.round_up(goal.floor)))
            bracket = self._narrow(source, bracket, goal, THREADS)
            bracket, skip = self._skip_ties(bracket, goal)
            tokens = self._collect(source, bracket, goal, -skip, s.slots)
            return bracket._replace(tokens=jnp.minimum(tokens, THREADS))

        def whole() -> Bracket:
            return listed._replace(tokens=self._all_are_finalists(listed))

        ranked = lax.cond(listed.tokens > THREADS, narrowed, whole)
        self._sort_block(0, ranked.tokens)
        if order.mass is not None:
            weights = order.weight(from_ordinal(tiles.load_lanes(s.ordinals, 0)))
            weights = jnp.where(tiles.lanes() < ranked.tokens, weights, 0.0)
            s.masses[...] = (s.lister.prefix_sum(weights)[0] + weights) + ranked.above.mass
        return ranked

    def _read_cut(self, ranked: Bracket, goal: Goal) -> tuple[Cut, Tally]:
        """The first finalist at which `goal` is met, or else the last one."""
        s, rank, weighted = self.scratch, tiles.lanes(), self.order.mass is not None
        masses = tiles.load_lanes(s.masses, 0) if weighted else jnp.float32(0)
        following = threads.gather(s.ordinals, jnp.minimum(rank + 1, THREADS - 1))
        ends = goal.ends(Tally(rank + (ranked.above.tokens + 1), masses), following)
        last = smallest(jnp.where(ends, rank, THREADS - 1))
        tally = Tally(ranked.above.tokens + last + 1, s.masses[last] if weighted else masses)
        return Cut(s.ordinals[last], s.ids[s.slots[last]]), tally

    def _narrow(self, source: Source, bracket: Bracket, goal: Goal, room: int) -> Bracket:
        """Counts `bracket`, and narrows it to `room` tokens or to one ordinal."""
        s = self.scratch

        def step(last: _Narrowing) -> _Narrowing:
            bracket = s.histogram.narrow(source, self.order, s.lister, last.bracket, goal)
            return _Narrowing(bracket, (bracket.tokens > room) & (bracket.low < bracket.high))

        start = _Narrowing(bracket, too_wide=jnp.bool_(True))
        return lax.while_loop(lambda last: last.too_wide, step, start).bracket

    def _skip_ties(self, bracket: Bracket, goal: Goal) -> tuple[Bracket, jax.Array]:
        """If `bracket` is one value, counts the ties well ahead of the cut as above it."""
        above, weight = bracket.above, jnp.float32(0)
        needed = jnp.minimum(goal.tokens - above.tokens, bracket.tokens)
        if self.order.mass is not None:
            weight = self.order.weight(from_ordinal(bracket.low))
            by_mass = jnp.minimum((goal.mass - above.mass) / weight, 2.0**30)
            needed = jnp.where(
                by_mass == by_mass, jnp.minimum(needed, by_mass.astype(jnp.int32)), 0
            )
        # Aim at the middle of the finalists, in case rounding puts the cut a little earlier.
        skip = jnp.where(bracket.low == bracket.high, jnp.maximum(needed - THREADS // 2, 0), 0)
        above = Tally(above.tokens + skip, above.mass + skip.astype(jnp.float32) * weight)
        return bracket._replace(above=above), skip

    def _collect(
        self, source: Source, bracket: Bracket, goal: Goal, length: jax.Array, out: Ref
    ) -> jax.Array:
        """Appends the ids in `bracket` to `out[:length]`. A negative `length` skips so many.

        Returns the new length, or just more than `out` holds.
        """
        order = self.order

        def add(team: Team, slab: Slab, length: jax.Array) -> jax.Array:
            # Once the goal's count is listed, a later token of the lowest ordinal cannot be needed.
            low = bracket.low + (length >= goal.tokens).astype(jnp.int32)
            word = order.reaching(slab.values, low) & slab.valid
            word = lax.cond(
                bracket.high < order.top,
                lambda: word & ~order.reaching(slab.values, bracket.high + 1),
                lambda: word,
            )
            return self.scratch.lister.append(out, length, word, slab.first, team)

        # So a row of equal logits, such as padding, need not be swept to its end.
        needed = jnp.where(bracket.low == bracket.high, goal.tokens, INT_MAX)
        most = jnp.minimum(needed - 1, out.shape[0])
        return jnp.minimum(source.fold(bracket.low, add, length, WORD, lambda n: n <= most), needed)

    def _all_are_finalists(self, listed: Bracket) -> jax.Array:
        slots = self.scratch.slots
        threads.scatter(slots, *[intrinsics.positions(slots.shape[0] // THREADS)] * 2)
        threads.barrier()
        return listed.tokens

    def _sort_block(self, start: jax.Array | int, count: jax.Array) -> None:
        """Puts 128 of the `count` finalists' slots and ordinals in order of rank."""
        s = self.scratch
        present = start + tiles.lanes() < count
        slots = jnp.where(present, tiles.load_lanes(s.slots, start), 0)
        ordinals = jnp.where(present, self.order.ordinal(threads.gather(s.values, slots)), ABSENT)
        s.ordinals[pl.ds(start, THREADS)] = ordinals
        rank = jnp.where(
            present, ranks.within_block(s.ordinals, start, count - start), tiles.lanes()
        )
        threads.barrier()
        threads.scatter(s.ordinals, start + rank, ordinals)
        threads.scatter(s.slots, start + rank, slots)
        threads.barrier()


def launch_selection(
    body: Callable[..., None],
    out_type: Any,
    grid: dict[str, int],
    groups: int,
    *own_scratch: Any,
    segments: int = 1,
    blocks: int = 1,
) -> Callable[..., Any]:
    """`tiles.launch`, for a `body` that selects from rows of so many `groups`.

    It runs on a crew's leader. Its last arguments are `own_scratch`, a `Scratch` and the `Crew`.
    """
    workers = workers_for(groups)

    @functools.wraps(body)
    def led(*args: Any) -> None:
        crew = Crew(workers, args[-1].mail)
        crew.lead(lambda: body(*args, crew))

    scratch = [*own_scratch, Scratch.of(groups, segments=segments, blocks=blocks)]
    return tiles.launch(led, out_type, grid, scratch, warpgroups=1 + workers)
