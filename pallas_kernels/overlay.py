"""Applies a row's edits to its logits as they are read: a patch of new values, then a bitmask."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.patch import Patch
from pallas_kernels.tiles import WORD


class Overlay(NamedTuple):
    """Arrays over rows, or one row's refs. With neither part, it changes nothing."""

    patch: Patch | None = None
    bitmask: Any = None
    rows: Any = None  # If `bitmask` is that of all the rows, the one that each id lies in.

    def of_row(self, row: jax.Array) -> "Overlay":
        return jax.tree.map(lambda ref: tiles.own_row(ref, row), self)

    def at(self, ids: jax.Array, values: jax.Array) -> jax.Array:
        """Edits the float32 `values` of `ids`."""
        if self.patch is not None:
            marked, slots = self.patch.slots(ids)
            values = jnp.where(marked, threads.gather(self.patch.values, slots), values)
        if self.bitmask is not None:
            allowed = (self._allowed(ids) >> (ids & (WORD - 1))) & 1 != 0
            values = jnp.where(allowed, values, -jnp.inf)
        return values

    def along(self, first: jax.Array, skipped: jax.Array | None, values: jax.Array) -> jax.Array:
        """Edits a tile in which each thread has the ids from `first` on, all in one word.

        They start `skipped` rows down the tile, and the rows above mean nothing.
        """
        if self.patch is None and self.bitmask is None:
            return values
        rows = intrinsics.row_numbers(len(values))

        def bits(word: jax.Array) -> jax.Array:
            word >>= first & (WORD - 1)
            word = word if skipped is None else word << jnp.minimum(skipped, WORD - 1)
            return tiles.down(word, len(values))

        if self.patch is not None:
            marked = bits(threads.gather(self.patch.marked, first >> 5))
            slots = tiles.down(self.patch.slots(first)[1], len(values))
            slots += intrinsics.population_count(marked & ~(-1 << rows))
            patched = threads.gather(self.patch.values, slots)
            values = jnp.where(marked & (1 << rows) != 0, patched, values)
        if self.bitmask is not None:
            values = jnp.where(bits(self._allowed(first)) & (1 << rows) != 0, values, -jnp.inf)
        return values

    def _allowed(self, ids: jax.Array) -> jax.Array:
        """The bitmask's word for each id. Past its end, none is allowed."""
        words, rows = self.bitmask.shape[-1], () if self.rows is None else (self.rows,)
        word = threads.gather(self.bitmask, *rows, jnp.minimum(ids >> 5, words - 1))
        return jnp.where(ids >> 5 < words, word.astype(jnp.int32), 0)


UNEDITED = Overlay()
