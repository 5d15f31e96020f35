"""How a keyword is declared. Checks, signatures and a batcher's slots all follow from that."""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax
import numpy as np

_LARGEST = float(np.finfo(np.float32).max)


class Kind(enum.Enum):
    INTEGER = enum.auto()
    REAL = enum.auto()  # Finite.
    TOKEN = enum.auto()  # An id that may be forced, so it must be in the vocabulary. -1 is none.
    IDS = enum.auto()  # Ids to match or ban, padded with -1. One outside the vocabulary is ignored.


class Size(NamedTuple):
    """A keyword of `Batcher` that sizes a list."""

    name: str
    default: int
    doc: str


@dataclasses.dataclass(frozen=True)
class Keyword:
    """What one row's value may be.

    Attributes:
        kind: Of its entries.
        doc: For the API reference, unless a docstring spells the keyword out.
        off: A number's default. A list or a token is left out by default, and is padded with -1.
        low: The least valid number.
        high: The greatest.
        axes: The names of a list's axes, such as "words length".
        room: For each axis, the argument of `Batcher` that sizes it in a slot.
        switch: Whether to give it, with a value that is not off, turns its rule on.
        needs: A keyword that must then be given too.
    """

    kind: Kind
    doc: str = ""
    _: dataclasses.KW_ONLY
    off: float = -1
    low: float = -math.inf
    high: float = math.inf
    axes: str = ""
    room: tuple[Size, ...] = ()
    switch: bool = False
    needs: str | None = None

    @property
    def rank(self) -> int:
        return len(self.axes.split())

    @property
    def default(self) -> float | None:
        return None if self.rank or self.kind is Kind.TOKEN else self.off

    @property
    def is_integer(self) -> bool:
        return self.kind is not Kind.REAL

    def bounds(self, vocab_size: float = math.inf) -> tuple[float, float]:
        return (-1, vocab_size - 1) if self.kind is Kind.TOKEN else (self.low, self.high)

    def is_off(self, value: object) -> bool:
        """Whether it is known to be, without reading an array."""
        is_empty = isinstance(value, tuple | list) and not value
        return value is None or (is_empty if self.rank else is_literal(value, self.off))

    def is_valid(self, array: jax.Array, vocab_size: float = math.inf) -> jax.Array:
        """For each row. A traced value has had no other check."""
        low, high = self.bounds(vocab_size)
        largest = np.iinfo(np.int32).max if self.is_integer else _LARGEST
        valid = (array >= max(low, -largest)) & (array <= min(high, largest))
        return valid.all(tuple(range(-self.rank, 0))) if self.rank else valid

    def field(self) -> Any:
        """A traced field, which is None when it is known to be off."""
        return dataclasses.field(default=None, metadata={"keyword": self})


def is_literal(value: Any, number: float) -> bool:
    """NumPy's scalars are arrays, although its float64 is a subclass of float."""
    return type(value) in (int, type(number)) and value == number


def flag(*reorders: str) -> Any:
    """A static field. It swaps the order of the settings named, so it needs them all to be on."""
    return dataclasses.field(default=False, metadata={"static": True, "reorders": reorders})


def declared(record: Any, kind: str) -> dict[str, Any]:
    """The `"keyword"` of each traced field of `record`, or what each flag `"reorders"`."""
    return {f.name: f.metadata[kind] for f in dataclasses.fields(record) if kind in f.metadata}


def in_range(record: Any) -> jax.Array | bool:
    """Whether every traced float is valid. No integer setting is invalid."""
    valid: jax.Array | bool = True
    for name, keyword in declared(record, "keyword").items():
        if (value := getattr(record, name)) is not None and not keyword.is_integer:
            valid &= keyword.is_valid(value)
    return valid
