"""The grammar bitmasks that a caller gives a batcher's step, from the host to the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdecode.core.checks import Checks

_WORD = 32  # Bits.


class Bitmasks(NamedTuple):
    """A row per slot, or one such row alone."""

    words: Any  # uint32[ceil(vocab_size / 32)], all ones where none was given.
    given: Any
    only_eos: Any  # Whether it leaves no way to go on, and so overrides `min_new_tokens`.

    @classmethod
    def of_slots(cls, rows: Mapping[int, "Bitmasks"], slots: int, vocab_size: int) -> "Bitmasks":
        words = np.full((slots, -(-vocab_size // _WORD)), 2**_WORD - 1, np.uint32)
        table = cls(words, np.zeros(slots, bool), np.zeros(slots, bool))
        for slot, row in rows.items():
            for column, value in zip(table, row, strict=True):
                column[slot] = value
        return table

    @classmethod
    def of_request(cls, name: str, value: Any, eos_ids: np.ndarray, vocab_size: int) -> "Bitmasks":
        """Checks a caller's words, and copies them, since grammar libraries reuse their buffers."""
        given = _checked(name, value)
        words = np.zeros(-(-vocab_size // _WORD), np.uint32)
        words[: given.size] = given[: words.size]
        words[-1] &= (2**_WORD - 1) >> (-vocab_size % _WORD)
        ends = np.unique(eos_ids[eos_ids < vocab_size])
        allowed_ends = (words[ends // _WORD] >> ends % _WORD & 1).sum()
        return cls(words, True, allowed_ends == np.bitwise_count(words).sum())


def _checked(name: str, value: Any) -> np.ndarray:
    check, need = Checks("Batcher.step"), "int32 or uint32 words, with a bit for each id"
    try:
        words = np.asarray(jax.device_get(value))
    except ValueError:
        raise check.type_error(name, "a ragged sequence", need) from None
    if words.size and (words.dtype.kind not in "iu" or words.itemsize < _WORD // 8):
        raise check.type_error(name, f"dtype {words.dtype}", need)
    if words.shape not in ((words.size,), (1, words.size)):
        raise check.error(name, f"shape {words.shape}", "one row of words")
    if (wide := words[(words < -(2 ** (_WORD - 1))) | (words >= 2**_WORD)]).size:
        raise check.error(name, str(wide[0]), need)
    return words.ravel().astype(np.uint32)
