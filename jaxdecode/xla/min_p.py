"""`min_p_filter` in plain JAX."""

import jax

from jaxdecode.sampling import min_p as rule
from jaxdecode.xla import summary


def min_p_filter(probs: jax.Array, min_p: jax.Array) -> jax.Array:
    top = summary.maxima(probs)
    return rule.apply(probs, rule.threshold(top, min_p)[:, None])
