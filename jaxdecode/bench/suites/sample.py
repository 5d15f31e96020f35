"""The benchmark of `sample`, from its cheapest setting to its slowest."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines, inputs, peers
from jaxdecode.bench.case import Case, Inputs, Rival, Setup
from jaxdecode.core.backend import Implementation
from jaxdecode.core.settings import SAMPLING

TOP_K, TOP_P, MIN_P = 50, 0.9, 0.05
LARGE_K = 1000
# Far more than a kernel's list holds, so top-k and then top-p each search the whole row.
_COSTLY_K = 100_000
# With top-p alone, the key decides whether a flat row is swept again, and how many times.
_TAIL_KEYS = 64


def row_params(shape: tuple[int, ...], **setting: Any) -> dict[str, np.ndarray]:
    """All the sampling settings, one per row, so that they are traced as in a server."""
    return {
        name: np.full(shape, setting.get(name, s.off), np.int32 if s.is_integer else np.float32)
        for name, s in SAMPLING.items()
    }


def sample_inputs(shape: tuple[int, int], dtype: str, **setting: Any) -> dict[str, Inputs]:
    params = row_params(shape[:1], **setting)
    return inputs.each_kind(shape, dtype, lambda logits: (jax.random.key(0), logits, params))


@functools.cache  # One function, so that every setting shares a compiled program.
def sampler(implementation: Implementation) -> Callable[..., jax.Array]:
    def run(key: jax.Array, logits: jax.Array, params: dict[str, Any]) -> jax.Array:
        return jaxdecode.sample(key, logits, **params, implementation=implementation)

    return run


def label(top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> str:
    parts = [f"k={top_k}"] * (top_k > 0) + [f"p={top_p}"] * (top_p < 1)
    return " ".join(parts + [f"min_p={min_p}"] * (min_p > 0)) or "no filter"


def sample(setup: Setup) -> Iterator[Case]:
    ours = sampler(setup.implementation)

    def greedy(key: jax.Array, logits: jax.Array, params: Any) -> jax.Array:
        return jaxdecode.sample(key, logits, temperature=0, implementation=setup.implementation)

    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        shape = (batch, setup.vocab)
        calls = [
            (label(**setting), ours, setting, rivals) for setting, rivals in _settings(setup, dtype)
        ]
        # The first case again, but for one row. On a GPU, a batch takes as long as its slowest.
        costly = {"top_k": np.where(np.arange(batch) == 0, _COSTLY_K, TOP_K), "top_p": TOP_P}
        calls.append((f"one row of k={_COSTLY_K}", ours, costly, []))
        calls.append(("temperature=0, static", greedy, {}, [Rival("argmax", _argmax)]))
        for name, fn, setting, rivals in calls:
            made, size = sample_inputs(shape, dtype, **setting), inputs.size_in_bytes(shape, dtype)
            yield Case("sample", name, batch, dtype, fn, made, rivals, bytes_moved=size)
        flat = {"flat": sample_inputs(shape, dtype, top_p=TOP_P)["flat"]}
        name = f"{label(top_p=TOP_P)}, flat, {_TAIL_KEYS} keys"
        yield Case("sample", name, batch, dtype, ours, flat, rivals=[], keys=_TAIL_KEYS)


def _settings(setup: Setup, dtype: str) -> list[tuple[dict[str, Any], list[Rival]]]:
    def static(k: int) -> list[Rival]:
        k = min(k, setup.vocab)
        torch = Rival("torch.topk, draw", partial(peers.torch_sample_top_k, k=k), peer=True)
        return [Rival("lax.top_k with static k, draw", _static_top_k(k)), torch]

    def flashinfer(fn: Any, name: str = "FlashInfer") -> list[Rival]:
        if setup.platform != "gpu":
            return []
        rival = Rival(name, fn, peer=True)
        if dtype == "float32":
            return [rival]
        # Its softmax first copies narrower logits to float32, which a caller may be spared.
        return [rival, dataclasses.replace(rival, name=f"{name}, on float32", widened=True)]

    def with_top_k(k: int, p: float, *rivals: Rival) -> tuple[dict[str, Any], list[Rival]]:
        cake = partial(peers.flashinfer_cake, k=k, p=p)
        older = partial(peers.flashinfer_top_k_top_p, k=k, p=p)
        return {"top_k": k, "top_p": p}, [
            *rivals,
            *flashinfer(cake, "FlashInfer cake_sampling"),
            *flashinfer(older, "FlashInfer's older route"),
        ]

    sorts = [
        Rival("sort, cumsum, categorical", baselines.sample_by_sorting),
        Rival("torch.sort, cumsum, draw", peers.torch_sample_by_sorting, peer=True),
    ]
    categorical = Rival("categorical", baselines.sample_unfiltered)
    min_p = Rival("max, where, categorical", baselines.sample_min_p)
    return [
        with_top_k(TOP_K, TOP_P, *static(TOP_K), *sorts, Rival("one read", _one_read)),
        with_top_k(LARGE_K, TOP_P, *static(LARGE_K)),
        with_top_k(1, 1.0, Rival("argmax", _argmax)),
        ({"top_p": TOP_P}, [*sorts, *flashinfer(peers.flashinfer_top_p)]),
        ({"min_p": MIN_P}, [min_p, *flashinfer(peers.flashinfer_min_p)]),
        ({}, [categorical, *flashinfer(peers.flashinfer_unfiltered)]),
    ]


@functools.cache
def _static_top_k(k: int) -> Callable[..., jax.Array]:
    return partial(baselines.sample_static_top_k, k=k)


def _argmax(key: jax.Array, logits: jax.Array, params: Any) -> jax.Array:
    return logits.argmax(-1)


def _one_read(key: jax.Array, logits: jax.Array, params: Any) -> jax.Array:
    return baselines.one_read(logits)
