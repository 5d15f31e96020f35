"""Turns a mask into a list, on a backend with no scatter, gather or cumulative sum.

Each thread packs its column of the mask into a word, and a prefix sum gives each column its
first slot in the list. Then the roles turn round: each thread takes one slot, finds the column
that owns it, and finds its bit in that column's word.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.tiles import SLAB, THREADS, Ref

# A round of the prefix sum adds this many shifted copies. Their product is the block's size.
_RADICES = (4, 4, 8)
_COLUMN_BITS = 7


class Compactor(NamedTuple):
    """Shared memory for `append`."""

    sums: Ref  # Behind 128 zeros, so that a shifted load needs no mask.
    words: Ref

    @staticmethod
    def scratch() -> "Compactor":
        return Compactor(plgpu.SMEM((2 * THREADS,), jnp.int32), plgpu.SMEM((THREADS,), jnp.int32))

    def reset(self) -> None:
        self.sums[pl.ds(0, THREADS)] = tiles.fill(0)

    def append(
        self,
        mask: jax.Array,
        entry: Callable[[jax.Array, jax.Array], jax.Array],
        out: Ref,
        length: jax.Array,
    ) -> jax.Array:
        """Appends `entry(row, column)` for each set bit of `mask[<= 32, 128]` to `out[:length]`.

        Returns the new length. Up to 127 slots past it are overwritten with zeros.
        """
        bits = jnp.where(mask, 1 << tiles.iota(mask.shape, 0), 0)
        word = bits.sum(0)
        counts = _popcount(word)
        firsts = self._prefix_sum(counts) - counts
        added = self.sums[2 * THREADS - 1]
        # Increasing in the column, so the last one at or before a slot is also the largest.
        self.sums[pl.ds(THREADS, THREADS)] = (firsts << _COLUMN_BITS) | tiles.lanes()
        self.words[...] = word

        @pl.loop(0, tiles.steps(added, THREADS))
        def _(block: jax.Array) -> None:
            slot = block * THREADS + tiles.lanes()
            owner, word = self._owner(slot)
            row = _nth_set_bit(word, slot - (owner >> _COLUMN_BITS))
            entries = entry(row, owner & (THREADS - 1))
            out[pl.ds(length + block * THREADS, THREADS)] = jnp.where(slot < added, entries, 0)

        return length + added

    def _prefix_sum(self, x: jax.Array) -> jax.Array:
        """Inclusive. It is left in `sums` as well."""
        stride = 1
        for radix in _RADICES:
            self.sums[pl.ds(THREADS, THREADS)] = x
            for i in range(1, radix):
                x += tiles.load_lanes(self.sums, THREADS - i * stride)
            stride *= radix
        self.sums[pl.ds(THREADS, THREADS)] = x
        return x

    def _owner(self, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The entry of `sums`, and the word, of the last column that starts by each slot."""
        bound = tiles.down((slot + 1) << _COLUMN_BITS)

        def scan(part: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            columns = tiles.load_across(self.sums, THREADS + part * SLAB)
            owner = jnp.maximum(found[0], jnp.where(columns < bound, columns, 0).max(0))
            words = tiles.load_across(self.words, part * SLAB)
            word = jnp.where(columns == tiles.down(owner), words, 0).sum(0)
            return owner, jnp.where((owner & (THREADS - 1)) >= part * SLAB, word, found[1])

        return lax.fori_loop(0, THREADS // SLAB, scan, (tiles.fill(0), tiles.fill(0)))


def _popcount(x: jax.Array) -> jax.Array:
    shift = lax.shift_right_logical
    x = x - (shift(x, 1) & 0x55555555)
    x = (x & 0x33333333) + (shift(x, 2) & 0x33333333)
    return shift(((x + shift(x, 4)) & 0x0F0F0F0F) * 0x01010101, 24)


def _nth_set_bit(word: jax.Array, n: jax.Array) -> jax.Array:
    """The position of the set bit with `n` others below it."""
    position = tiles.fill(0)
    for half in (16, 8, 4, 2, 1):
        below = _popcount((word >> position) & ((1 << half) - 1))
        higher = n >= below
        n = jnp.where(higher, n - below, n)
        position = jnp.where(higher, position + half, position)
    return position
