"""The caller's functions: their types, and how a loop passes them through `jit`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdecode.core.checks import Checks
from jaxdecode.core.launch import Tree

# (state, tokens[rows]) -> (logits[rows, V], state)
StepFn: TypeAlias = Callable[[Any, jax.Array], tuple[jax.Array, Any]]
# (own_state, logits[rows, V], tokens[rows, N], lengths[rows]) -> (logits, own_state)
Processor: TypeAlias = Callable[[Any, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]


class Static:
    """A leaf that `jit` compiles in: compared by value if it has a hash, else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key = (hash(value), type(value), value)
        except TypeError:
            self._key = (id(value), type(value), None)

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


jax.tree_util.register_static(Static)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Callback:
    """A callable as an argument of `jit`.

    If the callable is a pytree (a `jax.tree_util.Partial`, or a module), its arrays are traced, so
    that weights do not become constants of the program.
    """

    leaves: list[Any]
    structure: Tree = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, check: Checks, name: str, fn: Callable[..., Any]) -> "Callback":
        if not callable(fn):
            raise check.type_error(name, type(fn).__name__, "a function")
        leaves, structure = jax.tree.flatten(fn)
        arrays = (jax.Array, np.ndarray)
        return cls([x if isinstance(x, arrays) else Static(x) for x in leaves], structure)

    @property
    def is_jitted(self) -> bool:
        return is_jitted(self._rebuilt())

    @property
    def holds_its_arrays(self) -> bool:
        """Whether it is jitted or has arrays among its leaves, so that an old trace may serve."""
        return self.is_jitted or not all(isinstance(x, Static) for x in self.leaves)

    def _rebuilt(self) -> Callable[..., Any]:
        leaves = [x.value if isinstance(x, Static) else x for x in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *args: Any) -> Any:
        fn = self._rebuilt()
        return _call_jitted(fn, *args) if is_jitted(fn) else fn(*args)


def is_jitted(fn: object) -> bool:
    """A jitted method is not: its object is an argument, which it reads afresh at each call."""
    return isinstance(fn, jax.stages.Wrapped) and not inspect.ismethod(fn)


def _call_jitted(fn: Any, *args: Any) -> Any:
    """Inlines one that closes over weights, which would otherwise be compiled into the loop."""
    traced, leaves = fn.trace(*args), jax.tree.leaves(args)
    jaxpr, consts = traced.jaxpr.jaxpr, traced.jaxpr.consts
    if len(jaxpr.invars) != len(leaves) or not consts:
        return fn(*args)
    results = jax.core.eval_jaxpr(jaxpr, consts, *leaves)
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)


def call_for_logits(
    op: str, name: str, fn: Callback, shape: tuple[int, ...], *args: Any
) -> tuple[jax.Array, Any]:
    """Calls a model or a processor, and checks that it returns logits of `shape` and a state."""
    return checked_pair(Checks(op), name, fn(*args), " ".join(map(str, shape)), "logits", "state")


def checked_pair(
    check: Checks, name: str, result: Any, shape: str, first: str, second: str
) -> tuple[jax.Array, Any]:
    """The `result` of a callback: floats of a `shape`, which it calls `first`, and any pytree."""
    need = f"a pair ({first}, {second})"
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise check.type_error(f"{name}'s result", f"{result!r:.60}", need)
    try:
        return check.floats(f"{name}'s {first}", result[0], shape), result[1]
    except (TypeError, ValueError) as error:
        with contextlib.suppress(TypeError, ValueError):
            check.floats(name, result[1], shape)
            error.args = (f"{error} The two results look swapped: return {need}.",)
        raise
