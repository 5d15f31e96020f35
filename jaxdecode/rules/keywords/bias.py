"""Adds fixed amounts to the logits of some tokens."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxdecode.core.checks import Checks
from jaxdecode.core.history import History
from jaxdecode.ops.penalties import check_optional_bias
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.rules.keywords.room import Room
from jaxdecode.sampling.fields import Keyword, Kind, Size

_ROOM = Size("max_biases", 300, "The most entries in a request's `bias`.")


class Bias(KeywordRule):
    """A loop takes two arrays, and a request one mapping."""

    bias_ids: jax.Array = Keyword(
        Kind.IDS, "Ids, as in `apply_logit_bias`.", axes="M", room=(_ROOM,), switch=True
    ).field()
    bias: jax.Array = Keyword(
        Kind.REAL,
        "What to add to their logits, or a scalar for all. -inf bans a token.",
        off=0,
        axes="M",
        room=(_ROOM,),
        switch=True,
    ).field()

    def biases(self, history: History) -> tuple[jax.Array, jax.Array]:
        return (self.bias_ids, self.bias)

    @classmethod
    def checked(cls, check: Checks, given: Mapping[str, Any]) -> Self | None:
        ids, bias = check_optional_bias(check, given.get("bias_ids"), given.get("bias"))
        return None if ids is None or bias is None or not ids.size else cls(bias_ids=ids, bias=bias)

    def is_valid(self, vocab_size: int) -> bool:
        return True  # A NaN shows in the logits.

    @classmethod
    def request_defaults(cls) -> dict[str, Any]:
        return {"bias": None}

    @classmethod
    def of_request(
        cls, check: Checks, request: Mapping[str, Any], room: Room
    ) -> KeywordRule | None:
        if not isinstance(bias := request["bias"], Mapping):
            raise check.type_error("bias", type(bias).__name__, "a mapping from token id to bias")
        room.require(check, "bias", len(bias), _ROOM.name)
        ids = room.ids(check, "the keys of bias", list(bias))
        amounts = Checks(check.op).floats("bias", jax.device_get(list(bias.values())), "M")
        on_host = jax.device_get(amounts).astype(np.float32)
        if not (valid := on_host < np.inf).all():
            raise check.error("bias", str(on_host[~valid][0]), "finite, or -inf to ban a token")
        return jax.device_get(cls.checked(check, {"bias_ids": ids, "bias": on_host}))
