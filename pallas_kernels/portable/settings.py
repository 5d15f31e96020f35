"""The sampling settings, and what they mean for one row."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.portable.ranking import INT_MAX, MIN_FINITE_KEY, TINY, from_key, to_key

# Keeps min-p inclusive for a token exactly on its threshold, when the logarithm rounds up.
_LOG_SLACK = 1 + 2.0**-21


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of `sample`. None is off, and compiles to nothing.

    `greedy` stands for a temperature that is known to be 0 while tracing.
    """

    temperature: jax.Array | None = None
    top_k: jax.Array | None = None
    top_p: jax.Array | None = None
    min_p: jax.Array | None = None
    min_p_first: bool = dataclasses.field(default=False, metadata={"static": True})
    greedy: bool = dataclasses.field(default=False, metadata={"static": True})

    def in_range(self) -> jax.Array | bool:
        valid: jax.Array | bool = True
        if self.temperature is not None:
            valid = (self.temperature >= 0) & (self.temperature < jnp.inf)
        for share in (self.top_p, self.min_p):
            if share is not None:
                valid &= (share >= 0) & (share <= 1)
        return valid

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

    def floor(self, top: jax.Array) -> jax.Array:
        """The lowest key that min-p allows, when the best is `top`."""
        if self.min_p is None:
            return jnp.int32(MIN_FINITE_KEY)
        gap = jnp.log(self.min_p) * _LOG_SLACK
        gap = gap if self.temperature is None else gap * self.temperature
        best = from_key(top)
        threshold = best + gap
        rounded_down = (threshold - best < gap).astype(jnp.int32)
        return jnp.maximum(to_key(threshold) + rounded_down, MIN_FINITE_KEY)
