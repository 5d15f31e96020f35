"""Bitmasks on the host: bit `id % 32` of word `id // 32` allows an id."""

from typing import Any

import jax
import numpy as np

from jaxdecode.core.checks import Checks
from jaxdecode.sampling.edits import WORD

PACKED = (
    "int32 or uint32 words, in which bit id % 32 of word id // 32 allows an id. To pack booleans: "
    "np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder='little').view(np.uint32)"
)


def check_packed(check: Checks, name: str, words: Any, size: int) -> None:
    """Refuses a mask that is far too long for `size` tokens, and has only zeros and ones.

    A traced one is judged by its length alone.
    """
    length = words.shape[-1]
    if length <= 2 * -(-size // WORD) and not length == size > 1:
        return
    if isinstance(words, jax.core.Tracer):
        unpacked = 2 * length > size
    else:
        unpacked = bool(np.isin(jax.device_get(words), (0, 1)).all())
    if unpacked:
        raise check.error(name, f"{length} entries for {size} tokens", PACKED)
