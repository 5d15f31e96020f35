"""Loads, stores and sums at an index that differs from thread to thread, which Pallas lacks.

An index is `LANES` (one for each thread) or a tile in `COLUMNS` (several). Nothing checks its
bounds. Unlike Pallas's own stores, these bring no barrier: call `barrier` between a store and
another thread's use of the same place.

Each function begins with its twin for the interpreter.
"""

from collections.abc import Iterator

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, memref, scf, vector

from pallas_kernels import inline, tiles
from pallas_kernels.tiles import THREADS, WORD, Ref

_NE, _BELOW = arith.CmpIPredicate.ne, arith.CmpIPredicate.ult
_BITS_A_TURN = 4  # Finding a bit is slow, but the searches of one turn overlap.


def gather(ref: Ref, *index: jax.Array) -> jax.Array:
    """`ref[*index]`."""
    if inline.interpreting.value:
        return ref[...][index]

    def load(ref: ir.Value, *index: mgpu.FragmentedArray) -> list[ir.Value]:
        return [memref.load(ref, list(at)) for at in zip(*map(_offsets, index), strict=True)]

    return inline.returning(index[0].shape, ref.dtype, load, ref, *index)


def gather_run(ref: Ref, *start: jax.Array, length: int, step: int) -> jax.Array:
    """`length` neighbours for each thread, from `ref[*start]` on, as a tile.

    A load takes `step` of them, so every start must be aligned to that many.
    """
    if inline.interpreting.value:
        return ref[...][(*start[:-1], start[-1][None] + jnp.arange(length)[:, None])]

    def load(ref: ir.Value, *start: mgpu.FragmentedArray) -> Iterator[ir.Value]:
        *outer, first = (_offsets(index)[0] for index in start)
        element = ir.MemRefType(ref.type).element_type
        kind, alignment = ir.VectorType.get((step,), element), step * mgpu.bytewidth(element)
        for offset in range(0, length, step):
            at = arith.addi(first, mgpu.c(offset, first.type))
            values = vector.load(kind, ref, [*outer, at], alignment=alignment)
            yield from (vector.extract(values, [], [i]) for i in range(step))

    return inline.returning((length, THREADS), ref.dtype, load, ref, *start)


def scatter(ref: Ref, index: jax.Array, value: jax.Array, where: jax.Array | None = None) -> None:
    """`ref[index] = value`, where `where` holds. Stores to one place must agree."""
    if inline.interpreting.value:
        index = index if where is None else jnp.where(where, index, ref.shape[0])
        ref[...] = ref[...].at[index].set(value, mode="drop")
        return

    def store(ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        for element in zip(*map(inline.own, arrays), strict=True):
            _store(ref, *element)

    inline.writing(store, ref, index, value, *() if where is None else (where,))


def scatter_bits(ref: Ref, start: jax.Array, word: jax.Array, first: jax.Array) -> None:
    """Stores `first + i` for each set bit `i` of a thread's `word`, in order from `ref[start]` on.

    What falls outside `ref` is dropped.
    """
    if inline.interpreting.value:
        bits = jnp.arange(WORD)[:, None]
        is_set = (word[None] >> bits) & 1
        index = start[None] + is_set.cumsum(0) - 1
        return scatter(ref, index, first[None] + bits, (is_set == 1) & (index >= 0))
    [size] = ref.shape

    def store(ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        [at], [word], [first] = map(inline.own, arrays)
        zero, one, end = (mgpu.c(n, word.type) for n in (0, 1, size))
        loop = scf.WhileOp([word.type] * 2, [word, at])
        before, body = (region.blocks.append(word.type, word.type) for region in loop.regions)
        with ir.InsertionPoint(before):
            scf.condition(arith.cmpi(_NE, before.arguments[0], zero), before.arguments)
        with ir.InsertionPoint(body):
            word, at = body.arguments
            for _ in range(_BITS_A_TURN):
                wanted = arith.andi(arith.cmpi(_NE, word, zero), arith.cmpi(_BELOW, at, end))
                _store(ref, at, arith.addi(first, math.cttz(word)), wanted)
                word, at = arith.andi(word, arith.subi(word, one)), arith.addi(at, one)
            scf.yield_([word, at])
        utils.warp_barrier()  # The warp goes on as one.

    inline.writing(store, ref, start, word, first)


def scatter_add(ref: Ref, row: int, index: jax.Array, value: jax.Array) -> None:
    """`ref[row, index] += value` in shared memory, atomically.

    It takes int32 alone, whose sum does not depend on which thread comes first. It has no `where`,
    since `ptxas` makes a branch of each predicated atomic: aim the others at a harmless place.
    """
    if inline.interpreting.value:
        ref[...] = ref[...].at[row, index].add(value)
        return
    # With the row in the instruction, the rows share their addresses.
    ptx = f"red.shared.add.s32 [$0+{row * ref.shape[1] * ref.dtype.itemsize}], $1;"
    _atomically(ptx, ref, index, value)


def set_bits(ref: Ref, bits: jax.Array, where: jax.Array) -> None:
    """Sets bits of a bitmask of 128 words or more in shared memory, atomically, `where` told to."""
    if inline.interpreting.value:
        size = ref.shape[0] * WORD
        marks = jnp.zeros(size, jnp.int32).at[jnp.where(where, bits, size)].set(1, mode="drop")
        ref[...] = ref[...] | (marks.reshape(-1, WORD) << jnp.arange(WORD)[None]).sum(1)
        return
    own = tiles.lanes() if bits.ndim == 1 else tiles.down(tiles.lanes(), len(bits))
    words = jnp.where(where, bits >> 5, own), jnp.where(where, 1 << (bits & (WORD - 1)), 0)
    _atomically("red.shared.or.b32 [$0], $1;", ref, *words)


def barrier() -> None:
    """For one warpgroup."""
    if not inline.interpreting.value:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def wider_barrier(number: int, threads: int) -> None:
    """For several warpgroups, which the interpreter never runs.

    They wait in different branches, so it cannot be `bar.sync`: all threads must reach that one.
    """

    def wait(_: object) -> None:
        utils.inline_ptx(f"barrier.sync {number}, {threads};", convergent=True)

    plgpu.inline_mgpu()(wait)()


def _atomically(ptx: str, ref: Ref, index: jax.Array, value: jax.Array) -> None:
    def update(ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        for at, item in zip(*map(inline.own, arrays), strict=True):
            utils.inline_ptx(ptx, _address(ref, at), item)

    inline.writing(update, ref, index, value)


def _store(ref: ir.Value, index: ir.Value, item: ir.Value, wanted: ir.Value | None = None) -> None:
    """A predicated store, since a branch round it would split the warp."""
    bits = mgpu.bytewidth(item.type) * 8
    ptx = f"st{'.shared' if utils.is_smem_ref(ref) else ''}.b{bits} [$0], $1;"
    item = arith.bitcast(ir.IntegerType.get_signless(bits), item)
    utils.inline_ptx(ptx, _address(ref, index), item, predicate=wanted)


def _address(ref: ir.Value, index: ir.Value) -> ir.Value:
    base, element = utils.memref_ptr(ref), ir.MemRefType(ref.type).element_type
    if not utils.is_smem_ref(ref):
        return utils.getelementptr(base, [index], element)
    # LLVM would compute this one in 64 bits too.
    offset = arith.muli(index, mgpu.c(mgpu.bytewidth(element), index.type))
    return arith.addi(llvm.ptrtoint(index.type, base), offset)


def _offsets(x: mgpu.FragmentedArray) -> list[ir.Value]:
    return [arith.index_castui(ir.IndexType.get(), element) for element in inline.own(x)]
