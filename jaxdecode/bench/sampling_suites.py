"""The benchmarks of the ops that turn logits into tokens, with their targets."""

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

TOP_K, TOP_P, MIN_P = 50, 0.9, 0.05
_TOP_LOGPROBS = 5
_DRAFTS = 4
_HISTORY = 1024
_BIASES = 64
_GENERATED = 16


def row_params(shape: tuple[int, ...], **setting: float) -> dict[str, np.ndarray]:
    """All four sampling parameters, one per row, so that they are traced as in a server."""
    values = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | setting
    return {
        name: np.full(shape, value, np.int32 if name == "top_k" else np.float32)
        for name, value in values.items()
    }


def sample_inputs(shape: tuple[int, int], dtype: str, **setting: float) -> dict[str, Inputs]:
    params = row_params(shape[:1], **setting)
    return inputs.each_kind(shape, dtype, lambda logits: (jax.random.key(0), logits, params))


@functools.cache  # One function, so that every setting shares a compiled program.
def sampler(implementation: Any) -> Callable[..., jax.Array]:
    def run(key: jax.Array, logits: jax.Array, params: dict[str, Any]) -> jax.Array:
        return jaxdecode.sample(key, logits, **params, implementation=implementation)

    return run


def sample(setup: Setup) -> Iterator[Case]:
    static_top_k = partial(baselines.sample_static_top_k, k=min(TOP_K, setup.vocab))
    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        shape = (batch, setup.vocab)
        for label, setting, rivals in _sample_settings(setup, batch, static_top_k):
            yield Case(
                "sample",
                label,
                batch,
                dtype,
                sampler(setup.implementation),
                sample_inputs(shape, dtype, **setting),
                rivals,
                bytes_moved=inputs.size_in_bytes(shape, dtype),
            )


def _sample_settings(
    setup: Setup, batch: int, static_top_k: Callable[..., Any]
) -> list[tuple[str, dict[str, float], list[Rival]]]:
    def target(cpu: float, gpu: float, cpu_batches: tuple[int, ...] = (1, 32)) -> float | None:
        return setup.target(cpu=cpu if batch in cpu_batches else None, gpu=gpu)

    def sort(cpu: float) -> Rival:
        return Rival("sort, cumsum, categorical", baselines.sample_by_sorting, target(cpu, 10))

    def flashinfer(fn: Callable[..., Any]) -> list[Rival]:
        rival = Rival("FlashInfer", fn, setup.target(gpu=1.5), peer=True)
        return [rival] if setup.platform == "gpu" else []

    top_k = Rival("lax.top_k with static k, draw", static_top_k, target(2, 2, cpu_batches=(32,)))
    categorical = Rival("categorical", baselines.sample_unfiltered, target(8, 2))
    min_p = Rival("max, where, categorical", baselines.sample_min_p)
    read = Rival("one read", _one_read, cost=setup.target(gpu={64: 2.0, 256: 1.5}.get(batch)))
    return [
        (
            f"k={TOP_K} p={TOP_P}",
            {"top_k": TOP_K, "top_p": TOP_P},
            [sort(100), top_k, *flashinfer(peers.flashinfer_top_k_top_p)],
        ),
        (f"p={TOP_P}", {"top_p": TOP_P}, [sort(50), *flashinfer(peers.flashinfer_top_p)]),
        (f"k={TOP_K}", {"top_k": TOP_K}, [top_k, read]),
        (f"min_p={MIN_P}", {"min_p": MIN_P}, [min_p, read, *flashinfer(peers.flashinfer_min_p)]),
        ("no filter", {}, [categorical, *flashinfer(peers.flashinfer_unfiltered)]),
    ]


def _one_read(key: jax.Array, logits: jax.Array, params: Any) -> jax.Array:
    return baselines.one_read(logits)


def logprobs(setup: Setup) -> Iterator[Case]:
    batch, dtype = setup.one_batch, setup.dtypes[0]
    shape = (batch, setup.vocab)
    params = row_params((batch,), top_k=TOP_K, top_p=TOP_P)
    n = min(_TOP_LOGPROBS, setup.vocab)
    options = {"implementation": setup.implementation}
    yield Case(
        "logprobs",
        f"k={TOP_K} p={TOP_P}",
        batch,
        dtype,
        lambda x, tokens, params: jaxdecode.logprobs(x, tokens, **params, **options),
        inputs.each_kind(shape, dtype, lambda x: (x, x.argmax(-1).astype(np.int32), params)),
        [Rival("sort, cumsum, log_softmax", baselines.logprobs_by_sorting)],
    )
    yield Case(
        "filter_logits",
        f"k={TOP_K} p={TOP_P}",
        batch,
        dtype,
        lambda x, params: jaxdecode.filter_logits(x, **params, **options),
        inputs.each_kind(shape, dtype, lambda x: (x, params)),
        [Rival("sort, cumsum, where", baselines.filter_by_sorting)],
    )
    yield Case(
        "top_logprobs",
        f"n={n}",
        batch,
        dtype,
        partial(jaxdecode.top_logprobs, n=n, **options),
        inputs.each_kind(shape, dtype, lambda x: (x,)),
        [Rival("log_softmax, lax.top_k", partial(baselines.top_logprobs, n=n))],
    )


def penalize(logits: jax.Array, prompt: jax.Array, output: jax.Array) -> jax.Array:
    return jaxdecode.apply_penalties(
        logits, prompt, output, repetition=1.2, frequency=0.1, presence=0.1
    )


def token_ids(batch: int, length: int, vocab: int) -> np.ndarray:
    return np.random.default_rng(length).integers(vocab, size=(batch, length), dtype=np.int32)


def penalties(setup: Setup) -> Iterator[Case]:
    batch, dtype, vocab = max(setup.batches), setup.dtypes[0], setup.vocab
    history = token_ids(batch, _HISTORY, vocab)
    biased = (history[:, :_BIASES], np.ones((batch, _BIASES), np.float32))
    bitmask = token_ids(batch, -(-vocab // 32), 2**31)
    copy = Rival("one copy", lambda logits, *_: baselines.one_copy(logits))

    def case(op: str, label: str, fn: Callable[..., Any], *args: np.ndarray) -> Case:
        def make() -> tuple[Any, ...]:
            return inputs.logits("peaked", (batch, vocab), dtype), *args

        return Case(op, label, batch, dtype, fn, {"peaked": make}, [copy])

    yield case("apply_penalties", f"history={2 * _HISTORY}", penalize, history, history)
    yield case("apply_logit_bias", f"ids={_BIASES}", jaxdecode.apply_logit_bias, *biased)
    yield case("apply_token_mask", "", jaxdecode.apply_token_mask, bitmask)


def generate(setup: Setup) -> Iterator[Case]:
    """The loop's own cost, and that of its logprobs, over the draws that it makes."""
    batch, dtype = setup.one_batch, setup.dtypes[0]

    def free_model(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        # One write in place stops the compiler from moving work on the logits out of the loop.
        logits = logits.at[:, 0].set((tokens % 2).astype(logits.dtype))
        return logits, logits

    def run(key: jax.Array, logits: jax.Array, params: dict[str, Any]) -> Any:
        options = {"max_new_tokens": _GENERATED, "eos_ids": [0], **params}
        result = jaxdecode.generate(
            key, free_model, logits, logits, implementation=setup.implementation, **options
        )
        return result.tokens, result.logprobs

    def draws_alone(key: jax.Array, logits: jax.Array, params: dict[str, Any]) -> jax.Array:
        def step(logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            tokens = sampler(setup.implementation)(key, logits, params)
            return free_model(logits, tokens)[0], tokens

        return jax.lax.scan(step, logits, jax.random.split(key, _GENERATED))[1]

    yield Case(
        "generate",
        f"{_GENERATED} tokens k={TOP_K} p={TOP_P}",
        batch,
        dtype,
        run,
        sample_inputs((batch, setup.vocab), dtype, top_k=TOP_K, top_p=TOP_P),
        [Rival("a scan of sample", draws_alone)],
    )


def draft(setup: Setup) -> Iterator[Case]:
    """Each draft is the target's best token, so that the chain is often accepted to its end."""
    options = {"implementation": setup.implementation}

    def verify(key: jax.Array, logits: jax.Array, drafts: jax.Array, params: Any) -> Any:
        return jaxdecode.verify_draft(key, logits, drafts, **params, **options)

    def sample_all(key: jax.Array, logits: jax.Array, drafts: jax.Array, params: Any) -> Any:
        return jaxdecode.sample(
            key, logits, **{n: p[:, None] for n, p in params.items()}, **options
        )

    def arguments(logits: np.ndarray, setting: dict[str, float]) -> tuple[Any, ...]:
        drafts = logits[:, :-1].argmax(-1).astype(np.int32)
        return jax.random.key(0), logits, drafts, row_params(logits.shape[:1], **setting)

    settings = {f"k={TOP_K} p={TOP_P}": {"top_k": TOP_K, "top_p": TOP_P}, "no filter": {}}
    dtype = setup.dtypes[0]
    for batch, (label, setting) in itertools.product(setup.batches, settings.items()):
        shape = (batch, _DRAFTS + 1, setup.vocab)
        yield Case(
            "verify_draft",
            f"{_DRAFTS} drafts {label}",
            batch,
            dtype,
            verify,
            inputs.each_kind(shape, dtype, partial(arguments, setting=setting)),
            [Rival("sample of the same rows", sample_all, cost=setup.target(cpu=1.5, gpu=1.5))],
            bytes_moved=inputs.size_in_bytes(shape, dtype),
        )
