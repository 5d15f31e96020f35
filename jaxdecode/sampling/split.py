"""A vocabulary axis that is whole, or split evenly over devices inside `jax.shard_map`."""

import dataclasses
from collections.abc import Hashable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")
AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None


@dataclasses.dataclass(frozen=True)
class VocabularySplit:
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

    def sum(self, x: T) -> T:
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
        return frozenset().union(*map(varying_axes, arrays)) - set(axis_names(self.axis_name))


WHOLE = VocabularySplit()


def vary(tree: T, axes: frozenset[Hashable]) -> T:
    """Types every array in `tree` as varying over `axes`, as loop carries and kernels need."""

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying
