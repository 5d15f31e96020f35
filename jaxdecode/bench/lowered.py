"""Lowers for a TPU, which needs nothing installed, and finds the operations that are slow there."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

TPU = AbstractDevice("TPU v5 lite", 1, "tpu")

_ARRAY = re.compile(r"(\S+) = (\w+)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r" (sort|topk|gather)\(([^,)]+)(.*)")


@dataclasses.dataclass(frozen=True)
class Program:
    """What a TPU's compiler would be given. Lengths are in entries of one row.

    Attributes:
      longest_sort: Of a sort, or of a `lax.top_k` of integers, which compiles to one.
      longest_top_k: Of a `lax.top_k` of floats.
      partial_gathers: Gathers that slice out part of an axis. Each compiles to a loop.
      hlo: The program, before any optimisation.
    """

    longest_sort: int
    longest_top_k: int
    partial_gathers: int
    hlo: str = dataclasses.field(repr=False)


def tpu_mesh(**axes: int) -> AbstractMesh:
    """A mesh of absent TPUs, with the named axes, or of one."""
    axes = axes or {"x": 1}
    types = (AxisType.Auto,) * len(axes)
    return AbstractMesh(tuple(axes.values()), tuple(axes), types, abstract_device=TPU)


def describe(fn: Callable[..., Any], *args: Any, mesh: AbstractMesh | None = None) -> Program:
    """Lowers `fn` for `mesh`, one TPU by default, on arguments of which only the types count."""
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    with jax.sharding.use_abstract_mesh(tpu_mesh() if mesh is None else mesh):
        lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",))
    hlo = lowered.as_text(dialect="hlo")
    arrays = {name: (dtype, _integers(shape)) for name, dtype, shape in _ARRAY.findall(hlo)}
    sorts, top_ks, partial_gathers = [0], [0], 0
    for op, operand, attributes in _INSTRUCTION.findall(hlo):
        dtype, shape = arrays[operand]
        if op == "sort":
            sorts.append(shape[_attribute(attributes, "dimensions")[0]])
        elif op == "topk":
            (sorts if dtype[0] in "su" else top_ks).append(shape[-1])
        else:
            sizes = zip(_attribute(attributes, "slice_sizes"), shape, strict=True)
            partial_gathers += any(1 < size < whole for size, whole in sizes)
    return Program(max(sorts), max(top_ks), partial_gathers, hlo)


def _attribute(attributes: str, name: str) -> list[int]:
    return _integers(re.findall(rf"\b{name}=\{{(.*?)\}}", attributes)[0])


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
