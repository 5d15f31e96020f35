"""The padding gather, in one launch: a block for each tile of each output row.

A block works out which row of the table it copies, then moves its tile once. For `last_rows`
every block sums the lengths before its own, which is cheaper than a launch to do it for them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling.padding import BAD, last_row, poison
from pallas_kernels import tiles
from pallas_kernels.tiles import THREADS, Index, Ref

_TILE = 2048  # Two to four 16-byte loads in flight for each thread.


def gather(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[rows, T, D]` at `index[rows, N]`."""
    return _copy_rows(table, index, lambda index, i: index[i])


def last_rows(packed: jax.Array, seq_lens: jax.Array) -> jax.Array:
    """The last row of each sequence of `packed[rows, T, D]`."""
    tokens = packed.shape[1]
    return _copy_rows(
        packed, seq_lens, lambda lengths, i: last_row(lengths[i], _end(lengths, i, tokens), tokens)
    )


def _end(lengths: Ref, i: jax.Array, tokens: int) -> jax.Array:
    """The sum of `lengths[:i + 1]`, or some number over `tokens` if it is larger."""
    [count] = lengths.shape
    if count < THREADS:
        values = jnp.clip(tiles.load(lengths, tiles.COPIES), 0, tokens + 1)
        return jnp.where(tiles.iota((count,), 0, tiles.COPIES) <= i, values, 0).sum(0)

    def add(step: jax.Array, sums: jax.Array) -> jax.Array:
        start = jnp.minimum(step * THREADS, count - THREADS)
        ids = start + tiles.lanes()
        values = jnp.clip(tiles.load_lanes(lengths, start), 0, tokens + 1)
        values = jnp.where((ids >= step * THREADS) & (ids <= i), values, 0)
        return jnp.minimum(sums + values, tokens + 1)

    return lax.fori_loop(0, tiles.steps(i + 1, THREADS), add, tiles.fill(0)).sum(0)


def _copy_rows(
    table: jax.Array, entries: jax.Array, locate: Callable[[Ref, jax.Array], jax.Array]
) -> jax.Array:
    """Row `i` of each result is row `locate(entries, i)` of its table."""
    padded = tiles.at_least_a_block(table, 0)
    rows, tokens, width = padded.shape
    count, dtype = entries.shape[1], table.dtype

    def copy_row(
        row: jax.Array, i: jax.Array, tile: jax.Array, table: Ref, entries: Ref, out: Ref
    ) -> None:
        source = locate(entries.at[row], i)
        found = (source >= 0) & (source < tokens)
        blank = jnp.where(source == BAD, poison(dtype), jnp.zeros((), dtype))

        def visit(start: Index, size: int) -> None:
            span, layout = pl.ds(start, size), tiles.strided(size, width, dtype)

            @pl.when(found)
            def _() -> None:
                out[row, i, span] = plgpu.load(table.at[row, source, span], layout=layout)

            @pl.when(~found)
            def _() -> None:
                out[row, i, span] = tiles.splat(blank, size, layout)

        tiles.for_tile(tile, width, _TILE, visit)

    grid = {"row": rows, "entry": count, "tile": tiles.tile_count(width, _TILE)}
    kernel = tiles.launch(copy_row, jax.ShapeDtypeStruct((rows, count, width), dtype), grid)
    return kernel(padded, entries)[..., : table.shape[2]]
