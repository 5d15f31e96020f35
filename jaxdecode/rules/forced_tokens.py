"""Takes given tokens at given steps."""

from collections.abc import Mapping
from typing import Any, TypedDict

import jax

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.rules.base import Constraint, constraint
from jaxdecode.rules.history import History
from jaxdecode.rules.keyword import Keyword, Kind
from jaxdecode.rules.room import MAX_LEN, Room


class Keywords(TypedDict, total=False):
    forced_tokens: ArrayLike | None


@constraint
class ForcedTokens(Constraint):
    forced_tokens: jax.Array = Keyword(
        "An id for each step, or -1 for a free one, like [5, -1, 7]. It overrides the other "
        "constraints' bans, and its filtered logprob is 0.",
        Kind.TOKEN,
        axes="F",
        room=(MAX_LEN,),
        switch=True,
    ).field()

    def forces(self, history: History) -> jax.Array:
        return history.at_step(self.forced_tokens)

    @classmethod
    def of_request(cls, check: Checks, request: Mapping[str, Any], room: Room) -> Constraint | None:
        """Its padding holds places, and what lies past the request's end needs no room."""
        given = cls.checked(check, jax.device_get({"forced_tokens": request["forced_tokens"]}))
        return jax.tree.map(lambda ids: jax.device_get(ids)[: request["max_new_tokens"]], given)
