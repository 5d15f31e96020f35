"""XTC, for "exclude top choices", the sampler of that name in llama.cpp."""

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule
from jaxdecode.rules.numbers import check_numbers


class Xtc(Rule):
    """Exclude top choices (XTC): at random steps, drops all likely tokens but the least likely.

    Attributes:
        probability: The chance that it acts on a step, from 0 to 1.
        threshold: The probability from which a token counts as likely, from 0 to 1.

    Example:
        >>> import jax, jax.numpy as jnp, jaxdecode
        >>> key, logits = jax.random.key(0), jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05]))
        >>> rules = [jaxdecode.rules.Xtc(1.0, 0.1)]
        >>> jaxdecode.next_token(key, logits, rules=rules, max_kept=4).kept.tolist()
        [2, 3, -1, -1]
    """

    probability: float | jax.Array
    threshold: float | jax.Array

    _ranges = (("probability", 0, 1), ("threshold", 0, 1))

    def __post_init__(self) -> None:
        check_numbers(self)

    def keeps(self, history: History, ids: jax.Array, logprobs: jax.Array) -> jax.Array:
        assert history.key is not None
        likely = (logprobs >= jnp.log(self.threshold)) & (logprobs > -jnp.inf)
        least = logprobs.min(where=likely, initial=jnp.inf)
        last = ids.max(where=logprobs == least, initial=-1)  # Of equals, the highest id ranks last.
        acts = jax.random.uniform(history.key, dtype=jnp.float32) < self.probability
        return ~(acts & likely) | (ids == last)
