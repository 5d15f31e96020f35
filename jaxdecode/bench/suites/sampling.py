"""What `generate` and `verify_draft` add to the draws that they make."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.case import Case, Choice, Rival, Setup
from jaxdecode.bench.suites.sample import (
    TOP_K,
    TOP_P,
    label,
    row_params,
    sample_inputs,
    sampler,
)

_DRAFTS = 4
_GENERATED = 16
_STOP_TEXTS = [f"</tool_call_{n}>" for n in range(8)]


def penalize(logits: jax.Array, prompt: jax.Array, output: jax.Array) -> jax.Array:
    return jaxdecode.apply_penalties(
        logits, prompt, output, repetition=1.2, frequency=0.1, presence=0.1
    )


def token_ids(batch: int, length: int, vocab: int) -> np.ndarray:
    return np.random.default_rng(length).integers(vocab, size=(batch, length), dtype=np.int32)


def free_model(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    # One write in place stops the compiler from moving work on the logits out of the loop.
    logits = logits.at[:, 0].set((tokens % 2).astype(logits.dtype))
    return logits, logits


def generate(setup: Setup) -> Iterator[Case]:
    """What the loop and its logprobs add to its draws, and what stops on text add to that."""
    batch, dtype = max(setup.batches), setup.dtypes[0]

    def run(key: jax.Array, logits: jax.Array, params: dict[str, Any], **stops: Any) -> Any:
        options = {"max_new_tokens": _GENERATED, "eos_ids": [0], **params, **stops}
        result = jaxdecode.generate(
            key, free_model, logits, logits, implementation=setup.implementation, **options
        )
        return result.tokens, result.logprobs

    def draws_alone(key: jax.Array, logits: jax.Array, params: dict[str, Any]) -> jax.Array:
        def step(logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            tokens = sampler(setup.implementation)(key, logits, params)
            return free_model(logits, tokens)[0], tokens

        return jax.lax.scan(step, logits, jax.random.split(key, _GENERATED))[1]

    made = sample_inputs((batch, setup.vocab), dtype, top_k=TOP_K, top_p=TOP_P)
    name = f"{_GENERATED} tokens k={TOP_K} p={TOP_P}"
    yield Case("generate", name, batch, dtype, run, made, [Rival("a scan of sample", draws_alone)])
    vocabulary = jaxdecode.Vocabulary(f" {token}".encode() for token in range(setup.vocab))
    stopped = partial(run, stop=_STOP_TEXTS, vocabulary=vocabulary)
    name = f"{name}, {len(_STOP_TEXTS)} stop texts"
    yield Case("generate", name, batch, dtype, stopped, made, [Rival("no stop", run)])


def draft(setup: Setup) -> Iterator[Case]:
    """Each draft is the target's best token, so that the chain is often accepted to its end."""
    options = Choice(implementation=setup.implementation)

    def verify(key: jax.Array, logits: jax.Array, drafts: Any, params: Any) -> Any:
        return jaxdecode.verify_draft(key, logits, *drafts, **params, **options)

    def sample_all(key: jax.Array, logits: jax.Array, drafts: Any, params: Any) -> Any:
        return jaxdecode.sample(
            key, logits, **{n: p[:, None] for n, p in params.items()}, **options
        )

    def arguments(logits: np.ndarray, drawn: bool, **setting: float) -> tuple[Any, ...]:
        probs = jax.nn.softmax(logits[:, :-1].astype(np.float32)) if drawn else None
        drafts = logits[:, :-1].argmax(-1).astype(np.int32), probs
        return jax.random.key(0), logits, drafts, row_params(logits.shape[:1], **setting)

    settings: list[dict[str, Any]] = [{"top_k": TOP_K, "top_p": TOP_P}, {}]
    dtype, rivals = setup.dtypes[0], [Rival("sample of the same rows", sample_all)]
    for batch, setting, drawn in itertools.product(setup.batches, settings, (False, True)):
        shape = (batch, _DRAFTS + 1, setup.vocab)
        name = f"{_DRAFTS} drafts {label(**setting)}" + ", draft_probs" * drawn
        make = partial(arguments, drawn=drawn, **setting)
        yield inputs.reading_once("verify_draft", name, shape, dtype, verify, make, rivals)
