"""What a loop carries: its prefill may be sharded in any way, but its types must not change."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import Checks
from jaxdecode.sampling.split import vary

T = TypeVar("T")

# A sharding passes from the model's state to its logits, to the tokens, and back to the state.
_MOST_TRACES = 4


def while_loop(
    op: str,
    condition: Callable[[T], jax.Array],
    body: Callable[[T], T],
    start: T,
    states: Callable[[T], tuple[Any, Any]],
) -> T:
    """`lax.while_loop`, but `start` takes on the shardings that `body` gives it.

    A prefill and a decode step are often sharded differently, and so then are their tokens.
    `states` picks the model's and the processor's out of the carry, for errors to name.
    """
    for _ in range(_MOST_TRACES):
        leaves, structure = jax.tree.flatten(start)
        # Not `jit`, which would hide the arrays that `body` closes over from an enclosing trace.
        traced, shapes = jax.make_jaxpr(body, return_shape=True)(start)
        if jax.tree.structure(shapes) != structure:  # type: ignore[operator]
            break
        moved = list(map(sharded_like, leaves, traced.out_avals))
        if all(new is old for new, old in zip(moved, leaves, strict=True)):
            if [x.dtype for x in traced.in_avals] == [x.dtype for x in traced.out_avals]:
                body = functools.partial(_replayed, traced)  # So that it is traced just once.
            break
        start = jax.tree.unflatten(structure, moved)
    try:
        return jax.lax.while_loop(condition, body, start)
    except TypeError as error:  # Only JAX decides what is refused. Its error names no callback.
        refusal = error
    jax.eval_shape(lambda old: _check_states(op, states(body(old)), states(old)), start)
    raise refusal


def _check_states(op: str, after: tuple[Any, Any], before: tuple[Any, Any]) -> None:
    def promoted(old: jax.Array, new: jax.Array) -> jax.Array:
        """As in JAX's loops, a Python number may take on the dtype that the body gives it."""
        return old.astype(jnp.result_type(old, new)) if jax.typeof(old).weak_type else old

    for name, new, old in zip(("step_fn", "processor"), after, before, strict=True):
        if jax.tree.structure(new) == jax.tree.structure(old):  # type: ignore[operator]
            old = jax.tree.map(promoted, old, new)
        Checks(op).like(f"{name}'s new state", new, old, "the state that it was given")


def _replayed(traced: Any, carry: T) -> T:
    leaves, structure = jax.tree.flatten(carry)
    return jax.tree.unflatten(structure, jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *leaves))


def replicated(x: jax.Array) -> jax.Array:
    """`x`, whole on every device of its Explicit mesh, if it has one."""
    sharding = jax.typeof(x).sharding
    if all(axis is None for axis in sharding.spec):
        return x
    return jax.reshard(x, jax.NamedSharding(sharding.mesh, jax.P()))


def sharded_like(x: Any, other: Any) -> Any:
    """`x`, with the Explicit sharding and the varying axes of the type `other`."""
    own = jax.typeof(x)
    if own.shape != other.shape:
        return x
    if own.sharding.spec != other.sharding.spec:
        mesh = own.sharding.mesh if other.sharding.mesh.empty else other.sharding.mesh
        x = jax.reshard(x, jax.NamedSharding(mesh, other.sharding.spec))
    return vary(x, other.manual_axis_type.varying)
