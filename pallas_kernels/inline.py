"""Calls Mosaic GPU code that works on one thread's own registers, from a Pallas kernel.

The interpreter cannot run such code, so each caller has a twin in plain JAX, which it takes while
`interpreting`. The emulator in the tests runs the real ones.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.tiles import COLUMNS, LANES, Ref

# From JAX 0.12 a ref counts as written unless it says otherwise, and an input may not be written.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
_READ = plgpu.RefType(**_READ_ONLY)
_WRITE = plgpu.RefType()

interpreting = jax.make_user_context(False)  # Part of `jit`'s key, so traces are never mixed up.


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Makes the kernels that are traced inside it run on the CPU, and report data races."""
    params = plgpu.InterpretGPUParams(detect_races=True)
    with interpreting(True), plgpu.force_gpu_interpret_mode(params):
        yield


def returning(shape: tuple[int, ...], dtype: Any, emit: Callable[..., Any], *args: Any) -> Any:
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


def writing(emit: Callable[..., None], ref: Ref, *arrays: jax.Array) -> None:
    types = _WRITE, *map(_layout, arrays)
    plgpu.inline_mgpu(arg_types=types)(lambda _, *args: emit(*args))(ref, *arrays)


def _layout(x: jax.Array) -> Any:
    return COLUMNS if x.ndim == 2 else LANES


def own(x: mgpu.FragmentedArray) -> list[ir.Value]:
    """This thread's elements."""
    return [vector.extract(register, [], [0]) for register in x.registers.flat]
