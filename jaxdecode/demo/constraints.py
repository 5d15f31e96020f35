"""The constraints of a config's request, other than its penalties."""

import dataclasses
import math
import re
from typing import Any

from jaxdecode.demo.table import INT32_MAX, Table

_MAX_NGRAM = 128  # The loops refuse more.
_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,9}")


@dataclasses.dataclass(frozen=True)
class Constraints:
    """The keys of these names. They are hashable, so that a compiled search can hold them."""

    bias: tuple[tuple[int, float], ...]
    min_new_tokens: int
    no_repeat_ngram: int
    bad_words: tuple[tuple[int, ...], ...]
    forced_tokens: tuple[int, ...]
    banned_tokens: tuple[tuple[int, ...], ...]
    thinking_limit: int
    thinking_end: int

    @classmethod
    def from_table(cls, table: Table) -> "Constraints":
        thinking_limit = table.integer("thinking_limit", -1, low=-1)
        if thinking_limit >= 0 and "thinking_end" not in table:
            limit, end = map(table.name, ("thinking_limit", "thinking_end"))
            raise table.error(f"{limit} needs {end}, the id that ends the thinking.")
        return cls(
            bias=_parse_bias(table.table("bias", {})),
            min_new_tokens=table.integer("min_new_tokens", 0, low=0),
            no_repeat_ngram=table.integer("no_repeat_ngram", 0, low=0, high=_MAX_NGRAM),
            bad_words=table.token_lists("bad_words"),
            forced_tokens=table.token_ids("forced_tokens", low=-1),
            banned_tokens=table.token_lists("banned_tokens"),
            thinking_limit=thinking_limit,
            thinking_end=table.integer("thinking_end", low=0) if "thinking_end" in table else -1,
        )

    def ids(self) -> dict[str, list[int]]:
        """The token ids that each key names."""
        return {
            "bias": [token for token, _ in self.bias],
            "bad_words": [token for word in self.bad_words for token in word],
            "forced_tokens": list(self.forced_tokens),
            "banned_tokens": [token for step in self.banned_tokens for token in step],
            "thinking_end": [self.thinking_end],
        }

    def room(self) -> dict[str, int]:
        """The capacities that a `jaxdecode.Batcher` needs for them."""
        return {
            "max_biases": len(self.bias),
            "max_bad_words": len(self.bad_words),
            "max_bad_word_len": max(map(len, self.bad_words), default=0),
            "max_banned_tokens": sum(map(len, self.banned_tokens)),
        }

    def for_request(self) -> dict[str, Any]:
        return vars(self) | {"bias": dict(self.bias)}

    def for_beam_search(self) -> dict[str, Any]:
        bias = dict(self.bias)
        return vars(self) | {"bias_ids": list(bias), "bias": list(bias.values())}


def _parse_bias(table: Table) -> tuple[tuple[int, float], ...]:
    for key in table.entries:
        if not _TOKEN_ID.fullmatch(key) or int(key) > INT32_MAX:
            raise table.error(f"{key!r} is no token id. Write it like {{ 5 = 2.0, 7 = -inf }}.")
    return tuple(
        (int(key), value if value == -math.inf else table.number(key))
        for key, value in table.entries.items()
    )
