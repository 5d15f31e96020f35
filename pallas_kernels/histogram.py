"""Radix selection: count the tokens in a range of values into 256 bins, and keep the cut's bin.

Each pass settles 8 bits of the ordinal whatever the data, so two reach a single bfloat16, three a
float16 and four a float32. Masses are summed in fixed point, since integer atomics give the same
sum in any order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling.ranking import Goal, Tally, from_ordinal
from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.crew import Team
from pallas_kernels.lists import Lister
from pallas_kernels.order import Bracket, Order
from pallas_kernels.sweep import Slab, Source
from pallas_kernels.tiles import THREADS, WARP, WORD, Ref, smallest, total

_BITS = 8
_BINS = 1 << _BITS
_OWN = _BINS // THREADS  # Neighbouring bins that a thread reads.
_COUNTS, _HIGH, _LOW = range(3)
_RUN = 16  # Half a word's worth, which halves the code and still hides the loads.
# A weight is cut into two integers. All the high parts sum to under 2**30, and 2**20 low parts fit
# too. What is left out comes to under 2e-6 of the row's mass.
_HIGH_BITS, _LOW_BITS = 30, 11
_EXPONENT = 0x7F800000


class Histogram(NamedTuple):
    """Shared memory, with a row of counts and two of masses. Bin 0 has the highest ordinals.

    Past the last bin, each lane of a warp has one for the tokens that do not count.
    """

    bins: Ref

    @staticmethod
    def scratch() -> "Histogram":
        return Histogram(plgpu.SMEM((3, _BINS + WARP), jnp.int32))

    def narrow(
        self, source: Source, order: Order, lister: Lister, bracket: Bracket, goal: Goal
    ) -> Bracket:
        """The first bin that meets `goal`, or else the last that holds a token."""
        span = (bracket.high - bracket.low).astype(jnp.uint32)
        shift = jnp.maximum(WORD - _BITS - lax.clz(span | 1).astype(jnp.int32), order.grain_bits)
        self._fill(source, order, bracket, span, shift)

        bins = tiles.down(tiles.lanes() * _OWN, _OWN) + intrinsics.row_numbers(_OWN)
        counts = self._own(_COUNTS)
        ahead, tokens = _prefix_sum(lister, counts)
        before = Tally(ahead + bracket.above.tokens, bracket.above.mass)
        through = Tally(before.tokens + counts, before.mass)
        if order.mass is not None:
            high, low = (self._own(row).astype(jnp.float32) for row in (_HIGH, _LOW))
            summed = (high + low * 2.0**-_LOW_BITS) * _step(order.mass)
            each = order.weight(from_ordinal(bracket.high - (bins << shift)))
            alike = jnp.where(counts > 0, counts.astype(jnp.float32) * each, 0.0)
            masses = jnp.where(shift > order.grain_bits, summed, alike)
            before = before._replace(mass=_prefix_sum(lister, masses)[0] + before.mass)
            through = through._replace(mass=before.mass + masses)
        ends = (counts > 0) & (goal.is_met(through) | (ahead + counts == tokens))
        chosen = smallest(jnp.where(ends, bins, _BINS - 1))

        def of_chosen(x: jax.Array) -> jax.Array:
            return total(jnp.where(bins == chosen, x, 0)) if x.ndim else x

        high = bracket.high - (chosen << shift)
        extent = jnp.minimum((high - bracket.low).astype(jnp.uint32), _extent(shift, order))
        low = high - extent.astype(jnp.int32)
        return Bracket(low, high, self.bins[_COUNTS, chosen], Tally(*map(of_chosen, before)))

    def _fill(
        self, source: Source, order: Order, bracket: Bracket, span: jax.Array, shift: jax.Array
    ) -> None:
        unit = 0.0 if order.mass is None else 1 / _step(order.mass)

        def add(team: Team, slab: Slab, _: None) -> None:
            # An ordinal above the bracket wraps round.
            depth = bracket.high - order.ordinal(slab.values)
            inside = depth.astype(jnp.uint32) < slab.if_valid(span + 1, 0)
            spare = tiles.down(_BINS + (tiles.lanes() & (WARP - 1)), len(depth))
            bins = jnp.where(inside, lax.shift_right_logical(depth, shift), spare)
            ones = tiles.down(tiles.fill(1), len(bins))
            threads.scatter_add(self.bins, _COUNTS, bins, ones)

            def add_masses() -> None:
                weights = order.weight(slab.values)
                high = (weights * unit).astype(jnp.int32)
                rest = weights * (unit * 2**_LOW_BITS) + high.astype(jnp.float32) * -(2**_LOW_BITS)
                low = rest.astype(jnp.int32)
                threads.scatter_add(self.bins, _HIGH, bins, high)
                threads.scatter_add(self.bins, _LOW, bins, low)

            if order.mass is not None:  # The mass of a bin of one ordinal follows from its count.
                pl.when(shift > order.grain_bits)(add_masses)

        threads.barrier()
        for row in (_COUNTS,) if order.mass is None else (_COUNTS, _HIGH, _LOW):
            places = intrinsics.positions(_OWN)
            threads.scatter(self.bins.at[row], places, tiles.down(tiles.fill(0), _OWN))
        source.fold(bracket.low, add, None, _RUN)

    def _own(self, row: int) -> jax.Array:
        return threads.gather_run(self.bins.at[row], tiles.lanes() * _OWN, length=_OWN, step=_OWN)


def _extent(shift: jax.Array, order: Order) -> jax.Array:
    """From a bin's lowest ordinal to its highest."""
    return ((1 << shift) - order.grain).astype(jnp.uint32)


def _step(mass: jax.Array) -> jax.Array:
    """The weight of 1 in a high part. It is a power of two, so equal weights add up exactly."""
    power = lax.bitcast_convert_type(mass, jnp.int32) & _EXPONENT
    return lax.bitcast_convert_type(power, jnp.float32) * 2.0 ** (1 - _HIGH_BITS)


def _prefix_sum(lister: Lister, pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum of the bins before each, and of all, when every thread holds two neighbours."""
    before, whole = lister.prefix_sum(pairs.sum(0))
    return tiles.stack([before, before + pairs[:1].sum(0)]), whole
