"""Compiles a trace into a program that holds neither the trace nor the host callbacks in it."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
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
        if callbacks:
            relays = (functools.partial(_relay, self._callbacks, i) for i in range(len(callbacks)))
            jaxpr = _with_callbacks(jaxpr, dict(zip(map(id, callbacks), relays, strict=True)))

        def run(consts: Sequence[Any], *operands: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr, consts, *operands)

        run.__name__ = run.__qualname__ = name
        jitted = jax.jit(run, donate_argnums=[1 + index for index in donated])
        self._compiled = jitted.lower(consts, *operands).compile()

    def __call__(self, callbacks: Sequence[Any], consts: Sequence[Any], *operands: Any) -> Any:
        if not callbacks:
            return self._compiled(consts, *operands)
        with self._lock:
            outer, self._callbacks[:] = self._callbacks[:], callbacks
            try:
                return jax.block_until_ready(self._compiled(consts, *operands))
            finally:
                self._callbacks[:] = outer


def _relay(callbacks: list[Any], index: int, *args: Any) -> Any:
    return callbacks[index](*args)


def _with_callbacks(x: Any, others: dict[int, Any]) -> Any:
    """A jaxpr or one of its parameters, with `others` in place of the callbacks at their ids."""

    def equation(e: Any) -> Any:
        params = {name: _with_callbacks(value, others) for name, value in e.params.items()}
        return e if all(params[k] is e.params[k] for k in params) else e.replace(params=params)

    if isinstance(x, Jaxpr):
        eqns = list(map(equation, x.eqns))
        return x if _same(eqns, x.eqns) else x.replace(eqns=eqns)
    if isinstance(x, ClosedJaxpr):
        jaxpr = _with_callbacks(x.jaxpr, others)
        return x if jaxpr is x.jaxpr else x.replace(jaxpr=jaxpr)
    if isinstance(x, tuple | list):
        parts = [_with_callbacks(part, others) for part in x]
        return x if _same(parts, x) else getattr(x, "_make", type(x))(parts)
    return others.get(id(x), x)


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))
