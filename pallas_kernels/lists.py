"""Prefix sums over a block, and lists that are built with them.

A prefix sum gives each thread its place in a list, so a list's order is the same in every run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.tiles import THREADS, WARP, Index, Ref, traced_once


class Lister(NamedTuple):
    """Shared memory, through which warps pass their sums."""

    counts: Ref
    masses: Ref

    @staticmethod
    def scratch() -> "Lister":
        return Lister(*(plgpu.SMEM((THREADS,), dtype) for dtype in (jnp.int32, jnp.float32)))

    def prefix_sum(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For `x` in `LANES`: the sum over the threads before each, and over all."""
        before, of_warp = _prefix_sum_in_warp(x)
        sums = self.counts if x.dtype == jnp.int32 else self.masses
        sums[...] = of_warp
        return _add_earlier_warps(before, [sums[first] for first in range(0, THREADS, WARP)])

    def append(self, out: Ref, length: Index, word: jax.Array, first: jax.Array) -> jax.Array:
        """Appends `first + i` to `out[:length]` for each set bit `i` of each thread's `word`.

        Returns the new length. Entries that fall outside `out` are counted and dropped, so a
        negative `length` skips that many. The caller owes a barrier before `out` is read.
        """
        before, added = self.prefix_sum(intrinsics.population_count(word))
        word &= lax.select(length + added > 0, -1, 0)  # Skipping then costs nothing.
        threads.scatter_bits(out, before + length, word, first)
        return length + added


@traced_once
def pack(mask: jax.Array) -> jax.Array:
    """Each thread's column of a tile of up to 32 rows, as the bits of a word."""
    return jnp.where(mask, 1 << intrinsics.row_numbers(len(mask)), 0).sum(0)


@traced_once
def _prefix_sum_in_warp(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    before, lanes = tiles.fill(0, x.dtype), tiles.lanes()
    for distance in (1, 2, 4, 8, 16):
        other = intrinsics.shuffle(x, distance)
        before, x = lax.select((lanes & distance) > 0, before + other, before), x + other
    return before, x


@traced_once
def _add_earlier_warps(before: jax.Array, sums: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    whole, warp = sums[0], tiles.lanes() >> 5
    for index, of_warp in enumerate(sums[1:], 1):
        before = lax.select(warp == index, before + whole, before)
        whole += of_warp
    return before, whole
