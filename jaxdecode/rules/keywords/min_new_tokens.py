"""Keeps a row from ending too soon."""

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History, must_end
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.sampling.fields import Keyword, Kind


class MinNewTokens(KeywordRule):
    min_new_tokens: jax.Array = Keyword(
        Kind.INTEGER,
        "The tokens that must come before an EOS, or before the end of a stop sequence. The token "
        "limit overrides it.",
        off=0,
        low=0,
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        too_soon = (history.length < self.min_new_tokens) & ~must_end(history)
        return jnp.where(too_soon, history.eos_ids, -1)

    def _holds_stops(self, history: History) -> jax.Array:
        return history.length <= self.min_new_tokens
