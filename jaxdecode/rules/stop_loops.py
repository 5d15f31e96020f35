"""Ends a row that has begun to repeat itself."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule


class StopLoops(Rule):
    """Stops a row whose output ends in `repeats` copies of one block of tokens.

    Attributes:
        max_period: The most tokens in that block, at least 1. Static.
        repeats: At least 2. Static.

    Example:
        >>> import jax, jaxdecode
        >>> def step_fn(state, tokens):
        ...     return jax.nn.one_hot(1 - tokens, 2), state
        >>> model, rules = (step_fn, None, [[1.0, 0.0]]), [jaxdecode.rules.StopLoops(4, 3)]
        >>> jaxdecode.generate(
        ...     jax.random.key(0), *model, max_new_tokens=8, temperature=0, rules=rules
        ... ).tokens.tolist()
        [[0, 1, 0, 1, 0, 1, -1, -1]]
    """

    max_period: int = dataclasses.field(metadata={"static": True})
    repeats: int = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        for name, low in (("max_period", 1), ("repeats", 2)):
            if not isinstance(value := getattr(self, name), int | np.integer) or value < low:
                raise ValueError(f"StopLoops: {name} must be an int from {low} up; got {value!r}.")

    def stops(self, history: History) -> jax.Array:
        newest = history.newest(self.max_period * self.repeats)
        periods = jnp.arange(1, self.max_period + 1, dtype=jnp.int32)
        back = jnp.arange(self.max_period * (self.repeats - 1), dtype=jnp.int32)[None]
        same = newest[back] == newest[back + periods[:, None]]
        loops = (same | (back >= periods[:, None] * (self.repeats - 1))).all(1)
        return (loops & (periods * self.repeats <= history.length)).any()
