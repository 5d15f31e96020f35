"""Two custom rules for JAX's transformations: a branch under `vmap`, and a borrowed derivative."""

import functools
from collections.abc import Callable
from typing import Any

import jax


@jax.custom_batching.custom_vmap
def any_row(condition: jax.Array) -> jax.Array:
    """Under `vmap`, one answer for all rows, so that a `cond` on it stays a branch."""
    return condition


@any_row.def_vmap
def _any_row_vmap(size: int, mapped: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return any_row(condition.any(0)), False


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiated_as(formula: Callable[..., Any], value: Any, *args: Any) -> Any:
    """`value`, which was found some cheaper way, with every derivative of `formula(*args)`."""
    return value


@differentiated_as.defjvp
def _differentiated_as_jvp(formula: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    return differentiated_as(formula, *primals), jax.jvp(formula, primals[1:], tangents[1:])[1]
