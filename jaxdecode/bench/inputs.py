"""Synthetic logits that are shaped like a language model's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdecode.bench.case import Case, Inputs, Rival


class _Kind(NamedTuple):
    """Logits fall with the log of their rank (Zipf's law), and likely tokens have low ids."""

    slope: float
    common: int  # About this many of the first ids are equally likely to rank well.
    scatter: float  # The standard deviation of the log of a rank about that of its id.


# Fitted to the median and the flattest of 32 rows of SmolLM2-135M-Instruct, which have 1.5 and 7.4
# nats, and whose 50 best tokens fall in 37 and 13 groups of 128 ids. Shuffled, they would fill 49.
KINDS = {"peaked": _Kind(2.0, 2000, 1.8), "flat": _Kind(1.02, 300, 1.35)}
# The size of real best logits. It decides how often bfloat16 rounds neighbours into a tie.
_BEST_LOGIT = 24.0
# Ranking a row is slow, so larger batches repeat this many.
_DISTINCT_ROWS = 32


def logits(kind: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Logits of one of the `KINDS`."""
    *batch, vocab = shape
    which = np.arange(np.prod(batch, dtype=int)).reshape(batch) % _DISTINCT_ROWS
    return _distinct_rows(KINDS[kind], vocab).astype(jnp.dtype(dtype))[which]


def each_kind(
    shape: tuple[int, ...], dtype: str, arguments: Callable[[np.ndarray], tuple[Any, ...]]
) -> dict[str, Inputs]:
    """A case's inputs, `arguments(logits)`, on peaked and on flat logits."""

    def make(kind: str) -> tuple[Any, ...]:
        return arguments(logits(kind, shape, dtype))

    return {kind: functools.partial(make, kind) for kind in KINDS}


def reading_once(
    op: str,
    setting: str,
    shape: tuple[int, ...],
    dtype: str,
    fn: Callable[..., Any],
    arguments: Callable[[np.ndarray], tuple[Any, ...]],
    rivals: Sequence[Rival],
) -> Case:
    """The case of an op that must read its logits once, on `each_kind` of them."""
    made, size = each_kind(shape, dtype, arguments), size_in_bytes(shape, dtype)
    return Case(op, setting, shape[0], dtype, fn, made, rivals, bytes_moved=size)


def size_in_bytes(shape: tuple[int, ...], dtype: str) -> int:
    return int(np.prod(shape)) * jnp.dtype(dtype).itemsize


@functools.lru_cache(maxsize=4)
def _distinct_rows(kind: _Kind, vocab: int) -> np.ndarray:
    noise = np.random.default_rng(0).normal(scale=kind.scatter, size=(_DISTINCT_ROWS, vocab))
    best_first = np.argsort(np.log(np.arange(vocab) + kind.common) + noise)
    rows = np.empty(best_first.shape, np.float32)
    np.put_along_axis(rows, best_first, _BEST_LOGIT - kind.slope * np.log1p(np.arange(vocab)), 1)
    return rows
