"""How a constraint declares a keyword. Checks, signatures, slots and config keys follow from it."""

import dataclasses
import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.settings import is_literal
from jaxdecode.rules.room import Size


class Kind(enum.Enum):
    INTEGER = enum.auto()
    REAL = enum.auto()  # Finite.
    TOKEN = enum.auto()  # An id that may be forced, so it must be in the vocabulary. -1 is none.
    IDS = enum.auto()  # Ids to match or ban, padded with -1. One outside the vocabulary is ignored.


@dataclasses.dataclass(frozen=True)
class Keyword:
    """What one row's value may be.

    Attributes:
        doc: For the API reference and the command's help.
        kind: Of its entries.
        off: A number's default. A list or a token is left out by default, and is padded with -1.
        low: The least valid number.
        high: The greatest.
        axes: The names of a list's axes, such as "words length".
        room: For each axis, the argument of `Batcher` that sizes it in a slot.
        switch: Whether to give it, with a value that is not off, turns the constraint on.
        needs: A keyword that must then be given too.
    """

    doc: str
    kind: Kind
    _: dataclasses.KW_ONLY
    off: float = -1
    low: float = -1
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
    def dtype(self) -> type:
        return np.float32 if self.kind is Kind.REAL else np.int32

    def is_off(self, value: object) -> bool:
        """Whether it is known to be, without reading an array."""
        is_empty = isinstance(value, tuple | list) and not value
        return value is None or (is_empty if self.rank else is_literal(value, self.off))

    def checked(self, check: Checks, name: str, value: ArrayLike | None) -> jax.Array:
        """As an array, whose batch axes broadcast to those that `check` has seen."""
        shape, high = f"... {self.axes}", self._high(check.sizes["V"])
        if self.rank:
            return check.sequences(name, () if value is None else value, shape, high=high)
        convert = check.reals if self.kind is Kind.REAL else check.ints
        return convert(name, self.off if value is None else value, shape, low=self.low, high=high)

    def is_valid(self, array: jax.Array, vocab_size: int) -> jax.Array | bool:
        """For each row. A traced value has had no other check."""
        if self.kind is Kind.IDS:
            return True
        largest = jnp.finfo(jnp.float32).max if self.kind is Kind.REAL else np.iinfo(np.int32).max
        valid = (array >= self.low) & (array <= min(self._high(vocab_size), largest))
        return valid.all(tuple(range(-self.rank, 0)))

    def field(self) -> Any:
        """For a constraint's dataclass."""
        return dataclasses.field(metadata={"keyword": self})

    def _high(self, vocab_size: int) -> float:
        return vocab_size - 1 if self.kind is Kind.TOKEN else self.high
