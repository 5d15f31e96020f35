"""The min-p rule on probabilities, shared by the kernel and XLA."""

import jax
import jax.numpy as jnp


def threshold(top: jax.Array, min_p: jax.Array) -> jax.Array:
    """The least probability to keep, or NaN for a bad row."""
    good = (jnp.abs(top) < jnp.inf) & (min_p >= 0) & (min_p <= 1)
    return jnp.where(good, min_p * top, jnp.nan)


def blank(least: jax.Array) -> jax.Array:
    """What stands in for an entry that is not kept."""
    return jnp.where(least == least, jnp.float32(0), least)


def apply(probs: jax.Array, least: jax.Array) -> jax.Array:
    wide = probs.astype(jnp.float32)
    return jnp.where(wide >= least, wide, blank(least)).astype(probs.dtype)
