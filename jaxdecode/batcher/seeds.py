"""The keys of the requests that have no seed of their own."""

import jax
import numpy as np

from jaxdecode.batcher.drafts import next_keys
from jaxdecode.batcher.request import key_data
from jaxdecode.core.checks import Checks

_BLOCK = 256  # Keys are made so many at a time, since each time waits for the device.


class Seeds:
    def __init__(self, seed: int | jax.Array | None) -> None:
        """`seed` is the batcher's."""
        self._check = Checks("Batcher", batch=())
        self._key = None if seed is None else key_data(self._check, seed)
        self._first, self._block = -1, list[np.ndarray]()

    def key_data(self, request_id: int) -> np.ndarray:
        if self._key is None:
            return key_data(self._check, request_id)
        first = request_id % 2**32 // _BLOCK * _BLOCK
        if first != self._first:
            keys = next_keys(*jax.device_put((self._key, np.uint32(first))), _BLOCK)
            self._first, self._block = first, list(jax.device_get(jax.random.key_data(keys)))
        return self._block[request_id % _BLOCK]
