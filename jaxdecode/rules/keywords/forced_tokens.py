"""Takes given tokens at given steps."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxdecode.core.checks import Checks
from jaxdecode.core.history import History, at_step
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.rules.keywords.room import MAX_LEN, Room
from jaxdecode.sampling.fields import Keyword, Kind


class ForcedTokens(KeywordRule):
    forced_tokens: jax.Array = Keyword(
        Kind.TOKEN,
        "An id for each step, or -1 to force none, like [5, -1, 7]. It overrides the other "
        "constraints' bans, and its filtered logprob is 0.",
        axes="F",
        room=(MAX_LEN,),
        switch=True,
    ).field()

    def forces(self, history: History) -> jax.Array:
        return at_step(history, self.forced_tokens)

    @classmethod
    def of_request(
        cls, check: Checks, request: Mapping[str, Any], room: Room
    ) -> KeywordRule | None:
        """Its padding holds places, and what lies past the request's end needs no room."""
        given = cls.checked(check, jax.device_get({"forced_tokens": request["forced_tokens"]}))
        return jax.tree.map(lambda ids: jax.device_get(ids)[: request["max_new_tokens"]], given)
