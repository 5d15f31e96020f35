"""Eta sampling, from Hewitt et al., "Truncation Sampling as Language Model Desmoothing"."""

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule
from jaxdecode.rules.numbers import check_numbers, entropy_of


class Eta(Rule):
    """`Epsilon`, with a cutoff that falls as the entropy rises, as transformers' `eta_cutoff`.

    Attributes:
        cutoff: From 0, which is off, to 1. A token stays if its probability reaches
            `min(cutoff, sqrt(cutoff) * exp(-entropy))`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxdecode
        >>> key, logits = jax.random.key(0), jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05]))
        >>> rules = [jaxdecode.rules.Eta(0.4)]
        >>> jaxdecode.next_token(key, logits, rules=rules, max_kept=4).kept.tolist()
        [0, 1, -1, -1]
    """

    cutoff: float | jax.Array

    _ranges = (("cutoff", 0, 1),)

    def __post_init__(self) -> None:
        check_numbers(self)

    def keeps(self, history: History, ids: jax.Array, logprobs: jax.Array) -> jax.Array:
        log_cutoff = jnp.log(self.cutoff)
        # The best always reaches it, since its logprob is at least minus the entropy.
        return logprobs >= jnp.minimum(log_cutoff, log_cutoff / 2 - entropy_of(logprobs))
