"""The native call as a primitive, which becomes plain JAX wherever the library cannot follow.

That is on any platform but a CPU, and in a program for `jax.export`, which may be loaded where
jaxdecode is not installed. The plain JAX is slow to trace, so it is traced only in those cases.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdecode.core.launch import vary_like

_Function: TypeAlias = Callable[..., Any]

_native_or_xla_p = Primitive("native_or_xla")
_native_or_xla_p.multiple_results = True


def native_or_xla(native: _Function, xla: _Function, *operands: jax.Array) -> Any:
    """Runs one of two hashable functions that take the same operands and give the same results."""
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    tree = jax.tree.structure(jax.eval_shape(native, *shapes))
    return jax.tree.unflatten(tree, _native_or_xla_p.bind(*operands, native=native, xla=xla))


def _flat(function: _Function, *operands: jax.Array) -> list[jax.Array]:
    return jax.tree.leaves(vary_like(function(*operands), operands))


@_native_or_xla_p.def_impl
def _run(*operands: jax.Array, **functions: _Function) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_native_or_xla_p.bind, **functions))(*operands)


@_native_or_xla_p.def_abstract_eval
def _types(*operands: Any, native: _Function, xla: _Function) -> list[Any]:
    return jax.make_jaxpr(functools.partial(_flat, native))(*operands).out_avals


def _lower(ctx: Any, *operands: Any, native: _Function, xla: _Function, on_cpu: bool) -> Any:
    # JAX has no public way to tell an export. tests/native/test_call.py notices if this one moves.
    runs_here = on_cpu and not ctx.module_context.lowering_parameters.for_export
    return mlir.lower_fun(functools.partial(_flat, native if runs_here else xla))(ctx, *operands)


mlir.register_lowering(_native_or_xla_p, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(_native_or_xla_p, functools.partial(_lower, on_cpu=True), platform="cpu")
