"""Top-k in two launches: the summary, then a block per row that selects from it.

The logits are read once. Selection reads the summary, and up to about k groups of 128 again.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdecode.sampling.ranking import ABSENT, INF_ORDINAL, flushed, to_ordinal
from pallas_kernels import intrinsics, threads, threshold, tiles
from pallas_kernels.crew import Crew
from pallas_kernels.order import Order
from pallas_kernels.selector import Scratch, Selector, launch_selection
from pallas_kernels.summary import load_summary, summarise
from pallas_kernels.sweep import Rows
from pallas_kernels.tiles import THREADS, Index, Ref, largest


class _FlushedRows(Rows):
    def score(self, segment: Index, values: jax.Array) -> jax.Array:
        return flushed(values)


def top_k(x: jax.Array, *, k: int, flush: bool) -> tuple[jax.Array, jax.Array]:
    x = tiles.at_least_a_block(x, -jnp.inf)  # Padding loses every tie, by its id.
    [maxima] = summarise(x)

    def select_top_k(
        row: jax.Array, x: Ref, maxima: Ref, values: Ref, indices: Ref, scratch: Scratch, crew: Crew
    ) -> None:
        def write(rank: jax.Array, ids: jax.Array, found: jax.Array, where: jax.Array) -> None:
            threads.scatter(values.at[row], rank, found.astype(values.dtype), where)
            threads.scatter(indices.at[row], rank, ids, where)

        summary = load_summary(maxima, row)
        ordinals = to_ordinal(flushed(summary) if flush else summary)
        rows = (_FlushedRows if flush else Rows)(
            x, maxima, row, Order(x.dtype, largest(ordinals)), scratch, crew
        )
        ordinals = jnp.where(intrinsics.positions(rows.height) < rows.groups, ordinals, ABSENT)
        guess = functools.partial(threshold.guess, rows.order, ordinals, rows.groups)
        Selector(rows, scratch, guess).best(k, -INF_ORDINAL, write)

    out_type = tuple(jax.ShapeDtypeStruct((len(x), k), dtype) for dtype in (x.dtype, jnp.int32))
    grid, blocks = {"row": len(x)}, pl.cdiv(k, THREADS)
    return launch_selection(select_top_k, out_type, grid, maxima.shape[1], blocks=blocks)(x, maxima)
