"""Bans some tokens at given steps."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import Checks
from jaxdecode.core.history import History, at_step
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.rules.keywords.room import Room
from jaxdecode.sampling.fields import Keyword, Kind, Size

_ROOM = Size("max_banned_tokens", 256, "The most ids in a request's `banned_tokens`, in all.")


class BannedTokens(KeywordRule):
    banned_tokens: jax.Array = Keyword(
        Kind.IDS,
        "The ids to ban at each step, like [[], [2, 3]].",
        axes="steps ids",
        room=(_ROOM,),
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        return at_step(history, self.banned_tokens)

    @classmethod
    def idle(cls, room: Room) -> KeywordRule:
        return _BannedPairs.of([(-1, -1)] * max(room.sizes[_ROOM.name], 1))

    @classmethod
    def of_request(
        cls, check: Checks, request: Mapping[str, Any], room: Room
    ) -> KeywordRule | None:
        steps = room.lists(check, "banned_tokens", request["banned_tokens"])
        pairs = [(step, token) for step, ids in enumerate(steps) for token in ids]
        room.require(check, "banned_tokens", len(pairs), _ROOM.name)
        return _BannedPairs.of(pairs) if pairs else None


class _BannedPairs(KeywordRule):
    """As a slot holds them, in less room than a table of steps would take."""

    pairs: jax.Array | np.ndarray = Keyword(Kind.IDS, "A step and an id.", axes="bans 2").field()

    @classmethod
    def of(cls, pairs: list[tuple[int, int]]) -> Self:
        return cls(pairs=np.array(pairs, np.int32))

    def bans(self, history: History) -> jax.Array:
        return jnp.where(self.pairs[:, 0] == history.length, self.pairs[:, 1], -1)
