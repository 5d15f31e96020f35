"""A vocabulary axis that is whole, or split evenly over devices inside `jax.shard_map`."""

import dataclasses
from collections.abc import Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Collectives over the shards of a vocabulary. Their results are the same on every shard.

    When the vocabulary is whole, they have nothing to do.
    """

    axis_name: AxisName = None

    @property
    def shards(self) -> int:
        return 1 if self.axis_name is None else lax.axis_size(self.axis_name)

    def offset(self, width: int) -> jax.Array | int:
        """The global id of this shard's first token."""
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name) * width

    def ids(self, width: int) -> jax.Array:
        """The global ids of this shard's tokens."""
        return self.offset(width) + jnp.arange(width, dtype=jnp.int32)

    def sum(self, x: Any) -> Any:
        return x if self.axis_name is None else lax.psum(x, self.axis_name)

    def max(self, x: jax.Array) -> jax.Array:
        """For integers: backends differ on whether a float maximum keeps NaN."""
        return x if self.axis_name is None else lax.pmax(x, self.axis_name)

    def concatenate(self, *arrays: jax.Array) -> list[jax.Array]:
        """Joins the last axes of 32-bit arrays of one shape, in shard order, in one collective."""
        if self.axis_name is None:
            return list(arrays)
        bits = jnp.stack([lax.bitcast_convert_type(x, jnp.int32) for x in arrays])
        bits = lax.all_gather(bits, self.axis_name, axis=bits.ndim - 1, tiled=True, to="invarying")
        return [lax.bitcast_convert_type(b, x.dtype) for b, x in zip(bits, arrays, strict=True)]

    def take(self, x: jax.Array, ids: jax.Array, row: jax.Array | int | None = None) -> jax.Array:
        """`x[..., ids]` or `x[row, ids]` by global id, with 0 for an id outside the vocabulary."""
        local = ids - self.offset(x.shape[-1])
        here = (ids >= 0) & (local >= 0) & (local < x.shape[-1])
        local = jnp.where(here, local, 0)
        values = jnp.take_along_axis(x, local, axis=-1) if row is None else x[row, local]
        return self.sum(jnp.where(here, values, 0))

    def row_axes(self, *arrays: jax.Array) -> frozenset[Hashable]:
        """The manual mesh axes that any of `arrays` varies over, less the vocabulary's own."""
        return frozenset().union(*map(_varying_axes, arrays)) - set(_names(self.axis_name))


WHOLE = Vocabulary()


def vary(tree: Any, axes: frozenset[Hashable]) -> Any:
    """Types every array in `tree` as varying over `axes`, as loop carries and kernels need."""

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - _varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def check_axis(op: str, axis_name: AxisName, x: jax.Array, *others: jax.Array) -> None:
    """Raises unless an enclosing `shard_map` splits `x`, and only `x`, over `axis_name`."""
    mesh = jax.sharding.get_abstract_mesh()
    for name in _names(axis_name):
        if any(name in _varying_axes(other) for other in others):
            raise ValueError(
                f"{op}: every argument but the logits must be the same on all shards of "
                f"axis_name={name!r}, and one varies over it. Pass it in with in_specs=P()."
            )
        if name not in mesh.manual_axes:
            problem = f"is not an axis of an enclosing shard_map, which has {mesh.manual_axes}"
        elif name in _varying_axes(lax.axis_index(name)) - _varying_axes(x):
            problem = "does not split the input, which is the same on all of its devices"
        else:
            continue
        raise ValueError(
            f"{op}: axis_name={name!r} {problem}. Call it inside jax.shard_map with the last axis "
            "split evenly over that mesh axis. If V does not divide, first pad the logits with "
            "-inf: jnp.pad(logits, ((0, 0), (0, -V % shards)), constant_values=-jnp.inf)."
        )


def shard_count(op: str, axis_name: AxisName, x: jax.Array) -> int:
    """How many shards the last axis of `x` is one of."""
    check_axis(op, axis_name, x)
    return Vocabulary(axis_name).shards


def _names(axis_name: AxisName) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def _varying_axes(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying
