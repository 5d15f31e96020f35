"""Min-p in two launches: the summary, then a block for each tile of each row.

A block gets its row's threshold from the summary. If no group of its tile reaches that, it writes
zeros without reading the tile. A peaked row therefore costs one read and one write, as a copy does.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling import min_p as rule
from jaxdecode.sampling.ranking import GROUP, from_ordinal, to_ordinal
from pallas_kernels import intrinsics, tiles
from pallas_kernels.summary import load_summary, summarise
from pallas_kernels.tiles import Index, Ref, largest

# A smaller tile is skipped more often, but every block reads the whole summary of its row.
_TILE = 4096


def min_p_filter(probs: jax.Array, min_p: jax.Array) -> jax.Array:
    x = tiles.at_least_a_block(probs, -jnp.inf)
    rows, width = x.shape

    def zero_below(
        row: jax.Array, tile: jax.Array, x: Ref, maxima: Ref, min_p: Ref, out: Ref
    ) -> None:
        group_maxima = load_summary(maxima, row)
        least = rule.threshold(from_ordinal(largest(to_ordinal(group_maxima))), min_p[row])
        firsts = intrinsics.positions(group_maxima.shape[0]) * GROUP

        def visit(start: Index, size: int) -> None:
            span, layout = pl.ds(start, size), tiles.strided(size, width, x.dtype)
            overlaps = (firsts + GROUP > start) & (firsts < start + size)
            any_kept = largest((overlaps & (group_maxima >= least)).astype(jnp.int32)) > 0

            @pl.when(any_kept)
            def _() -> None:
                out[row, span] = rule.apply(plgpu.load(x.at[row, span], layout=layout), least)

            @pl.when(~any_kept)
            def _() -> None:
                out[row, span] = tiles.splat(rule.blank(least).astype(x.dtype), size, layout)

        tiles.for_tile(tile, width, _TILE, visit)

    grid = {"row": rows, "tile": tiles.tile_count(width, _TILE)}
    kernel = tiles.launch(zero_below, jax.ShapeDtypeStruct(x.shape, x.dtype), grid)
    return kernel(x, *summarise(x), min_p)[:, : probs.shape[1]]
