"""Expands a pytree from requests to beams, and reorders it after each step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import Checks
from jaxdecode.loops.callbacks import Callback


def repeat_rows(x: jax.Array, times: int, axis: int = 0) -> jax.Array:
    """`jnp.repeat`, in a form that keeps an Explicit sharding of the axis."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    copies = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, x.shape[axis], times, *after))
    return copies.reshape(*before, x.shape[axis] * times, *after)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByAxes:
    """Moves each leaf along its batch axis. `axes` has an entry per leaf, None if it has none."""

    axes: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})

    def expand(self, state: Any, batch: int, num_beams: int) -> Any:
        return self._map(lambda leaf, axis: repeat_rows(leaf, num_beams, axis), state)

    def reorder(self, state: Any, parents: jax.Array) -> Any:
        # Gathering within each request, not over all rows, keeps sharded requests on their device.
        def gather(leaf: jax.Array, axis: int) -> jax.Array:
            before, after = leaf.shape[:axis], leaf.shape[axis + 1 :]
            beams = leaf.reshape(*before, *parents.shape, *after)
            index = parents.reshape(*[1] * len(before), *parents.shape, *[1] * len(after))
            moved = jnp.take_along_axis(beams, index, axis + 1, mode="promise_in_bounds")
            return moved.reshape(leaf.shape)

        return self._map(gather, state)

    def _map(self, move: Callable[[jax.Array, int], jax.Array], state: Any) -> Any:
        leaves, structure = jax.tree.flatten(state)
        pairs = zip(leaves, self.axes, strict=True)
        return jax.tree.unflatten(structure, [x if a is None else move(x, a) for x, a in pairs])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByFunction:
    """Leaves the moves to the caller's `reorder_fn(state, rows)`."""

    reorder_fn: Callback

    def expand(self, state: Any, batch: int, num_beams: int) -> Any:
        return self.reorder_fn(state, jnp.arange(batch * num_beams, dtype=jnp.int32) // num_beams)

    def reorder(self, state: Any, parents: jax.Array) -> Any:
        batch, num_beams = parents.shape
        first_rows = jnp.arange(batch, dtype=jnp.int32)[:, None] * num_beams
        return self.reorder_fn(state, (first_rows + parents).reshape(-1))


def check_axes(check: Checks, name: str, state: Any, axes: Any, batch: int) -> ByAxes:
    """Finds each leaf's batch axis from `axes`, a prefix of `state` like `vmap`'s `in_axes`."""
    per_leaf: list[Any] = []

    def spread(axis: Any, subtree: Any) -> None:
        per_leaf.extend(axis for _ in jax.tree.leaves(subtree))

    try:
        jax.tree.map(spread, axes, state, is_leaf=lambda axis: axis is None)
    except (TypeError, ValueError):
        need = f"an int, None, or a prefix of {name}, which is {jax.tree.structure(state)}"
        raise check.error(f"{name}_axes", repr(axes), need) from None

    def batch_axis(path: Any, shape: tuple[int, ...], axis: Any) -> int | None:
        if axis is None or not shape:
            return None
        axis = check.static_int(f"{name}_axes", axis, low=-(2**31))
        if not -len(shape) <= axis < len(shape) or shape[axis] != batch:
            need = (
                f"of size {batch} (the number of requests) on axis {axis}, or have its batch axis,"
                f" or None, in {name}_axes"
            )
            raise check.error(name + jax.tree_util.keystr(path), f"shape {shape}", need)
        return axis % len(shape)

    leaves = zip(jax.tree.leaves_with_path(state), per_leaf, strict=True)
    return ByAxes(tuple(batch_axis(path, jnp.shape(x), axis) for (path, x), axis in leaves))
