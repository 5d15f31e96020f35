"""Keeps a row from ending too soon."""

from typing import TypedDict

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import ArrayLike
from jaxdecode.rules.base import Constraint, constraint
from jaxdecode.rules.history import History
from jaxdecode.rules.keyword import Keyword, Kind


class Keywords(TypedDict, total=False):
    min_new_tokens: ArrayLike


@constraint
class MinNewTokens(Constraint):
    min_new_tokens: jax.Array = Keyword(
        "The tokens that must come before an EOS, or before the end of a stop sequence. The token "
        "limit overrides it.",
        Kind.INTEGER,
        off=0,
        low=0,
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        too_soon = (history.length < self.min_new_tokens) & ~history.must_end
        return jnp.where(too_soon, history.eos_ids, -1)

    def holds_stops(self, history: History) -> jax.Array:
        return history.length <= self.min_new_tokens
