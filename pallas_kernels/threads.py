"""Loads, stores and sums at an index that differs from thread to thread, which Pallas lacks.

An index is `LANES` (one for each thread) or a tile in `COLUMNS` (several). Nothing checks its
bounds. Unlike Pallas's own stores, these bring no barrier: call `barrier` between a store and
another thread's use of the same place.

The interpreter cannot run `inline_mgpu`, so each function has a twin in plain JAX. The emulator in
the tests runs the real ones.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, memref, scf, vector

from pallas_kernels.tiles import COLUMNS, LANES, THREADS, WORD, Ref

# From JAX 0.12 a ref counts as written unless it says otherwise, and an input may not be written.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
_READ = plgpu.RefType(**_READ_ONLY)
_WRITE = plgpu.RefType()
_NE, _UNSIGNED_LESS = arith.CmpIPredicate.ne, arith.CmpIPredicate.ult

_interpreting = jax.make_user_context(False)  # Part of `jit`'s key, so traces are never mixed up.


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Makes the kernels that are traced inside it run on the CPU, and report data races."""
    params = plgpu.InterpretGPUParams(detect_races=True)
    with _interpreting(True), plgpu.force_gpu_interpret_mode(params):
        yield


def gather(ref: Ref, *index: jax.Array) -> jax.Array:
    """`ref[*index]`."""
    if _interpreting.value:
        return ref[...][index]

    def load(ref: ir.Value, *index: mgpu.FragmentedArray) -> list[ir.Value]:
        return [memref.load(ref, list(at)) for at in zip(*map(_offsets, index), strict=True)]

    return _returning(index[0].shape, ref.dtype, load, ref, *index)


def gather_run(ref: Ref, *start: jax.Array, length: int, step: int) -> jax.Array:
    """`length` neighbours for each thread, from `ref[*start]` on, as a tile.

    A load takes `step` of them, so every start must be aligned to that many.
    """
    if _interpreting.value:
        return ref[...][(*start[:-1], start[-1] + jnp.arange(length)[:, None])]

    def load(ref: ir.Value, *start: mgpu.FragmentedArray) -> Iterator[ir.Value]:
        *outer, first = (_offsets(index)[0] for index in start)
        element = ir.MemRefType(ref.type).element_type
        kind, alignment = ir.VectorType.get((step,), element), step * mgpu.bytewidth(element)
        for offset in range(0, length, step):
            at = arith.addi(first, mgpu.c(offset, first.type))
            values = vector.load(kind, ref, [*outer, at], alignment=alignment)
            yield from (vector.extract(values, [], [i]) for i in range(step))

    return _returning((length, THREADS), ref.dtype, load, ref, *start)


def scatter(ref: Ref, index: jax.Array, value: jax.Array, where: jax.Array | None = None) -> None:
    """`ref[index] = value`, where `where` holds. No two may store to one place."""
    if _interpreting.value:
        index = index if where is None else jnp.where(where, index, ref.shape[0])
        ref[...] = ref[...].at[index].set(value, mode="drop")
        return

    def store(ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        for element in zip(*map(_own, arrays), strict=True):
            _store(ref, *element)

    _writing(store, ref, index, value, *() if where is None else (where,))


def scatter_bits(ref: Ref, start: jax.Array, word: jax.Array, first: jax.Array) -> None:
    """Stores `first + i` for each set bit `i` of a thread's `word`, in order from `ref[start]` on.

    What falls outside `ref` is dropped. Each thread loops over its own bits.
    """
    [size] = ref.shape
    if _interpreting.value:
        bits = jnp.arange(WORD)[:, None]
        is_set = (word >> bits) & 1
        index = start + is_set.cumsum(0) - 1
        return scatter(ref, index, first + bits, (is_set == 1) & (index >= 0))

    def store(ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        [start], [word], [first] = map(_own, arrays)
        constant = functools.partial(mgpu.c, ty=word.type)
        # From the highest bit down, since the hardware finds that one in one instruction.
        state = [word, arith.addi(start, math.ctpop(word))]
        loop = scf.WhileOp([word.type] * 2, state)
        before, body = (region.blocks.append(word.type, word.type) for region in loop.regions)
        with ir.InsertionPoint(before):
            scf.condition(arith.cmpi(_NE, before.arguments[0], constant(0)), before.arguments)
        with ir.InsertionPoint(body):
            word, at = body.arguments[0], arith.subi(body.arguments[1], constant(1))
            bit = arith.subi(constant(WORD - 1), math.ctlz(word))
            _store(ref, at, arith.addi(first, bit), arith.cmpi(_UNSIGNED_LESS, at, constant(size)))
            scf.yield_([arith.xori(word, arith.shli(constant(1), bit)), at])
        utils.warp_barrier()  # The warp goes on as one.

    _writing(store, ref, start, word, first)


def scatter_add(ref: Ref, row: int, index: jax.Array, value: jax.Array, where: jax.Array) -> None:
    """`ref[row, index] += value` in shared memory, atomically, where `where` holds.

    It takes int32 alone, whose sum does not depend on which thread comes first.
    """
    if _interpreting.value:
        ref[...] = ref[...].at[row, index].add(jnp.where(where, value, 0), mode="drop")
        return
    # With the row in the instruction, the rows share their addresses.
    ptx = f"red.shared.add.s32 [$0+{row * ref.shape[1] * ref.dtype.itemsize}], $1;"

    def add(ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        for at, item, wanted in zip(*map(_own, arrays), strict=True):
            utils.inline_ptx(ptx, _address(ref, at), item, predicate=wanted)

    _writing(add, ref, index, value, where)


def population_count(x: jax.Array) -> jax.Array:
    """Mosaic GPU does not lower JAX's."""
    if _interpreting.value:
        return jax.lax.population_count(x)
    return _returning(x.shape, x.dtype, lambda x: map(math.ctpop, _own(x)), x)


def exp2(x: jax.Array) -> jax.Array:
    """One instruction, where keeping subnormal results takes four."""
    if _interpreting.value or not x.ndim:
        return jnp.exp2(x)
    return _returning(x.shape, x.dtype, lambda x: _own(x.exp2(approx=True)), x)


def shuffle(x: jax.Array, distance: int) -> jax.Array:
    """`x[lane ^ distance]`, for a distance within a warp."""
    if _interpreting.value:
        return x[jnp.arange(THREADS) ^ distance]
    return _returning(x.shape, x.dtype, lambda x: [utils.shfl_bfly(_own(x)[0], distance)], x)


def barrier() -> None:
    if not _interpreting.value:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _returning(shape: tuple[int, ...], dtype: Any, emit: Callable[..., Any], *args: Any) -> Any:
    """Calls `emit`, which gives one thread's elements of the result."""
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=COLUMNS if len(shape) == 2 else LANES)
    types = tuple(_layout(x) if isinstance(x, jax.Array) else _READ for x in args)

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def assemble(_: Any, *args: Any) -> mgpu.FragmentedArray:
        first, *others = emit(*args)
        splat = functools.partial(mgpu.FragmentedArray.splat, is_signed=utils.is_signed(dtype))
        array = splat(first, shape, result.layout.to_mgpu())
        for row, element in enumerate(others, 1):
            array.registers.flat[row] = vector.broadcast(array.registers.flat[0].type, element)
        return array

    return assemble(*args)


def _writing(emit: Callable[..., None], ref: Ref, *arrays: jax.Array) -> None:
    types = _WRITE, *map(_layout, arrays)
    plgpu.inline_mgpu(arg_types=types)(lambda _, *args: emit(*args))(ref, *arrays)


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


def _layout(x: jax.Array) -> Any:
    return COLUMNS if x.ndim == 2 else LANES


def _own(x: mgpu.FragmentedArray) -> list[ir.Value]:
    """This thread's elements."""
    return [vector.extract(register, [], [0]) for register in x.registers.flat]


def _offsets(x: mgpu.FragmentedArray) -> list[ir.Value]:
    return [arith.index_castui(ir.IndexType.get(), element) for element in _own(x)]
