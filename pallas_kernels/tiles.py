"""Layouts, loads and the launch that the kernels share. Layouts are those of a warpgroup."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Index: TypeAlias = jax.Array | int  # A scalar, traced or not.
Ref: TypeAlias = Any  # Global or shared memory. Pallas has no public type for it.

THREADS = 128  # In a warpgroup, which is the whole of a block that has no `crew.py`.
WARP = 32
WORD = 32  # Bits.
WIDEST_LOAD = 16  # Bytes.
WARPGROUP_AXIS = "warpgroup"

# `[n, 128]`, with a column to each thread. Its loads are one element wide, so any offset is
# aligned. The lanes are split 16 by 2 to keep the compiler from using `ldmatrix`, which is not.
COLUMNS = plgpu.Layout.TILED(
    plgpu.Tiling(((1, THREADS), (32,), (2,), (1,))),
    warp_dims=(-4,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
LANES = COLUMNS.reduce(0)  # `[128]`, with an element to each thread.
COPIES = COLUMNS.reduce(1)  # `[n]`, with all of it in every thread.

# For functions that a kernel calls many times, since tracing is a quarter of its first call. They
# are inlined at once, because the interpreter does not look inside a `jit`.
traced_once = functools.partial(jax.jit, inline=jax.Inline.JAX_EARLY)


def launch(
    body: Callable[..., None],
    out_type: Any,
    grid: dict[str, int],
    scratch: Any = (),
    warpgroups: int = 1,
    **compiler_params: Any,
) -> Callable[..., Any]:
    """A kernel whose `body` gets its block's indices, then the inputs, outputs and scratch.

    An input may be a pytree. So may `out_type`, whose parts come apart only if it is a plain tuple.
    """
    sizes = tuple(grid.values())
    out_leaves, out_tree = jax.tree.flatten(out_type)

    def kernel(in_tree: Any, *refs: Ref) -> None:
        in_refs, refs = refs[: in_tree.num_leaves], refs[in_tree.num_leaves :]
        out_refs, scratch = refs[: len(out_leaves)], refs[len(out_leaves) :]
        inputs = jax.tree.unflatten(in_tree, in_refs)
        outputs = jax.tree.unflatten(out_tree, out_refs)
        # One flat grid, since only its first dimension may exceed 65,535.
        block = lax.axis_index("block")
        indices: list[jax.Array] = []
        for size in reversed(sizes[1:]):
            indices.insert(0, lax.rem(block, size))
            block = lax.div(block, size)
        body(
            block, *indices, *inputs, *(outputs if type(outputs) is tuple else [outputs]), *scratch
        )

    def call(*inputs: Any) -> Any:
        leaves, in_tree = jax.tree.flatten(inputs)

        def named(*refs: Ref) -> None:
            kernel(in_tree, *refs)

        named.__name__ = body.__name__  # Profiles and the compiler's reports go by this name.
        results = plgpu.kernel(
            named,
            out_type=tuple(out_leaves),
            grid=(math.prod(sizes),),
            grid_names=("block",),
            scratch_types=scratch,
            num_threads=warpgroups if warpgroups > 1 else None,
            thread_name=WARPGROUP_AXIS if warpgroups > 1 else None,
            # Explicit layouts compile five times faster than inferred ones.
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, **compiler_params
            ),
        )(*leaves)
        return jax.tree.unflatten(out_tree, results)

    return call


def own_row(ref: Ref, index: jax.Array) -> Ref:
    """`ref.at[index]`, but an argument that all rows share has only one."""
    return ref.at[index if ref.shape[0] > 1 else 0]


def load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def load_lanes(ref: Ref, start: jax.Array | int) -> jax.Array:
    return load(ref.at[pl.ds(start, THREADS)], LANES)


def iota(shape: tuple[int, ...], axis: int, layout: Any = COLUMNS) -> jax.Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def lanes() -> jax.Array:
    return iota((THREADS,), 0, LANES)


def fill(value: float, dtype: jax.typing.DTypeLike = jnp.int32) -> jax.Array:
    return plgpu.layout_cast(jnp.full((THREADS,), value, dtype), LANES)


def down(x: jax.Array, rows: int) -> jax.Array:
    """Repeats `LANES` in each of `rows` rows."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (rows, THREADS), (1,)), COLUMNS)


def stack(rows: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([down(row, 1) for row in rows])


# Mosaic GPU reduces one axis at a time. The first is the cheap one: it stays within a thread.


def total(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.int32) if x.dtype == jnp.bool_ else x
    return total(x.sum(0, dtype=x.dtype)) if x.ndim else x


def largest(x: jax.Array) -> jax.Array:
    return largest(x.max(0)) if x.ndim else x


def smallest(x: jax.Array) -> jax.Array:
    """For integers. A warp finds their maximum in one instruction, but not their minimum."""
    return ~largest(~x)


def steps(count: jax.Array, size: int) -> jax.Array:
    """How many steps of `size` cover `count`."""
    return lax.div(count + (size - 1), size)


def at_least_a_block(x: jax.Array, value: float) -> jax.Array:
    """Pads rows too short to give each thread an element."""
    missing = THREADS - x.shape[-1]
    if missing <= 0:
        return x
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)], constant_values=value)


def tile_count(width: int, tile: int) -> int:
    return max(1, width // tile)


def for_tile(index: jax.Array, width: int, tile: int, visit: Callable[[Index, int], None]) -> None:
    """Calls `visit(start, size)` on spans that cover one of a row's `tile_count` tiles.

    Sizes are multiples of 128. The last tile takes the ragged end too, through a span that
    overlaps the one before it: two blocks never touch the same element.
    """
    whole, rest = divmod(width, tile)
    if whole:
        visit(index * tile, tile)

    def ragged_end() -> None:
        if rest >= THREADS:
            visit(whole * tile, rest // THREADS * THREADS)
        if rest % THREADS:
            visit(width - THREADS, THREADS)

    if rest:
        pl.when(index == tile_count(width, tile) - 1)(ragged_end)


def strided(size: int, width: int, dtype: jax.typing.DTypeLike) -> Any:
    """The layout with the widest accesses that suit a span of a row of `width` elements."""
    vector = math.gcd(WIDEST_LOAD // jnp.dtype(dtype).itemsize, width, size // THREADS)
    return plgpu.Layout.WG_STRIDED((size,), vec_size=vector)


def splat(value: jax.Array, size: int, layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.broadcast_to(value, (size,)), layout)
