"""The benchmarks of the ops around `sample`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines, inputs
from jaxdecode.bench.case import Case, Choice, Rival, Setup
from jaxdecode.bench.suites.sample import (
    LARGE_K,
    TOP_K,
    TOP_P,
    label,
    row_params,
    sample_inputs,
    sampler,
)

_TOP_LOGPROBS = 5
_DRAFTS = 4
_HISTORY = 1024
_BIASES = 64
_GENERATED = 16


def logprobs(setup: Setup) -> Iterator[Case]:
    batch, dtype = setup.one_batch, setup.dtypes[0]
    shape = (batch, setup.vocab)
    params = row_params((batch,), top_k=TOP_K, top_p=TOP_P)
    n = min(_TOP_LOGPROBS, setup.vocab)
    options = Choice(implementation=setup.implementation)

    def score(x: jax.Array, tokens: jax.Array, params: Any) -> jax.Array:
        return jaxdecode.logprobs(x, tokens, **params, **options)

    def arguments(x: np.ndarray, setting: dict[str, Any]) -> tuple[Any, ...]:
        return x, x.argmax(-1).astype(np.int32), row_params((len(x),), **setting)

    def draw(x: jax.Array, tokens: jax.Array, params: Any) -> jax.Array:
        return jaxdecode.sample(jax.random.key(0), x, **params, **options)

    for k in (TOP_K, LARGE_K, 0):
        setting: dict[str, Any] = {"top_k": k, "top_p": TOP_P}
        made = inputs.each_kind(shape, dtype, partial(arguments, setting=setting))
        rivals = [Rival("sort, cumsum, log_softmax", baselines.logprobs_by_sorting)]
        yield Case("logprobs", label(**setting), batch, dtype, score, made, rivals)
    rows, nucleus = max(setup.batches), {"top_p": TOP_P}
    made = inputs.each_kind((rows, setup.vocab), dtype, partial(arguments, setting=nucleus))
    rivals = [Rival("sample", draw)]
    yield Case("logprobs", f"p={TOP_P}, beside sample", rows, dtype, score, made, rivals)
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


def free_model(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    # One write in place stops the compiler from moving work on the logits out of the loop.
    logits = logits.at[:, 0].set((tokens % 2).astype(logits.dtype))
    return logits, logits


def generate(setup: Setup) -> Iterator[Case]:
    """The loop's own cost, and that of its logprobs, over the draws that it makes."""
    batch, dtype = setup.one_batch, setup.dtypes[0]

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
    options = Choice(implementation=setup.implementation)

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
    for batch, (name, setting) in itertools.product(setup.batches, settings.items()):
        shape = (batch, _DRAFTS + 1, setup.vocab)
        yield Case(
            "verify_draft",
            f"{_DRAFTS} drafts {name}",
            batch,
            dtype,
            verify,
            inputs.each_kind(shape, dtype, partial(arguments, setting=setting)),
            [Rival("sample of the same rows", sample_all)],
            bytes_moved=inputs.size_in_bytes(shape, dtype),
        )
