"""Bans some tokens at given steps."""

from collections.abc import Mapping
from typing import Any, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.rules.base import Constraint, constraint
from jaxdecode.rules.history import History
from jaxdecode.rules.keyword import Keyword, Kind
from jaxdecode.rules.room import Room, Size

_ROOM = Size("max_banned_tokens", 256, "The most ids in a request's `banned_tokens`, in all.")


class Keywords(TypedDict, total=False):
    banned_tokens: ArrayLike | None


class Sizes(TypedDict, total=False):
    max_banned_tokens: int


@constraint
class BannedTokens(Constraint):
    banned_tokens: jax.Array = Keyword(
        "The ids to ban at each step, like [[], [2, 3]].",
        Kind.IDS,
        axes="steps ids",
        room=(_ROOM,),
        switch=True,
    ).field()

    def bans(self, history: History) -> jax.Array:
        return history.at_step(self.banned_tokens)

    @classmethod
    def sizes_for(cls, request: Mapping[str, Any]) -> dict[str, int]:
        return {_ROOM.name: sum(map(len, request.get("banned_tokens", ())))}

    @classmethod
    def idle(cls, room: Room) -> Constraint:
        return _BannedPairs.of([(-1, -1)] * max(room.sizes[_ROOM.name], 1))

    @classmethod
    def of_request(cls, check: Checks, request: Mapping[str, Any], room: Room) -> Constraint | None:
        steps = room.lists(check, "banned_tokens", request["banned_tokens"])
        pairs = [(step, token) for step, ids in enumerate(steps) for token in ids]
        room.require(check, "banned_tokens", len(pairs), _ROOM.name)
        return _BannedPairs.of(pairs) if pairs else None


@constraint
class _BannedPairs(Constraint):
    """As a slot holds them, in less room than a table of steps would take."""

    pairs: jax.Array | np.ndarray = Keyword("A step and an id.", Kind.IDS, axes="bans 2").field()

    @classmethod
    def of(cls, pairs: list[tuple[int, int]]) -> Self:
        return cls(pairs=np.array(pairs, np.int32))

    def bans(self, history: History) -> jax.Array:
        return jnp.where(self.pairs[:, 0] == history.length, self.pairs[:, 1], -1)
