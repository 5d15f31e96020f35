"""How a selection ranks and weighs the values that it reads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.portable.ranking import Tally, to_key


class Order:
    """Ranks float32 values that were rounded to `dtype`.

    Attributes:
      top: The highest key.
      grain: Every key is a multiple of this.
      mass: The weight of all the tokens, if they have weights.
    """

    mass: jax.Array | None = None

    def __init__(self, dtype: Any, top: jax.Array) -> None:
        self.top = top
        self.grain_bits = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
        self.grain = 1 << self.grain_bits

    def key(self, values: jax.Array) -> jax.Array:
        return to_key(values)

    def reaches(self, values: jax.Array, key: jax.Array) -> jax.Array:
        """Whether each value's key is at least `key`."""
        return self.key(values) >= key

    def weight(self, values: jax.Array) -> jax.Array:
        raise NotImplementedError

    def round_up(self, key: Any) -> jax.Array:
        return (jnp.int32(key) + (self.grain - 1)) & -self.grain


class Bracket(NamedTuple):
    """The keys from `low` to `high`, among which a cut lies."""

    low: jax.Array
    high: jax.Array
    tokens: jax.Array  # How many have such a key.
    above: Tally  # What ranks ahead of them all.

    @classmethod
    def from_top(cls, order: Order, low: jax.Array) -> "Bracket":
        """Not yet counted."""
        return cls(low, order.top, jnp.int32(0), Tally.empty())
