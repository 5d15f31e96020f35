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
from pallas_kernels import intrinsics, threads, threshold, tiles
from pallas_kernels.order import Order
from pallas_kernels.overlay import UNEDITED, Overlay
from pallas_kernels.selector import Found, Scratch, Selector
from pallas_kernels.summary import load_summary
from pallas_kernels.sweep import Rows, Slab
from pallas_kernels.tiles import THREADS, Ref, largest, smallest, total

_RUN = 16  # Neighbours that a thread weighs at a time.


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

    def reaches(self, values: jax.Array, ordinal: jax.Array) -> jax.Array:
        return values >= self.least(ordinal)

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
        size: int,
        scale: jax.Array | float,
        weighted: bool,
        overlay: Overlay = UNEDITED,
    ) -> None:
        maxima, *masses = (load_summary(ref, index) for ref in summary)
        self.size, self.scratch, self.maxima = size, scratch, logit_ordinal(maxima)
        self.top = largest(self.maxima)
        self.order = _LogitOrder(x.dtype if overlay.patch is None else jnp.float32, self.top, scale)
        self.rows = Rows(x, summary[0], index, self.order, scratch, overlay=overlay)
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
        return intrinsics.positions(rows)

    def groups(self, wanted: jax.Array) -> Groups:
        return Groups(self.masses, self.whole)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        stage, height = self.scratch.values, len(masses)
        threads.scatter(stage, intrinsics.positions(height), masses)
        threads.barrier()
        column = threads.gather(stage, jnp.minimum(tiles.lanes(), height - 1) * THREADS + index)
        return tiles.down(jnp.where(tiles.lanes() < height, column, 0.0), 1)

    def load(self, group: jax.Array) -> jax.Array:
        ids = group * GROUP + tiles.lanes()
        ordinals = logit_ordinal(self.rows.take(jnp.minimum(ids, self.size - 1)))
        return jnp.where(ids < self.size, ordinals, ABSENT)

    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        stage, order = self.scratch.values, self.order
        places = intrinsics.positions(self.rows.height)
        with_ties, without = order.least(cut.ordinal), order.least(cut.ordinal + 1)

        def add(slab: Slab, tokens: jax.Array) -> jax.Array:
            ties = intrinsics.row_numbers(len(slab.values)) <= slab.if_valid(
                cut.last - slab.first, -1
            )
            kept = slab.values >= jnp.where(ties, with_ties, slab.if_valid(without, jnp.inf))
            mass = jnp.where(kept, order.weight(slab.values), 0.0).sum(0)
            for distance in (1, 2, 4):  # Eight threads share a group.
                mass += intrinsics.shuffle(mass, distance)
            leads = (tiles.lanes() & 7 == 0) & (slab.valid != 0)
            threads.scatter(stage, (slab.first + (_RUN - 1)) >> 7, mass, where=leads)
            return tokens + kept.astype(jnp.int32).sum(0)

        threads.scatter(stage, places, tiles.down(tiles.fill(0, jnp.float32), len(places)))
        tokens = total(self.rows.fold(cut.ordinal, add, tiles.fill(0), _RUN))
        threads.barrier()
        masses = threads.gather(stage, places)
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
            bound = None if self.order.mass is None else mass_below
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
        positions = tiles.lanes() if mask.ndim == 1 else intrinsics.positions(len(mask))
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
