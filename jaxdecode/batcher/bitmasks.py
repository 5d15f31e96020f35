"""The grammar bitmasks that a caller gives a batcher's step, from the host to the device."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxdecode.batcher.slots import Array
from jaxdecode.core.bitmask import PACKED, check_packed
from jaxdecode.core.checks import Checks
from jaxdecode.sampling.edits import WORD, first_ids


class Bitmasks(NamedTuple):
    """A row per slot, or one such row alone."""

    words: Array  # uint32[ceil(vocab_size / 32)], with every id where none was given.
    given: Array

    @classmethod
    def of_slots(cls, rows: Mapping[int, "Bitmasks"], slots: int, vocab_size: int) -> "Bitmasks":
        words = np.tile(first_ids(vocab_size), (slots, 1))
        table = cls(words, np.zeros(slots, bool))
        for slot, row in rows.items():
            for column, value in zip(table, row, strict=True):
                column[slot] = value
        return table

    @classmethod
    def of_request(cls, name: str, value: object, vocab_size: int) -> "Bitmasks":
        """Checks a caller's words, and copies them, since grammar libraries reuse their buffers."""
        given = _checked(name, value, vocab_size)
        words = np.zeros(-(-vocab_size // WORD), np.uint32)
        words[: given.size] = given[: words.size]
        return cls(words & first_ids(vocab_size), True)


def _checked(name: str, value: object, vocab_size: int) -> np.ndarray:
    check, need = Checks("Batcher.step"), PACKED
    try:
        words = np.asarray(jax.device_get(value))
    except ValueError:
        raise check.type_error(name, "a ragged sequence", need) from None
    if words.size and (words.dtype.kind not in "iu" or words.itemsize < WORD // 8):
        raise check.type_error(name, f"dtype {words.dtype}", need)
    if words.shape not in ((words.size,), (1, words.size)):
        raise check.error(name, f"shape {words.shape}", "one row of words")
    if (wide := words[(words < -(2 ** (WORD - 1))) | (words >= 2**WORD)]).size:
        raise check.error(name, str(wide[0]), need)
    check_packed(check, name, words, vocab_size)
    return words.ravel().astype(np.uint32)
