"""Operations on registers that Pallas lacks, or lowers at a much greater cost."""

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math

from pallas_kernels import inline, tiles
from pallas_kernels.tiles import THREADS


def population_count(x: jax.Array) -> jax.Array:
    """Mosaic GPU does not lower JAX's."""
    if inline.interpreting.value:
        return jax.lax.population_count(x)
    return inline.returning(x.shape, x.dtype, lambda x: map(math.ctpop, inline.own(x)), x)


def exp2(x: jax.Array) -> jax.Array:
    """One instruction, where keeping subnormal results takes four."""
    if inline.interpreting.value or not x.ndim:
        return jnp.exp2(x)
    return inline.returning(x.shape, x.dtype, lambda x: inline.own(x.exp2(approx=True)), x)


def shuffle(x: jax.Array, distance: int) -> jax.Array:
    """`x[lane ^ distance]`, for a distance within a warp."""
    if inline.interpreting.value:
        return x[jnp.arange(THREADS) ^ distance]
    return inline.returning(
        x.shape, x.dtype, lambda x: [utils.shfl_bfly(inline.own(x)[0], distance)], x
    )


def row_numbers(rows: int) -> jax.Array:
    """Each element's row in a tile. As constants, they lower and compile faster than an iota."""
    if inline.interpreting.value:
        return tiles.iota((rows, THREADS), 0)

    def constants() -> list[ir.Value]:
        return [mgpu.c(row, ir.IntegerType.get_signless(32)) for row in range(rows)]

    return inline.returning((rows, THREADS), jnp.int32, constants)


def positions(rows: int) -> jax.Array:
    """0, 1, 2... as `[rows, 128]`."""
    return row_numbers(rows) * THREADS + tiles.down(tiles.lanes(), rows)
