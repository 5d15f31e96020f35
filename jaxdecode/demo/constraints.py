"""The constraints of a config's request, other than its penalties."""

import dataclasses
import math
import re
from typing import Any

import jax

from jaxdecode.demo.table import INT32_MAX, Table
from jaxdecode.rules.keyword import Keyword, Kind
from jaxdecode.rules.registry import CONSTRAINTS, KEYWORDS, REQUEST_DEFAULTS

_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,9}")


@dataclasses.dataclass(frozen=True)
class Constraints:
    """The keys that were given, with hashable values, so that a compiled search can hold them."""

    given: tuple[tuple[str, Any], ...]

    @classmethod
    def from_table(cls, table: Table) -> "Constraints":
        return cls(tuple((key, _parse(table, key)) for key in REQUEST_DEFAULTS if key in table))

    def __getitem__(self, key: str) -> Any:
        return dict(self.given).get(key, REQUEST_DEFAULTS[key])

    def with_defaults(self, **values: int) -> "Constraints":
        return Constraints(tuple((values | dict(self.given)).items()))

    def missing(self) -> list[tuple[str, str]]:
        """Each key that needs another, with that other, if it was not given."""
        on = [key for key, value in self.given if not KEYWORDS[key].is_off(value)]
        return [(key, other) for key in on if (other := KEYWORDS[key].needs) and other not in on]

    def largest_ids(self) -> dict[str, int]:
        """Of each key that names tokens."""
        ids = self.for_request() | {"bias": list(dict(self["bias"] or ()))}
        named = [
            key for key in ids if key == "bias" or KEYWORDS[key].kind in (Kind.TOKEN, Kind.IDS)
        ]
        return {key: max(jax.tree.leaves(ids[key]), default=0) for key in named}

    def room(self) -> dict[str, int]:
        """The sizes that a `jaxdecode.Batcher` needs for them."""
        request = self.for_request()
        return {name: n for rule in CONSTRAINTS for name, n in rule.sizes_for(request).items()}

    def for_request(self) -> dict[str, Any]:
        return dict(self.given) | {"bias": dict(self["bias"] or ())}

    def for_beam_search(self) -> dict[str, Any]:
        bias = dict(self["bias"] or ())
        return dict(self.given) | {"bias_ids": list(bias), "bias": list(bias.values())}


def _parse(table: Table, key: str) -> object:
    if key == "bias":
        return _parse_bias(table.table(key))
    keyword: Keyword = KEYWORDS[key]
    if keyword.rank:
        return table.token_ids(key, low=-1) if keyword.rank == 1 else table.token_lists(key)
    if keyword.kind is Kind.REAL:
        return table.number(key, low=keyword.low, high=keyword.high)
    low = 0 if keyword.kind is Kind.TOKEN else int(keyword.low)
    return table.integer(key, low=low, high=int(min(keyword.high, INT32_MAX)))


def _parse_bias(table: Table) -> tuple[tuple[int, float], ...]:
    for key in table.entries:
        if not _TOKEN_ID.fullmatch(key) or int(key) > INT32_MAX:
            raise table.error(f"{key!r} is no token id. Write it like {{ 5 = 2.0, 7 = -inf }}.")
    return tuple(
        (int(key), value if value == -math.inf else table.number(key))
        for key, value in table.entries.items()
    )
