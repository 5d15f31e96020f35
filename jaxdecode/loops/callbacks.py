"""The caller's functions: their types, and how a loop passes them through `jit`."""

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
    def holds_its_arrays(self) -> bool:
        """Whether its leaves are all that may change, so that an old trace of it still serves.

        A function that its owner has jitted keeps its old arrays in any case.
        """
        static = [x.value for x in self.leaves if isinstance(x, Static)]
        if len(static) == len(self.leaves):
            return len(static) == 1 and _is_jitted(static[0])
        fn = self._rebuilt()
        if isinstance(fn, jax.tree_util.Partial):
            static.append(fn.func)
        return all(map(_cannot_change, static))

    def __call__(self, *args: Any) -> Any:
        return self._rebuilt()(*args)

    def _rebuilt(self) -> Callable[..., Any]:
        leaves = [x.value if isinstance(x, Static) else x for x in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


def _is_jitted(fn: object) -> bool:
    """A jitted method is not: its object is an argument, which it reads afresh at each call."""
    return isinstance(fn, jax.stages.Wrapped) and not inspect.ismethod(fn)


def _cannot_change(leaf: object) -> bool:
    if inspect.ismethod(leaf):
        # Such as the `apply` of a Flax Linen module, which is hashed by value.
        return type(leaf.__self__).__hash__ not in (None, object.__hash__)
    return isinstance(leaf, int | float | str) or callable(leaf)


def call_for_logits(
    op: str, name: str, fn: Callback, shape: tuple[int, ...], *args: Any
) -> tuple[jax.Array, Any]:
    """Calls a model or a processor, and checks that it returns logits of `shape` and a state."""
    check = Checks(op)
    result = fn(*args)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise check.type_error(f"{name}'s result", f"{result!r:.60}", "a pair (logits, state)")
    logits = check.floats(f"{name}'s logits", result[0], " ".join(map(str, shape)))
    return logits, result[1]
