"""A custom rule for `vmap` that, unlike `jax.custom_batching`'s, also works under `grad`.

It matters to a function whose rows share weights. JAX would map the backward pass too, and so make
a gradient of the weights for each index, before it summed them.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Mappable(Protocol):
    """A hashable function of arrays."""

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]: ...

    def mapped(self, is_mapped: Sequence[bool], *operands: jax.Array) -> Sequence[jax.Array]:
        """The results for each index of a new first axis, which only some operands have."""


_call_p = Primitive("mappable_call")
_call_p.multiple_results = True


def call(fn: Mappable, *operands: jax.Array) -> Sequence[jax.Array]:
    """`fn(*operands)`, which `vmap` turns into `fn.mapped`."""
    return _call_p.bind(*operands, fn=fn)


def _run(*operands: jax.Array, fn: Mappable) -> Sequence[jax.Array]:
    return fn(*operands)


def _types(*operands: Any, fn: Mappable) -> list[Any]:
    return jax.make_jaxpr(fn)(*operands).out_avals


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, fn: Mappable) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: jax.Array) -> Sequence[jax.Array]:
        operands = list(primals)
        for i, value in zip(moving, values, strict=True):
            operands[i] = value
        return fn(*operands)

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _vmap(
    _: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, fn: Mappable
) -> Any:
    is_mapped = [axis is not None for axis in axes]
    if not any(is_mapped):
        results = call(fn, *operands)
        return results, [None] * len(results)
    pairs = zip(operands, axes, strict=True)
    results = fn.mapped(is_mapped, *(jnp.moveaxis(x, axis, 0) if axis else x for x, axis in pairs))
    return results, [0] * len(results)


_call_p.def_impl(_run)
_call_p.def_abstract_eval(_types)
mlir.register_lowering(_call_p, mlir.lower_fun(_run))
ad.primitive_jvps[_call_p] = _jvp
batching.fancy_primitive_batchers[_call_p] = _vmap
