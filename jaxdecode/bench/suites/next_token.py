"""The benchmarks of the whole step, and of its replay by a trainer."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines, inputs
from jaxdecode.bench.case import Case, Choice, Rival, Setup
from jaxdecode.bench.suites.sample import TOP_K, TOP_P, row_params
from jaxdecode.bench.suites.sampling import token_ids

_TOP_N, _BIASES, _PROMPT, _OUTPUT, _KEPT = 5, 16, 2048, 512, 64


def every_edit(batch: int, vocab: int) -> dict[str, np.ndarray]:
    """A bitmask that bans about half of the tokens, biases, and all three penalties."""
    words = np.random.default_rng(0).integers(2**32, size=(batch, -(-vocab // 32)), dtype=np.uint32)
    return {
        "bitmask": words | 1,
        "bias_ids": token_ids(batch, _BIASES, vocab),
        "bias": np.ones((batch, _BIASES), np.float32),
        "prompt_tokens": token_ids(batch, _PROMPT, vocab),
        "output_tokens": token_ids(batch, _OUTPUT, vocab),
        "repetition": np.full(batch, 1.2, np.float32),
        "frequency": np.full(batch, 0.1, np.float32),
        "presence": np.full(batch, 0.1, np.float32),
    }


def next_token(setup: Setup) -> Iterator[Case]:
    n, how = min(_TOP_N, setup.vocab), Choice(implementation=setup.implementation)

    def fused(key: jax.Array, x: jax.Array, params: Any, edits: Any, **asked: Any) -> Any:
        return jaxdecode.next_token(key, x, **params, **edits, top_n=n, **asked, **how)

    def draw_alone(key: jax.Array, x: jax.Array, params: Any, edits: Any) -> jax.Array:
        return jaxdecode.sample(key, x, **params, **how)

    def separate(key: jax.Array, x: jax.Array, params: Any, edits: Any) -> Any:
        x = jaxdecode.apply_logit_bias(x, edits["bias_ids"], edits["bias"])
        amounts = {name: edits[name] for name in ("repetition", "frequency", "presence")}
        x = jaxdecode.apply_penalties(x, edits["prompt_tokens"], edits["output_tokens"], **amounts)
        x = jaxdecode.apply_token_mask(x, edits["bitmask"])
        tokens, options = jaxdecode.sample(key, x, **params, **how), {**params, **how}
        scores = jaxdecode.logprobs(x, tokens, **options)
        return tokens, scores, jaxdecode.top_logprobs(x, n, **options)

    def arguments(x: np.ndarray, edited: bool, k: int) -> tuple[Any, ...]:
        params = row_params(x.shape[:1], top_k=k, top_p=TOP_P)
        return jax.random.key(0), x, params, every_edit(*x.shape) if edited else {}

    raw, keeping = partial(fused, report="raw"), partial(fused, max_kept=_KEPT)
    for dtype, batch in itertools.product(setup.dtypes, setup.batches):
        plain = [Rival("sample", draw_alone)]
        both = [*plain, Rival("the separate ops", separate)]
        for name, fn, edited, k, rivals in (
            ("no edit", fused, False, TOP_K, plain),
            ("every edit", fused, True, TOP_K, both),
            ("every edit, raw", raw, True, TOP_K, plain),
            (f"p={TOP_P} max_kept={_KEPT}", keeping, False, 0, plain),
        ):
            shape, make = (batch, setup.vocab), partial(arguments, edited=edited, k=k)
            yield inputs.reading_once("next_token", name, shape, dtype, fn, make, rivals)


def replay(setup: Setup) -> Iterator[Case]:
    """A trainer's objective: each token's logprob plus the entropy, and its gradient."""
    batch, dtype, how = max(setup.batches), setup.dtypes[0], setup.implementation

    def objective(x: jax.Array, tokens: jax.Array, kept: jax.Array | None) -> jax.Array:
        scores = jaxdecode.logprobs(x, tokens, kept=kept, implementation=how)
        return (scores + jaxdecode.entropy(x, kept=kept, implementation=how)).sum()

    def arguments(x: np.ndarray, replays: bool) -> tuple[Any, ...]:
        kept = token_ids(batch, _KEPT, setup.vocab)
        return x, kept[:, 0], kept if replays else None

    for name, transform, replays in (
        (f"{_KEPT} kept", lambda f: f, True),
        (f"{_KEPT} kept, gradient", jax.value_and_grad, True),
        ("no filter, gradient", jax.value_and_grad, False),
    ):
        made = inputs.each_kind((batch, setup.vocab), dtype, partial(arguments, replays=replays))
        stock = Rival("log_softmax of every token", transform(baselines.logprob_plus_entropy))
        yield Case("logprobs + entropy", name, batch, dtype, transform(objective), made, [stock])
