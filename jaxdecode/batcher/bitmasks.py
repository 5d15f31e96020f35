"""The grammar bitmasks that a caller gives a batcher's step, from the host to the device."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxdecode.core.bitmask import PACKED, check_packed
from jaxdecode.core.checks import Checks
from jaxdecode.sampling.edits import WORD, first_ids


def of_slots(rows: Mapping[int, np.ndarray], slots: int, vocab_size: int) -> np.ndarray:
    """uint32[slots, ceil(vocab_size / 32)], with every id in a slot that has no mask."""
    words = np.tile(first_ids(vocab_size), (slots, 1))
    for slot, row in rows.items():
        words[slot] = row
    return words


def of_request(name: str, value: object, vocab_size: int) -> np.ndarray:
    """Checks a caller's words, and copies them, since grammar libraries reuse their buffers."""
    given = _checked(name, value, vocab_size)
    words = np.zeros(-(-vocab_size // WORD), np.uint32)
    words[: given.size] = given[: words.size]
    return words & first_ids(vocab_size)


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
