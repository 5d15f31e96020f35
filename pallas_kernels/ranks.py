"""Ranks a short list in shared memory. The list is in order of id, which settles the ties."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.tiles import THREADS, Index, Ref

_RUN = 8  # Ordinals that are compared together: two 16-byte loads.
_TURN = 32  # Those in a turn of the loop, whose loads overlap.


def within_block(ordinals: Ref, start: Index, length: jax.Array) -> jax.Array:
    """The rank of each of the 128 ordinals from `start` among them, by comparing all with all.

    Those from `length` on are `ABSENT`, and their ranks mean nothing.
    """
    own = tiles.down(tiles.load_lanes(ordinals, start), _RUN)
    own_run = tiles.lanes() & -_RUN

    def run_at(first: jax.Array) -> jax.Array:
        return threads.gather_run(ordinals, first + start, length=_RUN, step=4)

    def compare(turn: jax.Array, rank: jax.Array) -> jax.Array:
        for offset in range(0, _TURN, _RUN):
            # An equal ordinal ranks ahead if its run is earlier.
            first = tiles.fill(offset) + turn * _TURN
            beaten_by = own - tiles.down((first < own_run).astype(jnp.int32), _RUN)
            rank += intrinsics.count(run_at(first) > beaten_by)
        return rank

    earlier = intrinsics.row_numbers(len(own)) < tiles.down(tiles.lanes() - own_run, _RUN)
    ties = intrinsics.count(earlier & (run_at(own_run) == own))
    return lax.fori_loop(0, tiles.steps(jnp.minimum(length, THREADS), _TURN), compare, ties)


def in_other_blocks(sorted_ordinals: Ref, block: jax.Array, ordinals: jax.Array) -> jax.Array:
    """How many ordinals of the other blocks rank ahead of each of one block's `ordinals`.

    Every block of `sorted_ordinals` is sorted, so each thread makes a binary search of all at once.
    """
    shape = sorted_ordinals.shape[0] // THREADS, THREADS
    other = intrinsics.row_numbers(shape[0])
    beaten_by = tiles.down(ordinals, shape[0]) - (other < block).astype(jnp.int32)
    first = end = other * THREADS
    for stride in (64, 32, 16, 8, 4, 2, 1, 1):
        ahead = threads.gather(sorted_ordinals, end + (stride - 1)) > beaten_by
        end = lax.select(ahead, end + stride, end)
    return jnp.where(other != block, end - first, 0).sum(0)
