"""The score of a beam's continuation, shared by the kernel and XLA."""

import jax
import jax.numpy as jnp

from jaxdecode.sampling.ranking import INF_ORDINAL


def beam_offset(
    beam_score: jax.Array, top: jax.Array, log_mass: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    """What a beam adds to its shifted logits (-inf if it has nothing to offer), and if it is bad.

    `top` is the ordinal of its best logit. The logits of a beam scored -inf do not matter.
    """
    live = ~(beam_score == -jnp.inf)
    bad = live & ((top >= INF_ORDINAL) | ~(beam_score < jnp.inf))
    return jnp.where(live & ~bad & (top > -INF_ORDINAL), beam_score - log_mass, -jnp.inf), bad


def continuation(logits: jax.Array, shift: jax.Array, offset: jax.Array) -> jax.Array:
    """Never decreases with the logit, so a group's best logit also has its best score."""
    score = (logits.astype(jnp.float32) - shift) + offset
    return jnp.where(score == score, score, -jnp.inf)
