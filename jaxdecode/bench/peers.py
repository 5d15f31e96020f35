"""Rivals outside JAX: PyTorch and FlashInfer. Both are optional, and imported on first use.

They read the very buffers that JAX does, through DLPack. Every case has temperature 1, so they are
spared the division. The calls follow FlashInfer 0.7.8.
"""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

Tensor: TypeAlias = Any


def call(fn: Callable[..., Any], copies: Sequence[tuple[Any, ...]]) -> Callable[[], None]:
    """A function that runs `fn` on the next of `copies`, as tensors, and waits for it."""
    torch = importlib.import_module("torch")
    on_gpu = jax.default_backend() == "gpu"

    def to_tensor(x: jax.Array) -> Tensor:
        # The peers draw from PyTorch's own generator.
        return None if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else torch.from_dlpack(x)

    rotation = itertools.cycle(jax.tree.map(to_tensor, list(copies)))

    def run() -> None:
        fn(*next(rotation))
        if on_gpu:
            torch.cuda.synchronize()

    return run


def torch_top_k(x: Tensor, k: int) -> Any:
    return x.topk(k)


def torch_sample_top_k(key: None, logits: Tensor, params: dict[str, Tensor], k: int) -> Tensor:
    return _draw_from_nucleus(logits.topk(k), params["top_p"])


def torch_sample_by_sorting(key: None, logits: Tensor, params: dict[str, Tensor]) -> Tensor:
    """It is spared the mask for top-k."""
    return _draw_from_nucleus(logits.sort(descending=True), params["top_p"])


def _draw_from_nucleus(best: tuple[Tensor, Tensor], top_p: Tensor) -> Tensor:
    """A race of exponentials, as in vLLM, since `multinomial` waits for the host."""
    ranked, tokens = best
    probs = ranked.softmax(-1, dtype=top_p.dtype)
    probs.masked_fill_(probs.cumsum(-1) - probs >= top_p[:, None], 0)
    return tokens.gather(
        -1, probs.div_(probs.new_empty(probs.shape).exponential_()).argmax(-1, True)
    )


def flashinfer_top_k(x: Tensor, k: int) -> Any:
    return importlib.import_module("flashinfer").top_k(x, k, sorted=True)


def beam_top_k(logits: Tensor, beam_scores: Tensor, k: int, select: Callable[..., Any]) -> Any:
    logprobs = logits.log_softmax(-1, dtype=beam_scores.dtype)
    return select(logprobs.add_(beam_scores[..., None]).flatten(1), k)


def flashinfer_cake(key: None, logits: Tensor, params: Any, k: int, p: float) -> Tensor:
    """It takes float32 probabilities, so the softmax is part of its time."""
    cake = importlib.import_module("flashinfer.cake_sampling")
    return cake.top_k_top_p_sampling_from_probs(_sampling().softmax(logits), k, p)


def flashinfer_top_k_top_p(key: None, logits: Tensor, params: Any, k: int, p: float) -> Tensor:
    """Only a Python int for k takes its fast route."""
    return _sampling().top_k_top_p_sampling_from_logits(logits, k, p)


def flashinfer_top_p(key: None, logits: Tensor, params: dict[str, Tensor]) -> Tensor:
    return _sampling().top_p_sampling_from_probs(_sampling().softmax(logits), params["top_p"])


def flashinfer_min_p(key: None, logits: Tensor, params: dict[str, Tensor]) -> Tensor:
    return _sampling().min_p_sampling_from_probs(_sampling().softmax(logits), params["min_p"])


def flashinfer_unfiltered(key: None, logits: Tensor, params: dict[str, Tensor]) -> Tensor:
    return _sampling().sampling_from_logits(logits)


def _sampling() -> Any:
    return importlib.import_module("flashinfer.sampling")
