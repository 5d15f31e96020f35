"""What the sampler needs from a backend: its settings, and a view of one row of logits."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.portable.ranking import INT_MAX, Cut, Tally, from_key

_TINY = float(jnp.finfo(jnp.float32).tiny)
# Keeps min-p inclusive for a token exactly on its threshold, when the logarithm rounds up.
_LOG_SLACK = 1 + 2.0**-21


class Filters(NamedTuple):
    """A row's parameters, in the form that the sampler uses."""

    scale: jax.Array  # 1 / temperature.
    k: jax.Array  # INT_MAX when top-k is off, 1 when greedy, and 0 if any parameter is invalid.
    p: jax.Array
    gap: jax.Array  # The min-p threshold, less the best logit.
    min_p_first: jax.Array  # 0 or 1.

    @classmethod
    def of(
        cls,
        size: int,
        temperature: jax.Array,
        k: jax.Array,
        p: jax.Array,
        min_p: jax.Array,
        min_p_first: jax.Array,
    ) -> "Filters":
        valid = (temperature >= 0) & (temperature < jnp.inf)
        valid &= (p >= 0) & (p <= 1) & (min_p >= 0) & (min_p <= 1)
        k = jnp.where(temperature < _TINY, 1, jnp.where((k <= 0) | (k >= size), INT_MAX, k))
        gap = jnp.where(temperature < _TINY, 0.0, temperature * jnp.log(min_p) * _LOG_SLACK)
        return cls(inverse_temperature(temperature), jnp.where(valid, k, 0), p, gap, min_p_first)


def inverse_temperature(temperature: jax.Array) -> jax.Array:
    """Finite and nonzero, so that neither 0 nor -inf becomes NaN when multiplied by it."""
    return 1 / jnp.where(temperature >= _TINY, jnp.minimum(temperature, 1 / _TINY), 1.0)


class Groups(NamedTuple):
    """Entries of a row's summary."""

    keys: jax.Array  # Of each group's best token.
    ids: jax.Array  # Of its first token.
    masses: jax.Array


class Shortlist(NamedTuple):
    """A row's best tokens, in any order. Unused entries have the key `ABSENT`."""

    keys: jax.Array
    ids: jax.Array
    rank: jax.Array
    before: jax.Array  # The mass that ranks ahead of each.


class Row(abc.ABC):
    """One row of logits, already summarised.

    Attributes:
      size: The vocabulary's.
      dtype: The logits'.
      top: The key of the best logit, or at least `INF_KEY` if any is NaN.
      scale: 1 / temperature.
    """

    size: int
    dtype: Any
    top: jax.Array
    scale: jax.Array

    def weight(self, keys: jax.Array) -> jax.Array:
        """Unnormalised probabilities: 1 for the best token."""
        return jnp.exp((from_key(keys) - from_key(self.top)) * self.scale)

    @abc.abstractmethod
    def groups(self) -> Groups:
        """The whole summary."""

    @abc.abstractmethod
    def masses_within(self, cut: Cut) -> tuple[jax.Array, jax.Array]:
        """The mass that `cut` keeps of each group, and the groups' first ids, in any order."""

    @abc.abstractmethod
    def measure(self, cut: Cut) -> Tally:
        """Counts and weighs the tokens that `cut` keeps."""

    @abc.abstractmethod
    def load(self, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The keys and ids of the group that starts at id `first`."""

    @abc.abstractmethod
    def shortlist(self, k: jax.Array) -> Shortlist:
        """At least the `k <= MAX_K` best finite tokens, or all that there are."""

    @abc.abstractmethod
    def winner(self, scores: jax.Array, ids: jax.Array) -> jax.Array:
        """The id with the largest score."""

    @abc.abstractmethod
    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        """`lax.cond`. Where rows run together, `then` runs on all if any of them needs it."""

    @abc.abstractmethod
    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
        """`lax.while_loop`."""
