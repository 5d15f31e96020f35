"""How a selection ranks and weighs the values that it reads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.sampling.ranking import Tally, to_ordinal
from pallas_kernels import intrinsics


class Order:
    """Ranks float32 values that were rounded to `dtype`.

    Attributes:
      top: The highest ordinal.
      grain: Every ordinal is a multiple of this.
      mass: The weight of all the tokens, if they have weights.
    """

    mass: jax.Array | None = None

    def __init__(self, dtype: jax.typing.DTypeLike, top: jax.Array) -> None:
        self.top = top
        self.grain_bits = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
        self.grain = 1 << self.grain_bits

    def ordinal(self, values: jax.Array) -> jax.Array:
        return to_ordinal(values)

    def reaching(self, values: jax.Array, ordinal: jax.Array) -> jax.Array:
        """For each thread, a bit for each of its values whose ordinal is at least `ordinal`."""
        return intrinsics.pack(self.ordinal(values) >= ordinal)

    def weight(self, values: jax.Array) -> jax.Array:
        raise NotImplementedError

    def round_up(self, ordinal: Any) -> jax.Array:
        return (jnp.int32(ordinal) + (self.grain - 1)) & -self.grain


class Bracket(NamedTuple):
    """The ordinals from `low` to `high`, among which a cut lies."""

    low: jax.Array
    high: jax.Array
    tokens: jax.Array  # How many have such an ordinal.
    above: Tally  # What ranks ahead of them all.

    @classmethod
    def from_top(cls, order: Order, low: jax.Array) -> "Bracket":
        """Not yet counted."""
        return cls(low, order.top, jnp.int32(0), Tally.empty())
