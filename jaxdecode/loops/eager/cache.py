"""The cache, and its keys. A key describes a trace or a pytree, and holds nothing of the caller's.

The lowered text would be a simpler key, but lowering the kernels takes seconds at every call.
"""

import dataclasses
import enum
import hashlib
import itertools
import types
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxdecode.loops.callbacks import Static, is_jitted

# A program holds up to 400 memory maps, and Linux allows a process 65,530.
MAX_PROGRAMS = 64

# These carry rules for transformations, which are new objects in every trace, and never run here.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2", "checkpoint")
_SMALL = 2**16  # Bytes. A program may outlive a function whose NumPy constants are no larger.
_CONSTANTS = (int, float, str, bytes, types.NoneType, enum.Enum, np.dtype)


class Key:
    """Equal for two values only if they compute the same.

    Attributes:
        description: Numbers and other constants, in nested tuples.
        mortals: The objects that it names by their address. It is void once one of them has died.
        is_whole: False if it met an object that may change, unseen, without a change of address.
        callbacks: The host callbacks of a trace, by address. It names each by its place alone.
    """

    def __init__(self, *values: Any) -> None:
        self.mortals: list[Any] = []
        self.is_whole = True
        self.callbacks: dict[int, Any] = {}
        self._jaxprs: dict[int, int] = {}  # A model's layers often share one.
        self.description = self._describe(values)

    def _describe(self, x: Any) -> Any:
        if isinstance(x, _CONSTANTS):
            return type(x), x.hex() if isinstance(x, float) else x  # -0 and NaN compare badly.
        if isinstance(x, tuple | list):
            return tuple(map(self._describe, x))
        if isinstance(x, Jaxpr | ClosedJaxpr):
            return self._jaxpr(x)
        if isinstance(x, jax.tree_util.PyTreeDef):
            return x.num_nodes == x.num_leaves or self._describe((x.node_data(), *x.children()))
        if isinstance(x, Static):
            return self._describe(x.value)
        if isinstance(x, np.ndarray | np.generic):
            return x.dtype, x.shape, hashlib.blake2b(x.tobytes()).digest()
        is_plain = isinstance(x, types.FunctionType) and x.__closure__ is None
        if is_plain or is_jitted(x) or isinstance(x, type | jax.Array):
            return self._address(x)
        if dataclasses.is_dataclass(x) and not callable(x) and _is_ours(type(x)):
            fields = [getattr(x, field.name) for field in dataclasses.fields(x) if field.compare]
            return self._describe((type(x), *fields))
        self.is_whole = False
        # What a trace's equations hold besides is JAX's own: types, shardings and the like.
        return self._address(x) if callable(x) else Static(x)

    def _address(self, x: object) -> int:
        self.mortals.append(x)
        return id(x)

    def _jaxpr(self, x: Any) -> Hashable:
        if id(x) in self._jaxprs:
            return self._jaxprs[id(x)]
        self._jaxprs[id(x)] = len(self._jaxprs)
        jaxpr, consts = (x.jaxpr, x.consts) if isinstance(x, ClosedJaxpr) else (x, ())
        if any(
            isinstance(const, jax.Array) or getattr(const, "nbytes", 0) > _SMALL for const in consts
        ):
            # A jitted function has closed over these, so the program will hold them. It must go
            # when that function does, which alone keeps this trace.
            self.mortals.append(x)
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, self._describe(atom.val)
            return atom.aval, numbers.setdefault(atom, len(numbers))

        def equation(e: Any) -> Hashable:
            params = dict(e.params)
            if e.primitive.name in _WITH_RULES:
                params = {k: p for k, p in params.items() if isinstance(p, Jaxpr | ClosedJaxpr)}
            if callable(callback := params.get("callback")):
                self.callbacks[id(callback)] = callback
                params["callback"] = list(self.callbacks).index(id(callback))
            described = [(k, self._describe(params[k])) for k in sorted(params)]
            return e.primitive, *map(name, (*e.invars, *e.outvars)), *described, repr(e.ctx)

        return (
            self._describe(consts),
            *map(name, (*jaxpr.constvars, *jaxpr.invars)),
            *map(equation, jaxpr.eqns),
            *map(name, jaxpr.outvars),
        )


def _is_ours(cls: type) -> bool:
    """Our static records are frozen, and their fields are all that they hold."""
    return cls.__module__.startswith("jaxdecode.")


@dataclasses.dataclass
class _Entry:
    value: Any
    used: int
    watches: list[weakref.ref]


_entries: dict[Hashable, _Entry] = {}
_clock = itertools.count()


def get(key: Key, context: Hashable) -> Any:
    """What was put under an equal key and context, or None."""
    if (entry := _entries.get((key.description, context))) is None:
        return None
    entry.used = next(_clock)
    return entry.value


def put(key: Key, context: Hashable, value: Any) -> None:
    """Keeps `value` until one of the key's mortals dies, or until it is the stalest of too many."""
    place, entries = (key.description, context), _entries

    def drop(_: object) -> None:
        entries.pop(place, None)

    mortals = {id(x): x for x in key.mortals}.values()
    if all(type(x).__weakrefoffset__ for x in mortals):  # Or an address might be used again.
        entries[place] = _Entry(value, next(_clock), [weakref.ref(x, drop) for x in mortals])
    for stale, _ in sorted(entries.copy().items(), key=lambda item: item[1].used)[:-MAX_PROGRAMS]:
        entries.pop(stale, None)
