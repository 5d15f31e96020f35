"""Synthetic logits that are shaped like a language model's."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdecode.bench.case import Inputs

# A model's logits fall with the log of their rank (Zipf's law). At V = 49152 these slopes give
# 1.6 and 7.3 nats. In 32 rows of SmolLM2-135M-Instruct the median was 1.5 and the flattest 7.4.
SLOPES = {"peaked": 2.0, "flat": 1.02}
# The size of real best logits. It decides how often bfloat16 rounds neighbours into a tie.
_BEST_LOGIT = 24.0
# Shuffling a row is slow, so larger batches repeat this many.
_DISTINCT_ROWS = 32


def logits(kind: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Logits of a kind in `SLOPES`, with the best tokens scattered over each row."""
    *batch, vocab = shape
    rows = _BEST_LOGIT - np.float32(SLOPES[kind]) * _shuffled_log_ranks(vocab)
    which = np.arange(np.prod(batch, dtype=int)).reshape(batch) % _DISTINCT_ROWS
    return rows.astype(jnp.dtype(dtype))[which]


def each_kind(
    shape: tuple[int, ...], dtype: str, arguments: Callable[[np.ndarray], tuple[Any, ...]]
) -> dict[str, Inputs]:
    """A case's inputs, `arguments(logits)`, on peaked and on flat logits."""

    def make(kind: str) -> tuple[Any, ...]:
        return arguments(logits(kind, shape, dtype))

    return {kind: functools.partial(make, kind) for kind in SLOPES}


def size_in_bytes(shape: tuple[int, ...], dtype: str) -> int:
    return int(np.prod(shape)) * jnp.dtype(dtype).itemsize


@functools.lru_cache(maxsize=2)
def _shuffled_log_ranks(vocab: int) -> np.ndarray:
    log_ranks = np.log(np.arange(1, vocab + 1, dtype=np.float32))
    return np.random.default_rng(0).permuted(np.tile(log_ranks, (_DISTINCT_ROWS, 1)), axis=1)
