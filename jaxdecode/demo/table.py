"""Typed reading of a TOML table or a JSON object, with errors that name the key."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, Self

from jaxdecode.demo.errors import InputError, suggest

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38
SHOWN_CHARS = 60  # Of a wrong value, so that its error stays on one line.
MAX_DEPTH = 64
MAX_DIGITS = 100
PAST_LIMITS = f"values may nest {MAX_DEPTH} deep, and integers may have {MAX_DIGITS} digits."


class Table:
    """The entries of one table. A getter without a default requires its key."""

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

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self and default is None:
            raise self.error(f"{self.name(key)} is missing.")
        return self.entries.get(key, default)

    def integer(
        self, key: str, default: int | None = None, *, low: int = 1, high: int = INT32_MAX
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self.wrong(key, f"an integer from {low} to {high}")
        return value

    def number(
        self,
        key: str,
        default: float | None = None,
        *,
        low: float = -math.inf,
        high: float = math.inf,
    ) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not abs(value) <= FLOAT32_MAX:
            raise self.wrong(key, "a finite number")
        if not low <= value <= high:
            raise self.wrong(
                key, f"from {low} to {high}" if high < math.inf else f"at least {low:g}"
            )
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def string(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            raise self.wrong(key, "one of " + ", ".join(map(json.dumps, options)))
        return value

    def strings(self, key: str) -> tuple[str, ...]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(v, str) and v for v in values):
            raise self.wrong(key, 'a list of non-empty strings, like ["a", "b"]')
        return tuple(values)

    def token_ids(self, key: str, *, low: int = 0) -> tuple[int, ...]:
        if not _are_ids(values := self.get(key, []), low):
            raise self.wrong(key, "a list of token ids, like [1, 2]")
        return tuple(values)

    def token_lists(self, key: str) -> tuple[tuple[int, ...], ...]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(_are_ids(ids, low=-1) for ids in values):
            raise self.wrong(key, "a list of lists of token ids, like [[1], [2, 3]]")
        return tuple(map(tuple, values))

    def table(self, key: str, default: Mapping[str, Any] | None = None) -> "Table":
        value = self.get(key, default)
        if not isinstance(value, dict):
            raise self.wrong(key, "a table")
        return Table(value, f"{self.where}: {self.name(key)}")

    def tables(self, key: str) -> list["Table"]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(v, dict) for v in values):
            raise self.error(f"write each {key} as a table headed [[{key}]], in double brackets.")
        if not values:
            raise self.error(f"there is no [[{key}]] table; add at least one.")
        return [Table(v, f"{self.where}: {key} {i}") for i, v in enumerate(values, 1)]


def _are_ids(values: Any, low: int) -> bool:
    return isinstance(values, list) and all(
        type(v) is int and low <= v <= INT32_MAX for v in values
    )
