"""Compiles a trace into a program that holds neither the trace nor the host callbacks in it."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr


class Executable:
    """Serves every trace that equals `jaxpr` but for its constants and its host callbacks."""

    def __init__(
        self,
        name: str,
        jaxpr: Jaxpr,
        callbacks: Sequence[Any],
        consts: Sequence[Any],
        operands: Sequence[Any],
        donated: Sequence[int],
    ) -> None:
        self._lock = threading.RLock()
        self._callbacks: list[Any] = []  # Those of the call in progress.
        relays = (functools.partial(_relay, self._callbacks, i) for i in range(len(callbacks)))
        jaxpr = detached(jaxpr, dict(zip(map(id, callbacks), relays, strict=True)))

        def run(consts: Sequence[Any], *operands: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr, consts, *operands)

        run.__name__ = run.__qualname__ = name
        jitted = jax.jit(run, donate_argnums=[1 + index for index in donated])
        self._lowered: Any = jitted.lower(consts, *operands)
        self._compiled: Any = None

    def compile(self) -> Any:
        """Any thread may call it, ahead of the first run."""
        if self._compiled is None:
            with self._lock:
                if self._compiled is None:
                    self._compiled, self._lowered = self._lowered.compile(), None
        return self._compiled

    def __call__(self, callbacks: Sequence[Any], consts: Sequence[Any], *operands: Any) -> Any:
        if not callbacks:
            return self.compile()(consts, *operands)
        with self._lock:
            outer, self._callbacks[:] = self._callbacks[:], callbacks
            try:
                return jax.block_until_ready(self.compile()(consts, *operands))
            finally:
                self._callbacks[:] = outer


def _relay(callbacks: list[Any], index: int, *args: Any) -> Any:
    return callbacks[index](*args)


def detached(x: Any, others: dict[int, Any]) -> Any:
    """A jaxpr or one of its parameters, with copies of the NumPy arrays that are compiled into it.

    A program would go on reading the caller's. `others` has what to put in place of each object,
    such as a host callback, by its id. It gains each jaxpr, since layers often share one.
    """

    def equation(e: Any) -> Any:
        params = {name: detached(value, others) for name, value in e.params.items()}
        return e if all(params[k] is e.params[k] for k in params) else e.replace(params=params)

    if isinstance(x, Jaxpr | ClosedJaxpr) and id(x) not in others:
        jaxpr, old = (x.jaxpr, x.consts) if isinstance(x, ClosedJaxpr) else (x, ())
        eqns = list(map(equation, jaxpr.eqns))
        consts = [np.array(const) if isinstance(const, np.ndarray) else const for const in old]
        others[id(x)] = x
        if not (_same(eqns, jaxpr.eqns) and _same(consts, old)):
            jaxpr = jaxpr.replace(eqns=eqns)
            is_open = isinstance(x, Jaxpr) and not consts  # From JAX 0.12, the two are one class.
            others[id(x)] = jaxpr if is_open else ClosedJaxpr(jaxpr, consts)
    if isinstance(x, tuple | list):
        parts = [detached(part, others) for part in x]
        return x if _same(parts, x) else getattr(x, "_make", type(x))(parts)
    return others.get(id(x), x)


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))
