"""Epsilon sampling, from Hewitt et al., "Truncation Sampling as Language Model Desmoothing"."""

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule
from jaxdecode.rules.numbers import check_numbers


class Epsilon(Rule):
    """Keeps the tokens whose probability reaches `cutoff`, as transformers' `epsilon_cutoff` does.

    Attributes:
        cutoff: From 0, which is off, to 1. The likeliest tokens always stay.

    Example:
        >>> import jax, jax.numpy as jnp, jaxdecode
        >>> key, logits = jax.random.key(0), jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05]))
        >>> rules = [jaxdecode.rules.Epsilon(0.1)]
        >>> jaxdecode.next_token(key, logits, rules=rules, max_kept=4).kept.tolist()
        [0, 1, 2, -1]
    """

    cutoff: float | jax.Array

    _ranges = (("cutoff", 0, 1),)

    def __post_init__(self) -> None:
        check_numbers(self)

    def keeps(self, history: History, ids: jax.Array, logprobs: jax.Array) -> jax.Array:
        return logprobs >= jnp.minimum(jnp.log(self.cutoff), logprobs.max())
