"""The sampling settings, and what they mean for one row.

`SamplingSettings` is their one declaration. The checks of every op and loop, and a batcher's
slots, are derived from it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

import jax
import jax.numpy as jnp

from jaxdecode.sampling.fields import Keyword, Kind, flag
from jaxdecode.sampling.ranking import INT_MAX, MIN_ORDINAL, TINY, from_ordinal, to_ordinal

# Keeps min-p inclusive for a token exactly on its threshold, when the logarithm rounds up.
_LOG_SLACK = 1 + 2.0**-21

MAX_RACE = 256  # The largest k that races. Each shard of a vocabulary sends this many candidates.
SHORT_LIST = 64  # Shapes are static, so lists that are all this short get a cheaper selection.

_PerRow: TypeAlias = jax.typing.ArrayLike | Sequence[Any]


class SamplingKeywords(TypedDict, total=False):
    """`SamplingSettings` as a caller writes them, for type checkers alone."""

    temperature: _PerRow | None
    top_k: _PerRow | None
    top_p: _PerRow | None
    min_p: _PerRow | None
    min_p_first: bool
    top_p_first: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingSettings:
    """The keywords of `sample`. None is off, and compiles to nothing.

    `greedy` stands for a temperature that is known to be 0 while tracing. If it is known then
    that every row races and needs no other search, `most` is a bound on `top_k`. Otherwise it is 0.
    """

    temperature: jax.Array | None = Keyword(Kind.REAL, off=1.0, low=0.0).field()
    top_k: jax.Array | None = Keyword(Kind.INTEGER, off=0).field()
    top_p: jax.Array | None = Keyword(Kind.REAL, off=1.0, low=0, high=1).field()
    min_p: jax.Array | None = Keyword(Kind.REAL, off=0.0, low=0, high=1).field()
    min_p_first: bool = flag("min_p", "top_p")
    top_p_first: bool = flag("top_p", "top_k")
    greedy: bool = dataclasses.field(default=False, metadata={"static": True})
    most: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def only_races(self) -> bool:
        return self.most > 0

    def scale(self) -> jax.Array | float:
        """1 / temperature. It is finite and nonzero, so that it turns neither 0 nor -inf to NaN."""
        if self.temperature is None:
            return 1.0
        return 1 / jnp.where(self.temperature >= TINY, jnp.minimum(self.temperature, 1 / TINY), 1.0)

    def limit(self, size: int) -> jax.Array:
        """The most tokens that survive in a vocabulary of `size`: 1 if greedy, INT_MAX if any."""
        k = jnp.int32(INT_MAX)
        if self.top_k is not None:
            k = jnp.where((self.top_k <= 0) | (self.top_k >= size), k, self.top_k)
        return k if self.temperature is None else jnp.where(self.temperature < TINY, 1, k)

    def floor(self, top: jax.Array) -> jax.Array | None:
        """The lowest ordinal that survives when the best is `top`, or None if nothing sets one."""
        floors = [] if self.min_p is None else [self._min_p_floor(self.min_p, top)]
        return functools.reduce(jnp.maximum, floors) if floors else None

    def _min_p_floor(self, min_p: jax.Array, top: jax.Array) -> jax.Array:
        gap = jnp.log(min_p) * _LOG_SLACK
        if self.temperature is not None:  # A greedy row with no min-p must not give -inf * 0.
            gap *= jnp.maximum(self.temperature, TINY)
        best = from_ordinal(top)
        threshold = best + gap
        rounded_down = (threshold - best < gap).astype(jnp.int32)
        return jnp.maximum(to_ordinal(threshold) + rounded_down, MIN_ORDINAL)
