"""The bytes that a model and its requests take, and those that the device has."""

import math
import os
import sys

import jax
import jax.numpy as jnp

from jaxdecode.demo.models.llama import Llama

_LOGIT_COPIES = 3  # Of a beam's float32 logits: as they come, as logprobs, and constrained.


def of_device() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return stats.get("bytes_limit", sys.maxsize)
    if os.name != "posix":
        return sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def of_weights(llama: Llama, dtype: str) -> int:
    return sum(map(math.prod, llama.weight_shapes().values())) * jnp.dtype(dtype).itemsize


def of_request(llama: Llama, dtype: str, length: int, beams: int) -> int:
    """With a cache of `length` tokens. A search holds its prompt's, and two for each beam."""
    per_token = 2 * llama.num_hidden_layers * llama.num_key_value_heads * llama.head_dim
    cache = length * per_token * jnp.dtype(dtype).itemsize
    return cache + beams * (2 * cache + _LOGIT_COPIES * 4 * llama.vocab_size)
