"""DRY, for "do not repeat yourself": a penalty on continuing a passage that has come before.

A token that once followed the newest n tokens loses `multiplier * base ** (n - allowed)`, for its
largest n, if that is at least `allowed`. A repeat stops at a breaker, and a breaker loses nothing.
This is the rule of the sampler of that name in llama.cpp.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History, repeats_in
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.sampling.fields import Keyword, Kind, Size
from jaxdecode.xla.repeats import LONGEST_REPEAT

_LARGEST_PENALTY = 1e38  # Finite, so that no length of repeat bans a token or gives NaN.


class Dry(KeywordRule):
    dry_multiplier: jax.Array = Keyword(
        Kind.REAL,
        "A token that would extend a repeat of n tokens loses "
        "`dry_multiplier * dry_base ** (n - dry_allowed)`, after the other penalties. "
        f"n counts up to {LONGEST_REPEAT}. 0 is off.",
        off=0.0,
        low=0.0,
        switch=True,
    ).field()
    dry_base: jax.Array = Keyword(
        Kind.REAL, "How fast that penalty grows. At least 1.", off=1.75, low=1.0
    ).field()
    dry_allowed: jax.Array = Keyword(
        Kind.INTEGER, "A shorter repeat is not penalised.", off=2, low=1, high=LONGEST_REPEAT
    ).field()
    dry_breakers: jax.Array = Keyword(
        Kind.IDS,
        "Ids that end a repeat and are never penalised, such as a newline's.",
        axes="breakers",
        room=(Size("max_dry_breakers", 1024, "The most `dry_breakers` in a request."),),
    ).field()

    def amounts(self, history: History) -> tuple[jax.Array, jax.Array]:
        newest = history.newest(LONGEST_REPEAT)
        breaks = (newest[:, None] == self.dry_breakers[None]).any(1)
        since_breaker = jnp.append(breaks, True).argmax().astype(jnp.int32)
        ids, lengths = repeats_in(
            history, most=jnp.where(self.dry_multiplier > 0, since_breaker, 0)
        )
        ids = jnp.where(lengths >= self.dry_allowed, ids, -1)

        # A token pays once, for its longest repeat, and of those for the last in the list.
        rank = lengths * len(ids) + jnp.arange(len(ids), dtype=jnp.int32)
        ignored: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
        best = jnp.zeros(history.vocab_size, jnp.int32).at[ids].max(rank, **ignored)
        best = best.at[self.dry_breakers].set(0, **ignored)
        pays = (ids >= 0) & (best.at[ids].get(mode="clip") == rank)

        excess = jnp.maximum(lengths - self.dry_allowed, 0).astype(jnp.float32)
        penalty = jnp.minimum(self.dry_multiplier * self.dry_base**excess, _LARGEST_PENALTY)
        return (jnp.where(pays, ids, -1), jnp.where(pays, -penalty, 0.0))
