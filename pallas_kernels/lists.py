"""Prefix sums over threads, and lists that are built with them.

A prefix sum gives each thread its place in a list, so a list's order is the same in every run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.crew import ALONE, Team
from pallas_kernels.tiles import WARP, Index, Ref, traced_once


class Lister(NamedTuple):
    """Shared memory, through which warps pass their sums."""

    counts: Ref
    masses: Ref

    @staticmethod
    def scratch() -> "Lister":
        return Lister(*(plgpu.SMEM((WARP,), dtype) for dtype in (jnp.int32, jnp.float32)))

    def prefix_sum(self, x: jax.Array, team: Team = ALONE) -> tuple[jax.Array, jax.Array]:
        """For `x` in `LANES`: the sum over the team's threads before each, and over all."""
        lanes = intrinsics.pinned(team.lanes())
        before, of_warp = _prefix_sum_in_warp(x, lanes)
        sums, warp = self.counts if x.dtype == jnp.int32 else self.masses, lanes >> 5
        team.barrier()
        threads.scatter(sums, warp, of_warp, where=lanes & (WARP - 1) == 0)
        team.barrier()
        return _add_earlier_warps(before, warp, [sums[i] for i in range(team.threads // WARP)])

    def append(
        self, out: Ref, length: Index, word: jax.Array, first: jax.Array, team: Team = ALONE
    ) -> jax.Array:
        """Appends `first + i` to `out[:length]` for each set bit `i` of each `word`.

        Returns the new length. Entries that fall outside `out` are counted and dropped, so a
        negative `length` skips that many. The caller owes a barrier before `out` is read.
        """
        before, added = self.prefix_sum(intrinsics.population_count(word), team)
        word &= lax.select(length + added > 0, -1, 0)  # Skipping then costs nothing.
        threads.scatter_bits(out, before + length, word, first)
        return length + added


@traced_once
def _prefix_sum_in_warp(x: jax.Array, lanes: jax.Array) -> tuple[jax.Array, jax.Array]:
    before = tiles.fill(0, x.dtype)
    for distance in (1, 2, 4, 8, 16):
        other = intrinsics.shuffle(x, distance)
        before, x = lax.select((lanes & distance) > 0, before + other, before), x + other
    return before, x


@traced_once
def _add_earlier_warps(
    before: jax.Array, warp: jax.Array, sums: list[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    whole = sums[0]
    for index, of_warp in enumerate(sums[1:], 1):
        before = lax.select(warp == index, before + whole, before)
        whole += of_warp
    return before, whole
