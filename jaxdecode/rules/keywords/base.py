"""A rule whose fields are keywords. How callers' values become that rule follows from those."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxdecode.core.checks import Checks, never_empty
from jaxdecode.core.rule import Rule, Stack
from jaxdecode.core.settings import check_keyword
from jaxdecode.rules.keywords.room import MAX_LEN, Room
from jaxdecode.sampling.fields import Keyword, Kind, Size, declared


class KeywordRule(Rule):
    """Each field has a value for each row, or one for all. Its `amounts` list no id twice."""

    _is_keyword: ClassVar[bool] = True

    def _by_row(self) -> Stack:
        arrays = {name: getattr(self, name) for name in self.keywords()}
        ranks = {name: keyword.rank for name, keyword in self.keywords().items()}
        rows = {name: x[None] if x.ndim == ranks[name] else x for name, x in arrays.items()}
        return Stack(type(self)(**rows), None)

    @classmethod
    def keywords(cls) -> dict[str, Keyword]:
        return declared(cls, "keyword")

    @classmethod
    def is_off(cls, given: Mapping[str, Any]) -> bool:
        return all(k.is_off(given.get(name)) for name, k in cls.keywords().items() if k.switch)

    @classmethod
    def checked(cls, check: Checks, given: Mapping[str, Any]) -> Self | None:
        """From a loop's keywords, or None if it is off, so that it compiles to nothing."""
        keywords = cls.keywords()
        for name, keyword in keywords.items():
            is_set = not keyword.is_off(given.get(name))
            if (
                is_set
                and keyword.needs
                and keywords[keyword.needs].is_off(given.get(keyword.needs))
            ):
                got = str(given.get(keyword.needs))
                raise check.error(keyword.needs, got, f"a token id, since {name} is set")
        if cls.is_off(given):
            return None
        arrays = {
            name: check_keyword(check, name, k, given.get(name)) for name, k in keywords.items()
        }
        if not all(arrays[name].size for name, k in keywords.items() if k.switch):
            return None
        return cls(**{name: never_empty(x) for name, x in arrays.items()})

    def is_valid(self, vocab_size: int) -> jax.Array | bool:
        """For each row, whether its traced values are in range."""
        valid: jax.Array | bool = True
        for name, keyword in self.keywords().items():
            if keyword.kind is not Kind.IDS:
                valid &= keyword.is_valid(getattr(self, name), vocab_size)
        return valid

    # A batcher's slot, which holds one row in NumPy arrays of fixed sizes.

    @classmethod
    def request_defaults(cls) -> dict[str, Any]:
        """Its fields in `Request`."""
        return {name: () if k.rank else k.default for name, k in cls.keywords().items()}

    @classmethod
    def sizes(cls) -> list[Size]:
        """The keywords that it adds to `Batcher`."""
        return [size for k in cls.keywords().values() for size in k.room if size != MAX_LEN]

    @classmethod
    def idle(cls, room: Room) -> "KeywordRule":
        """Off, at its full sizes."""
        arrays: dict[str, np.ndarray] = {
            name: np.full(
                [max(room.sizes[size.name], 1) for size in k.room],
                k.off,
                np.int32 if k.is_integer else np.float32,
            )
            for name, k in cls.keywords().items()
        }
        return cls(**arrays)

    @classmethod
    def of_request(
        cls, check: Checks, request: Mapping[str, Any], room: Room
    ) -> "KeywordRule | None":
        """At no more than those sizes, or None if it is off."""
        given = {}
        for name, keyword in cls.keywords().items():
            value, sizes = jax.device_get(request[name]), [size.name for size in keyword.room]
            if keyword.rank == 2:
                value = room.table(check, name, value, *sizes)
            elif keyword.rank == 1 and value is not None:
                value = room.ids(check, name, value, padded=True)
                room.require(check, name, len(value), *sizes)
            elif keyword.is_integer and value is not None:
                value = check.static_int(name, value, low=-1 if keyword.bounds()[0] < 0 else 0)
            given[name] = value
        return jax.device_get(cls.checked(check, given))
