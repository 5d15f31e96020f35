"""Operations on registers that Pallas lacks, or lowers at a much greater cost."""

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

from pallas_kernels import inline, tiles
from pallas_kernels.tiles import THREADS, WORD, traced_once


def population_count(x: jax.Array) -> jax.Array:
    """Mosaic GPU does not lower JAX's."""
    if inline.interpreting.value:
        return jax.lax.population_count(x)
    return inline.returning(x.shape, x.dtype, lambda x: map(math.ctpop, inline.own(x)), x)


@traced_once
def pack(mask: jax.Array) -> jax.Array:
    """Each thread's column of a tile of up to 32 rows, as the bits of a word."""
    return jnp.where(mask, 1 << row_numbers(len(mask)), 0).sum(0)


def count(mask: jax.Array) -> jax.Array:
    """The sum down each thread's column. `ptxas` makes a slow chain of a plain sum of booleans."""
    return population_count(pack(mask)) if len(mask) <= WORD else mask.astype(jnp.int32).sum(0)


def pack_at_least(values: jax.Array, bound: jax.Array) -> jax.Array:
    """`pack(values >= bound)`, for floats that are not NaN and a `bound` that is not zero.

    It shifts in the sign of each difference. Subtraction runs on units that comparisons leave idle.
    """
    if inline.interpreting.value:
        return pack(values >= bound)

    def signs(differences: mgpu.FragmentedArray) -> list[ir.Value]:
        i32 = ir.IntegerType.get_signless(32)
        word = mgpu.c(-1, i32)
        for difference in reversed(inline.own(differences)):
            word = llvm.intr_fshl(word, arith.bitcast(i32, difference), mgpu.c(1, i32))
        return [word]

    return ~inline.returning((THREADS,), jnp.int32, signs, values - bound)


def pinned(x: jax.Array) -> jax.Array:
    """`x`, but LLVM cannot hoist what follows from it out of a loop.

    What it hoists stays in registers all through the kernel, and a thread has seven predicates.
    """
    if inline.interpreting.value:
        return x

    def copy(x: mgpu.FragmentedArray) -> list[ir.Value]:
        [own] = inline.own(x)
        return [llvm.inline_asm(own.type, [own], "mov.b32 $0, $1;", "=r,r", has_side_effects=True)]

    return inline.returning(x.shape, x.dtype, copy, x)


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


def positions(rows: int, lanes: jax.Array | None = None, threads: int = THREADS) -> jax.Array:
    """0, 1, 2... as `[rows, 128]`. In a team of more `threads`, this warpgroup's `lanes` of it."""
    return row_numbers(rows) * threads + tiles.down(tiles.lanes() if lanes is None else lanes, rows)
