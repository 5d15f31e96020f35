"""The two things that a block sweeps: rows of logits in global memory, and a list of their best.

Both are read in order of id, a slab at a time. A slab is what is loaded in one go: a run of
up to 32 neighbouring values for each thread of the team that sweeps.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling.ranking import GROUP
from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.crew import Crew, Team
from pallas_kernels.order import Order
from pallas_kernels.overlay import UNEDITED, Overlay
from pallas_kernels.tiles import THREADS, WORD, Index, Ref, traced_once

# A row with more groups than this is listed in parts, so that the list fits in shared memory.
_MOST_GROUPS = WORD * THREADS
# Room in the list of groups beyond one part's, so that a request's beams can share slabs.
_SPARE_GROUPS = 1024
_LIST_RUN = 4  # One 16-byte load.


class Slab(NamedTuple):
    """`values[i]` is the entry at `first + i`, and counts only if bit `i` of `valid` is set."""

    values: jax.Array
    first: jax.Array
    valid: jax.Array
    ragged: bool  # False if each thread's bits are all alike.

    def if_valid(self, value: jax.Array, otherwise: float) -> jax.Array:
        """A tile with `value` for the entries that count, and `otherwise` for the rest."""
        rows, values = len(self.values), tiles.fill(0, value.dtype) + value
        if not self.ragged:
            return tiles.down(jnp.where(self.valid != 0, values, otherwise), rows)
        valid = (tiles.down(self.valid, rows) >> intrinsics.row_numbers(rows)) & 1 != 0
        return jnp.where(valid, tiles.down(values, rows), otherwise)

    def masked(self, tile: jax.Array, otherwise: float) -> jax.Array:
        """`tile`, with `otherwise` for the entries that do not count."""
        return jnp.where(self.if_valid(jnp.int32(1), 0) != 0, tile, otherwise)


# A fold's carry. A count is the same in all the threads.
C = TypeVar("C", bound=jax.Array | None)
_Step: TypeAlias = Callable[[Team, Slab, C], C]
_More: TypeAlias = Callable[[C], jax.Array] | None


class _Read(NamedTuple):
    """A slab of a row, as it comes from memory."""

    first: jax.Array
    wanted: jax.Array
    logits: jax.Array


class _Sweeping(NamedTuple):
    start: jax.Array  # In the list of groups.
    read: _Read
    carry: Any


class Source(Protocol):
    def fold(self, low: jax.Array, step: _Step[C], init: C, run: int, more: _More[C] = None) -> C:
        """Folds `step` over slabs of at most `run` rows, which hold every ordinal from `low` up.

        It may stop once `more(carry)` is false. It runs as a job of the crew, between barriers.
        """


class Rows:
    """`segments` consecutive rows of `x`, from `first_row` on, with their group maxima.

    An id is `segment * stride + token`. A subclass may rank by a `score` of each value, which
    must not decrease with it. The `overlay` of edits is a single row's own, or else a bitmask
    for every row of `x`.
    """

    def __init__(
        self,
        x: Ref,
        maxima: Ref,
        first_row: jax.Array,
        order: Order,
        scratch: Any,
        crew: Crew,
        segments: int = 1,
        overlay: Overlay = UNEDITED,
    ) -> None:
        self.order, self.overlay, self.crew = order, overlay, crew
        self.x, self.maxima, self.first_row, self.segments = x, maxima, first_row, segments
        self.lister, self.listed_groups = scratch.lister, scratch.groups
        self.width, self.height = x.shape[1], maxima.shape[1] // THREADS
        self.groups = pl.cdiv(self.width, GROUP)
        self.stride = self.height * THREADS * GROUP
        self.parts = pl.cdiv(self.groups, _MOST_GROUPS)  # Of each segment.

    @staticmethod
    def scratch(groups: int, segments: int) -> Any:
        spare = _SPARE_GROUPS if segments > 1 or groups > _MOST_GROUPS else 0
        return plgpu.SMEM((min(groups, _MOST_GROUPS) + spare,), jnp.int32)

    def score(self, segment: Index, values: jax.Array) -> jax.Array:
        return values.astype(jnp.float32)

    def split(self, ids: jax.Array) -> tuple[Index, jax.Array]:
        """The segments and tokens of `ids`."""
        if self.segments == 1:
            return 0, ids
        return lax.div(ids, self.stride), lax.rem(ids, self.stride)

    def take(self, ids: jax.Array) -> jax.Array:
        """The scores of `ids`."""
        segment, token = self.split(ids)
        if self.segments == 1:
            values = threads.gather(self.x.at[self.first_row], token).astype(jnp.float32)
            return self.score(segment, self.overlay.at(token, values))
        rows = self.first_row + segment
        values = threads.gather(self.x, rows, token).astype(jnp.float32)
        return self.score(segment, self.overlay._replace(rows=rows).at(token, values))

    def fold(self, low: jax.Array, step: _Step[C], init: C, run: int, more: _More[C] = None) -> C:
        """Reads only the groups whose maximum reaches `low`."""

        def sweep(groups: jax.Array, carry: C) -> C:
            def job(team: Team) -> C:
                def unfinished(s: _Sweeping) -> jax.Array:
                    return (s.start < groups) & (more(s.carry) if more else True)

                def one(s: _Sweeping) -> _Sweeping:
                    # The next slab is on its way from memory while this one is worked on.
                    start = s.start + run * team.size
                    ahead = self._read(team, start, groups, run)
                    return _Sweeping(start, ahead, step(team, self._slab(s.read), s.carry))

                first = _Sweeping(jnp.int32(0), self._read(team, 0, groups, run), carry)
                return lax.while_loop(unfinished, one, first).carry

            return self.crew.run(job)

        parts = self.segments * self.parts
        if parts == 1:
            return sweep(self._list_groups(0, low, jnp.int32(0)), init)

        def fill_and_sweep(state: tuple[jax.Array, C]) -> tuple[jax.Array, C]:
            part, groups = lax.while_loop(
                lambda s: (s[0] < parts) & (s[1] <= _SPARE_GROUPS),
                lambda s: (s[0] + 1, self._list_groups(s[0], low, s[1])),
                (state[0], jnp.int32(0)),
            )
            return part, sweep(groups, state[1])

        start = jnp.int32(0), init
        return lax.while_loop(lambda s: s[0] < parts, fill_and_sweep, start)[1]

    def _list_groups(self, part: Index, low: jax.Array, length: jax.Array) -> jax.Array:
        run = pl.cdiv(self.height, self.parts)
        segment, first = part, tiles.lanes() * run
        if self.parts > 1:  # A part that hangs over the end of the summary is moved back inside it.
            segment, start = lax.div(part, self.parts), lax.rem(part, self.parts) * run * THREADS
            first += jnp.minimum(start, (self.height - run) * THREADS)
        maxima = self.maxima.at[self.first_row + segment]
        values = threads.gather_run(maxima, first, length=run, step=math.gcd(run, 4))
        word = self.order.reaching(self.score(segment, values), low)
        word &= _low_bits(self.groups - first)
        if self.parts > 1:
            word &= ~_low_bits(start - first)
        first += segment * (self.stride // GROUP)
        return self.lister.append(self.listed_groups, length, word, first)

    def _read(self, team: Team, start: Index, groups: jax.Array, run: int) -> _Read:
        """The team's slab of the listed `groups`, from the one at `start` on."""
        shift = (GROUP // run).bit_length() - 1  # Threads that share a group, as a power of two.
        slot, [room] = start + (team.lanes() >> shift), self.listed_groups.shape
        listed = threads.gather(self.listed_groups, jnp.minimum(slot, room - 1))
        wanted = -(slot < groups).astype(jnp.int32)
        first = (listed & wanted) * GROUP + (team.lanes() & ((1 << shift) - 1)) * run
        segment, token = self.split(first)
        row = (
            (self.x, self.first_row + segment)
            if self.segments > 1
            else (self.x.at[self.first_row],)
        )
        return _Read(first, wanted, read_run(row, token, run))

    def _slab(self, read: _Read) -> Slab:
        segment, token = self.split(read.first)
        overlay = self.overlay
        if self.segments > 1:
            overlay = overlay._replace(rows=self.first_row + segment)
        slab = as_slab(read.logits, token, self.width, read.wanted, overlay)
        first = slab.first if self.segments == 1 else read.first - (token - slab.first)
        return slab._replace(values=self.score(segment, slab.values), first=first)


def read_run(row: tuple[Ref, ...], first: jax.Array, run: int) -> jax.Array:
    """Each thread's `run` logits from `first` on. `row` is a ref, and any index before the last.

    A run that hangs over the end of the row is moved back inside it.
    """
    width = row[0].shape[-1]
    start = jnp.minimum(first, width - run) if width % GROUP else first
    step = math.gcd(tiles.WIDEST_LOAD // row[0].dtype.itemsize, width)
    return threads.gather_run(*row, start, length=run, step=step).astype(jnp.float32)


def as_slab(
    logits: jax.Array, first: jax.Array, width: int, valid: jax.Array, overlay: Overlay
) -> Slab:
    """What `read_run` gave, edited. `valid` is -1 for the threads whose runs count, and else 0."""
    run, start, back = len(logits), first, None
    if width % GROUP:
        back = jnp.maximum(first - (width - run), 0)
        start, valid = first - back, jnp.where(back < run, valid & ~_low_bits(back), 0)
    values = overlay.along(first, back, logits)
    return Slab(values, start, valid, width % run > 0)


class Listed(NamedTuple):
    """The start of a list of values in shared memory. A position in it stands for an id."""

    values: Ref
    length: jax.Array
    crew: Crew

    def fold(self, low: object, step: _Step[C], init: C, run: int, more: _More[C] = None) -> C:
        run, [room] = _LIST_RUN, self.values.shape

        def job(team: Team) -> C:
            def one(slab: jax.Array, carry: C) -> C:
                first = (slab * team.threads + team.lanes()) * run
                valid, first = _low_bits(self.length - first), jnp.minimum(first, room - run)
                values = threads.gather_run(self.values, first, length=run, step=run)
                return step(team, Slab(values, first, valid, True), carry)

            return lax.fori_loop(0, tiles.steps(self.length, run * team.threads), one, init)

        return self.crew.run(job)


@traced_once
def _low_bits(count: jax.Array) -> jax.Array:
    """Words with the lowest `count` bits set, for any `count`."""
    return jnp.where(count < WORD, (1 << jnp.maximum(count, 0)) - 1, -1)
