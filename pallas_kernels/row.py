"""The sampler's view of a row inside a kernel: its summary in registers, and a selector."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxdecode.sampling import noise
from jaxdecode.sampling.ranking import (
    ABSENT,
    GROUP,
    INT_MAX,
    TINY_ORDINAL,
    Cut,
    Goal,
    Tally,
    from_ordinal,
    logit_ordinal,
)
from jaxdecode.sampling.row import Groups, Prefix, Row, T
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from pallas_kernels import intrinsics, threads, threshold, tiles
from pallas_kernels.crew import Crew, Team
from pallas_kernels.order import Order
from pallas_kernels.overlay import UNEDITED, Overlay
from pallas_kernels.selector import Found, Scratch, Selector
from pallas_kernels.summary import load_summary
from pallas_kernels.sweep import Rows, Slab
from pallas_kernels.tiles import THREADS, Ref, largest, smallest, total

_RUN = 16  # Neighbours that a thread weighs at a time.
_GROUP_BITS = GROUP.bit_length() - 1


def own_scalars(refs: Any, index: jax.Array) -> Any:
    """One row's values, from a pytree of refs."""
    return jax.tree.map(lambda ref: tiles.own_row(ref, index)[...], refs)


def own_key(keys: noise.Key, index: jax.Array) -> noise.Key:
    def read(ref: Ref) -> tuple[jax.Array, ...]:
        return tuple(tiles.own_row(ref, index)[word] for word in range(ref.shape[1]))

    return jax.tree.map(read, keys)


class _LogitOrder(Order):
    """A good row has no NaN, so floats can be compared as they are."""

    def __init__(
        self, dtype: jax.typing.DTypeLike, top: jax.Array, scale: jax.Array | float
    ) -> None:
        super().__init__(dtype, top)
        self.best, self.rate = from_ordinal(top), scale * math.log2(math.e)

    def ordinal(self, values: jax.Array) -> jax.Array:
        return logit_ordinal(values)

    def reaching(self, values: jax.Array, ordinal: jax.Array) -> jax.Array:
        return intrinsics.pack_at_least(values, self.least(ordinal))

    def least(self, ordinal: jax.Array) -> jax.Array:
        """The lowest value that reaches `ordinal`. Every subnormal has the ordinal 0."""
        return from_ordinal(
            jnp.where(
                ordinal > 0,
                jnp.maximum(ordinal, TINY_ORDINAL),
                jnp.minimum(ordinal, 1 - TINY_ORDINAL),
            )
        )

    def weight(self, values: jax.Array) -> jax.Array:
        return intrinsics.exp2((values - self.best) * self.rate)


class KernelRow(Row):
    def __init__(
        self,
        x: Ref,
        summary: tuple[Ref, ...],
        index: jax.Array,
        scratch: Scratch,
        crew: Crew,
        size: int,
        settings: SamplingSettings,
        weighted: bool,
        overlay: Overlay = UNEDITED,
    ) -> None:
        scale, self.only_races = settings.scale(), settings.only_races
        maxima, *masses = (load_summary(ref, index) for ref in summary)
        self.size, self.scratch, self.maxima = size, scratch, logit_ordinal(maxima)
        self.top = largest(self.maxima)
        self.order = _LogitOrder(x.dtype if overlay.patch is None else jnp.float32, self.top, scale)
        self.rows = Rows(x, summary[0], index, self.order, scratch, crew, overlay=overlay)
        if masses:
            self.peaks = self.order.weight(maxima)
            self.masses = masses[0] * self.peaks
            self.whole = total(self.masses)
            self.order.mass = self.whole if weighted else None

    def weight(self, ordinals: jax.Array) -> jax.Array:
        return self.order.weight(from_ordinal(ordinals))

    def lanes(self) -> jax.Array:
        return tiles.lanes()

    def positions(self, rows: int) -> jax.Array:
        return intrinsics.positions(rows, intrinsics.pinned(tiles.lanes()))

    def groups(self, wanted: jax.Array) -> Groups:
        return Groups(self.masses, self.whole)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        stage, height = self.scratch.values, len(masses)
        threads.scatter(stage, self.positions(height), masses)
        threads.barrier()
        column = threads.gather(stage, jnp.minimum(tiles.lanes(), height - 1) * THREADS + index)
        return tiles.down(jnp.where(tiles.lanes() < height, column, 0.0), 1)

    def load(self, group: jax.Array) -> jax.Array:
        ids = group * GROUP + tiles.lanes()
        ordinals = logit_ordinal(self.rows.take(jnp.minimum(ids, self.size - 1)))
        return jnp.where(ids < self.size, ordinals, ABSENT)

    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        stage, counts, order = self.scratch.values, self.scratch.histogram.bins, self.order
        places = self.positions(self.rows.height)
        with_ties, without = order.least(cut.ordinal), order.least(cut.ordinal + 1)
        # The cut splits the ties of one group alone. The sweep leaves those out, which spares it
        # a test of every id.
        split = jnp.clip(cut.last, 0, self.size - 1) >> _GROUP_BITS
        ties = total(
            (self.load(split) == cut.ordinal) & (tiles.lanes() <= cut.last - split * GROUP)
        )

        def add(team: Team, slab: Slab, _: None) -> None:
            group = (slab.first + (_RUN - 1)) >> _GROUP_BITS
            least = jnp.where(group < split, tiles.fill(0, jnp.float32) + with_ties, without)
            kept = slab.values >= slab.if_valid(least, jnp.inf)
            mass = jnp.where(kept, order.weight(slab.values), 0.0).sum(0)
            for distance in (1, 2, 4):  # Eight threads share a group.
                mass += intrinsics.shuffle(mass, distance)
            threads.scatter(stage, group, mass, where=(tiles.lanes() & 7 == 0) & (slab.valid != 0))
            threads.scatter_add(counts, 0, tiles.lanes(), intrinsics.count(kept))

        of_ties = jnp.where(ties > 0, ties.astype(jnp.float32) * self.weight(cut.ordinal), 0.0)
        threads.scatter(stage, places, tiles.down(tiles.fill(0, jnp.float32), len(places)))
        threads.scatter(counts.at[0], tiles.lanes(), tiles.fill(0))
        self.rows.fold(cut.ordinal, add, None, _RUN)
        masses = threads.gather(stage, places) + (places == split).astype(jnp.float32) * of_ties
        tokens = ties + total(threads.gather(counts.at[0], tiles.lanes()))
        return Tally(tokens, total(masses)), masses

    def nothing_found(self) -> Found:
        return Found.nothing()

    def find(self, goal: Goal, earlier: Prefix, wanted: jax.Array) -> Found:
        assert isinstance(earlier, Found)
        return self._selector().find(goal, earlier)

    def best(self, count: jax.Array, room: int, cutoff: Cutoff, write: Callable[..., None]) -> None:
        """Calls `write(ranks, ordinals, ids, where)` to cover each rank under `room` once.

        The first `count` get the best tokens that reach the cut's ordinal. The rest get `ABSENT`.
        """

        def write_found(ranks: jax.Array, ids: jax.Array, values: jax.Array, where: Any) -> None:
            write(ranks, logit_ordinal(values), ids, where)

        def select() -> jax.Array:
            return jnp.minimum(self._selector().best(count, cutoff.cut.ordinal, write_found), count)

        found = self.when((count > 0) & (cutoff.top == cutoff.top), select, jnp.int32(0))

        @pl.loop(0, pl.cdiv(room, THREADS))
        def _(block: jax.Array) -> None:
            ranks = block * THREADS + tiles.lanes()
            write(ranks, tiles.fill(ABSENT), tiles.fill(-1), ranks >= found)

    def _selector(self) -> Selector:
        def mass_below(ordinal: jax.Array) -> jax.Array:
            rest = jnp.where(self.maxima >= ordinal, self.masses - self.peaks, self.masses)
            return total(jnp.minimum(rest, GROUP * self.weight(ordinal)))

        def guess(goal: Goal) -> tuple[jax.Array, jax.Array]:
            # A race lists its k best tokens anyway, so a bound on mass would only add code.
            bound = None if self.order.mass is None or self.only_races else mass_below
            return threshold.guess(self.order, self.maxima, self.rows.groups, goal, bound)

        return Selector(self.rows, self.scratch, guess)

    def best_listed(self, found: Prefix, score: Callable[..., jax.Array]) -> jax.Array:
        assert isinstance(found, Found)
        s, length = self.scratch, found.listed.tokens

        def one(block: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            start = block * THREADS
            ordinals = logit_ordinal(tiles.load_lanes(s.values, start))
            ids = tiles.load_lanes(s.ids, start)
            scores = score(jnp.where(start + tiles.lanes() < length, ordinals, ABSENT), ids)
            return jnp.maximum(scores, best[0]), jnp.where(scores > best[0], ids, best[1])

        start = tiles.fill(0, jnp.float32), tiles.fill(0)
        return self._winner(*lax.fori_loop(0, tiles.steps(length, THREADS), one, start))

    def tally(self, chosen: jax.Array, masses: jax.Array) -> Tally:
        return Tally(total(chosen), total(jnp.where(chosen, masses, 0.0)))

    def pick(self, ordinals: jax.Array, lane: jax.Array) -> jax.Array:
        return largest(jnp.where(tiles.lanes() == lane, ordinals, ABSENT))

    def first(self, mask: jax.Array) -> jax.Array:
        positions = tiles.lanes() if mask.ndim == 1 else self.positions(len(mask))
        return smallest(jnp.where(mask, positions, INT_MAX))

    def argmax(self, scores: jax.Array) -> jax.Array:
        return self._winner(scores.sum(0) if scores.ndim == 2 else scores, tiles.lanes())

    def _winner(self, scores: jax.Array, ids: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(scores, jnp.int32)  # None is negative.
        return smallest(jnp.where(bits == largest(bits), ids, INT_MAX))

    def when(self, condition: jax.Array, then: Callable[[], T], otherwise: T) -> T:
        return lax.cond(condition, then, lambda: otherwise)

    def while_loop(self, condition: Callable[[T], jax.Array], body: Callable[[T], T], init: T) -> T:
        return lax.while_loop(condition, body, init)
