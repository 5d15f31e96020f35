"""Reads a TOML table or a JSON object into types, with errors that name the key and the fix.

A key's type is `Annotated` with a `msgspec.Meta`, which holds its limits and says them in words.
"""

import json
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec import Meta

from jaxdecode.demo.errors import InputError, suggest

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38
SHOWN_CHARS = 60  # Of a wrong value, so that its error stays on one line.
MAX_DEPTH = 64
MAX_DIGITS = 100
PAST_LIMITS = f"values may nest {MAX_DEPTH} deep, and integers may have {MAX_DIGITS} digits."
Record = TypeVar("Record")


def integers(low: int, high: int = INT32_MAX) -> Meta:
    return Meta(ge=low, le=high, description=f"an integer from {low} to {high}")


def numbers(low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX) -> Meta:
    limits = f" from {low:g} to {high:g}" if high < FLOAT32_MAX else f", at least {low:g}"
    return Meta(ge=low, le=high, description="a finite number" + limits * (low > -FLOAT32_MAX))


Flag = Annotated[bool, Meta(description="true or false")]
Count = Annotated[int, integers(1)]
Natural = Annotated[int, integers(0)]
TokenIds = Annotated[tuple[Natural, ...], Meta(description="a list of token ids, like [1, 2]")]
String = Annotated[str | None, Meta(description="a string")]
Strings = Annotated[
    tuple[Annotated[str, Meta(min_length=1)], ...],
    Meta(description='a list of non-empty strings, like ["a", "b"]'),
]


def keys_of(record: type) -> dict[str, Any]:
    """The fields of a dataclass that a table may set, which are those that are `Annotated`."""
    hints = typing.get_type_hints(record, include_extras=True)
    return {name: hint for name, hint in hints.items() if typing.get_origin(hint) is Annotated}


class Table:
    def __init__(self, entries: Mapping[str, Any], where: str) -> None:
        self.entries = {key: value for key, value in entries.items() if value is not None}
        self.where = where

    @classmethod
    def of_file(cls, entries: Any, where: str) -> Self:
        """A table of what a parser gave, unless it is too deep or too long to show in an error."""
        if not isinstance(entries, dict):
            raise InputError(f"{where} must hold an object, in braces.")
        level: list[Any] = [entries]
        for _ in range(MAX_DEPTH + 1):
            values = [v for x in level for v in (x.values() if isinstance(x, dict) else x)]
            if any(isinstance(value, int) and abs(value) >= 10**MAX_DIGITS for value in values):
                break
            if not (level := [value for value in values if isinstance(value, dict | list)]):
                return cls(entries, where)
        raise InputError(f"{where}: {PAST_LIMITS}")

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def name(self, key: str) -> str:
        """A key as its user wrote it."""
        return key

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def wrong(self, key: str, need: str) -> InputError:
        got = json.dumps(self.entries[key], default=str, ensure_ascii=False)
        got = got if len(got) <= SHOWN_CHARS else got[:SHOWN_CHARS] + "..."
        return self.error(f"{self.name(key)} must be {need}; got {got}.")

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.entries:
            if key not in keys:
                raise self.error(f"unknown key {key!r}. {suggest(key, keys, 'keys')}")

    def forbid(self, keys: Collection[str], reason: str) -> None:
        for key in keys:
            if key in self:
                raise self.error(f"{self.name(key)} {reason}.")

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The key's value, as a `kind`. With no default, the key is required."""
        if key not in self and default is None:
            raise self.error(f"{self.name(key)} is missing.")
        try:
            return msgspec.convert(self.entries.get(key, default), kind, str_keys=True)
        except msgspec.ValidationError:
            raise self.wrong(key, typing.get_args(kind)[1].description) from None

    def read(self, record: type[Record], **defaults: Any) -> Record:
        """A dataclass of the table's keys. One with no default, here or there, is required."""
        values = {
            key: self.get(key, kind)
            for key, kind in keys_of(record).items()
            if key in self or not (key in defaults or hasattr(record, key))
        }
        return record(**defaults | values)

    def table(self, key: str, default: Mapping[str, Any] | None = None) -> "Table":
        entries = self.get(key, Annotated[dict, Meta(description="a table")], default)
        return Table(entries, f"{self.where}: {self.name(key)}")

    def tables(self, key: str) -> list["Table"]:
        need = Meta(description=f"tables that are headed [[{key}]], in double brackets")
        if not (values := self.get(key, Annotated[list[dict], need], [])):
            raise self.error(f"there is no [[{key}]] table; add at least one.")
        return [Table(v, f"{self.where}: {key} {i}") for i, v in enumerate(values, 1)]
