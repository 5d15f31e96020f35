"""Ends a model's thinking on time, and keeps stop sequences out of it."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import Checks
from jaxdecode.core.history import History
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.sampling.fields import Keyword, Kind


class Thinking(KeywordRule):
    thinking_limit: jax.Array = Keyword(
        Kind.INTEGER,
        "After this many new tokens of thinking, `thinking_end` is forced. -1 is off.",
        low=-1,
        switch=True,
        needs="thinking_end",
    ).field()
    thinking_end: jax.Array = Keyword(Kind.TOKEN, "The id that ends a model's thinking.").field()
    thinking_start: jax.Array = Keyword(
        Kind.TOKEN,
        "The id that starts it. Thinking then runs from this token to the next `thinking_end`, may "
        "begin in the prompt, and matches no stop. Without it, thinking runs from the first new "
        "token to the first `thinking_end`, and stops match throughout.",
        switch=True,
        needs="thinking_end",
    ).field()

    def _forces_when_allowed(self, history: History) -> jax.Array:
        thinks = self._thinks(history)
        drawn = jnp.arange(len(history.output), dtype=jnp.int32) < history.length
        spent = (thinks[:-1] & drawn).sum(dtype=jnp.int32)
        # At least and not exactly, since the end may have had to wait, and a row may start again.
        overdue = thinks[-1] & (self.thinking_limit >= 0) & (spent >= self.thinking_limit)
        return jnp.where(overdue, self.thinking_end, -1)

    def _holds_stops(self, history: History) -> jax.Array:
        return (self.thinking_start >= 0) & self._thinks(history)[-1]

    @classmethod
    def checked(cls, check: Checks, given: Mapping[str, Any]) -> Self | None:
        start, end = given.get("thinking_start"), given.get("thinking_end")
        if type(start) is type(end) is int and start == end != -1:
            raise check.error("thinking_start", str(start), "another id than thinking_end")
        return super().checked(check, given)

    def is_valid(self, vocab_size: int) -> jax.Array | bool:
        is_off = (self.thinking_limit == -1) & (self.thinking_start == -1)
        has_end = (self.thinking_end >= 0) & (self.thinking_end != self.thinking_start)
        return is_off | (has_end & super().is_valid(vocab_size))

    def _thinks(self, history: History) -> jax.Array:
        """bool[N + 1]: whether the row thinks before each new token, and whether it does now."""

        def marks(tokens: jax.Array) -> jax.Array:
            """Later marks are larger, and starts are odd. Other tokens get 0."""
            is_start = (tokens == self.thinking_start) & (tokens >= 0)
            places = 2 * jnp.arange(1, len(tokens) + 1, dtype=jnp.int32)
            places += is_start.astype(jnp.int32)
            return jnp.where(is_start | (tokens == self.thinking_end), places, 0)

        at_first = jnp.where(self.thinking_start >= 0, marks(history.prompt).max() & 1, 1)
        return jax.lax.cummax(jnp.append(at_first, marks(history.output))) & 1 == 1
