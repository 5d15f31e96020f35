"""Runs a loop that was called outside `jit`, on the arrays that its callbacks see today.

`jit` would keep what a function closed over at its first call, such as a model's old weights. So
such a loop is traced at every call. The arrays that it read become arguments, and a trace that
equals an earlier one reuses that one's compiled program.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxdecode.loops.callbacks import Callback, Static

T = TypeVar("T")

_WRAPPERS = 4  # How deep to look into a host callback.


def jit_when_eager(loop: Callable[..., T]) -> Callable[..., T]:
    """Compiles `loop` for eager calls, and inlines it into a trace.

    There the callbacks may close over tracers, which `jit`'s cache must not keep alive.
    """

    @functools.wraps(loop)
    def call(*args: Any) -> T:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
            return loop(*args)
        return compiled_for(loop, *args)(*args)

    return call


def compiled_for(loop: Callable[..., T], *args: Any, donates: bool = False) -> Callable[..., T]:
    """`loop` for arguments of these types, on the arrays that their callbacks see now.

    If it `donates`, each call takes over the buffers of its first argument.
    """
    nodes = jax.tree.leaves(args, is_leaf=lambda node: isinstance(node, Callback))
    if all(node.holds_its_arrays for node in nodes if isinstance(node, Callback)):
        return _jitted(loop, donates)

    # A new function each time, since JAX keeps the traces of an old one.
    traced, shapes = jax.make_jaxpr(lambda *args: loop(*args), return_shape=True)(*args)
    consts, results = on_device(list(traced.consts)), jax.tree.structure(shapes)

    def operands(first: Any, *others: Any) -> tuple[list[Any], ...]:
        return jax.tree.leaves(first), jax.tree.leaves(others), consts

    # Once more, for a program that holds none of today's arrays.
    program = jax.make_jaxpr(lambda a, b, c: jax.core.eval_jaxpr(traced.jaxpr, c, *a, *b))(
        *operands(*args)
    )
    run = _jitted(_Program(_fingerprint(program, {}), program), donates)
    return lambda *args: jax.tree.unflatten(results, run(*operands(*args)))


def on_device(tree: T) -> T:
    """Uploads NumPy's arrays, which each call of a compiled program would upload again."""
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)


@dataclasses.dataclass(frozen=True)
class _Program:
    fingerprint: Hashable
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)

    __name__ = "loop"

    def __call__(self, *operands: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *jax.tree.leaves(operands))


@functools.lru_cache(maxsize=256)
def _jitted(fn: Callable[..., T], donates: bool) -> Callable[..., T]:
    return jax.jit(fn, donate_argnums=0 if donates else ())


def _fingerprint(value: Any, known: dict[int, Hashable]) -> Hashable:
    """Equal for two traces only if they compute the same. What is opaque must be the same object.

    `known` numbers the jaxprs met so far, since a model's layers often share one.
    """
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if id(value) in known:
            return known[id(value)]
        known[id(value)] = len(known)
        is_closed = isinstance(value, ClosedJaxpr)
        consts = _fingerprint(value.consts, known) if is_closed else ()
        return consts, _equations(value.jaxpr if is_closed else value, known)
    if isinstance(value, tuple | list):
        return tuple(_fingerprint(item, known) for item in value)
    if isinstance(value, float | np.generic | np.ndarray):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()  # Unlike floats, -0 and NaN compare well.
    return _host_object(value)


def _host_object(value: Any, depth: int = _WRAPPERS) -> Hashable:
    """A host callback is often a new `lambda` in each trace, inside new wrappers of JAX's.

    It does the same as an earlier one that has the same code, and closes over the same objects.
    """

    def parts(values: Iterable[Any], *, by_value: bool) -> Hashable:
        if by_value:
            values = (tuple(x.items()) if isinstance(x, dict) else x for x in values)
        return tuple(_host_object(x, depth - 1) for x in values)

    is_from_jax = str(getattr(value, "__module__", "")).startswith("jax.")
    if depth and type(value) is tuple:
        return parts(value, by_value=False)
    if depth and isinstance(value, types.FunctionType):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
        return Static(value.__code__), parts([*cells, *defaults], by_value=is_from_jax)
    if depth and is_from_jax and dataclasses.is_dataclass(value) and callable(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return Static(type(value)), parts(fields, by_value=True)
    return Static(value)


def _equations(jaxpr: Jaxpr, known: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def named(*atoms: Any) -> Hashable:
        return tuple(
            (
                atom.aval,
                _fingerprint(atom.val, known)
                if isinstance(atom, Literal)
                else numbers.setdefault(atom, len(numbers)),
            )
            for atom in atoms
        )

    def parameters(equation: Any) -> Hashable:
        params = equation.params
        if equation.primitive.name in _WITH_RULES:
            params = {name: x for name, x in params.items() if isinstance(x, Jaxpr | ClosedJaxpr)}
        return _fingerprint(sorted(params.items()), known)

    return (
        named(*jaxpr.constvars, *jaxpr.invars),
        *(
            (e.primitive, named(*e.invars, *e.outvars), parameters(e), repr(e.ctx))
            for e in jaxpr.eqns
        ),
        named(*jaxpr.outvars),
    )


# These carry rules for transformations, which are new objects in every trace, and never run here.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2", "checkpoint")
