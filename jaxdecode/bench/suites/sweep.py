"""Each op against its plain form in stock JAX, from a few long rows to many short ones."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines, inputs
from jaxdecode.bench.case import Case, Choice, Rival, Setup
from jaxdecode.bench.suites.sample import MIN_P, TOP_K, TOP_P, row_params
from jaxdecode.bench.suites.sampling import penalize, token_ids

_LOGITS = 1 << 17  # In a batch of short rows.
_SHORT_ROWS = (1000, 128, 64, 6)
_EAGER_VOCAB = 32000
_HISTORY = 256


class _Given(NamedTuple):
    """All that any op takes besides its logits. A compiled call drops what it does not read."""

    key: jax.Array
    tokens: Any
    history: Any
    bitmask: Any
    params: dict[str, Any]


_Op = Callable[[jax.Array, _Given], Any]


def _gradient(op: _Op) -> _Op:
    return jax.grad(lambda x, given: op(x, given).sum())


def _ops(vocab: int, how: Choice) -> dict[str, tuple[_Op, _Op]]:
    """By name: the library's call, and stock JAX's."""
    k, n = min(TOP_K, vocab // 8 + 2), min(5, vocab)
    ops: dict[str, tuple[_Op, _Op]] = {
        "sample": (
            lambda x, g: jaxdecode.sample(g.key, x, **how),
            lambda x, g: jax.random.categorical(g.key, x.astype(jnp.float32)),
        ),
        "sample, top-k and top-p": (
            lambda x, g: jaxdecode.sample(g.key, x, top_k=k, top_p=TOP_P, **how),
            lambda x, g: baselines.sample_static_top_k(g.key, x, g.params, k),
        ),
        "sample, greedy": (
            lambda x, g: jaxdecode.sample(g.key, x, temperature=0, **how),
            lambda x, g: x.argmax(-1),
        ),
        "next_token": (
            lambda x, g: jaxdecode.next_token(g.key, x, **how),
            lambda x, g: baselines.logprob(x, jax.random.categorical(g.key, x.astype(jnp.float32))),
        ),
        "top_k": (lambda x, g: jaxdecode.top_k(x, k, **how), lambda x, g: baselines.top_k(x, k)),
        "top_logprobs": (
            lambda x, g: jaxdecode.top_logprobs(x, n, **how),
            lambda x, g: baselines.top_logprobs(x, n),
        ),
        "logprobs": (
            lambda x, g: jaxdecode.logprobs(x, g.tokens, **how),
            lambda x, g: baselines.logprob(x, g.tokens),
        ),
        "entropy": (lambda x, g: jaxdecode.entropy(x, **how), lambda x, g: baselines.entropy(x)),
        "filter_logits, top-p": (
            lambda x, g: jaxdecode.filter_logits(x, top_p=TOP_P, **how),
            lambda x, g: baselines.filter_by_sorting(x, g.params),
        ),
        "min_p_filter": (
            lambda x, g: jaxdecode.min_p_filter(x, g.params["min_p"], **how),
            lambda x, g: baselines.min_p_filter(x, g.params["min_p"]),
        ),
        "beam_top_k, one beam": (
            lambda x, g: jaxdecode.beam_top_k(x[:, None], g.params["min_p"][:, None], k, **how),
            lambda x, g: baselines.beam_top_k(x[:, None], g.params["min_p"][:, None], k),
        ),
        "apply_penalties": (
            lambda x, g: penalize(x, g.history, g.history),
            lambda x, g: baselines.penalize(x, g.history, g.history),
        ),
        "apply_logit_bias": (
            lambda x, g: jaxdecode.apply_logit_bias(x, g.history[:, :n], 1.0),
            lambda x, g: baselines.add_at(x.astype(jnp.float32), g.history[:, :n]),
        ),
        "apply_token_mask": (
            lambda x, g: jaxdecode.apply_token_mask(x, g.bitmask),
            lambda x, g: baselines.token_mask(x, g.bitmask),
        ),
    }
    for name in ("logprobs", "entropy"):
        ops[f"{name}, gradient"] = _gradient(ops[name][0]), _gradient(ops[name][1])
    return ops


def _arguments(x: np.ndarray) -> tuple[np.ndarray, _Given]:
    rows, vocab = x.shape
    history = token_ids(rows, min(_HISTORY, vocab), vocab)
    bitmask = token_ids(rows, -(-vocab // 32), 2**31)
    params = row_params((rows,), top_p=TOP_P, min_p=MIN_P)
    return x, _Given(jax.random.key(0), history[:, 0], history, bitmask, params)


def sweep(setup: Setup) -> Iterator[Case]:
    how, scale = Choice(implementation=setup.implementation), min(_LOGITS, setup.vocab)
    shapes = [(batch, setup.vocab) for batch in setup.batches]
    shapes += [(scale // vocab + 1, vocab) for vocab in _SHORT_ROWS]
    for dtype, (rows, vocab) in itertools.product(setup.dtypes, shapes):
        made = inputs.each_kind((rows, vocab), dtype, _arguments)
        for name, (ours, stock) in _ops(vocab, how).items():
            rivals = [Rival("stock JAX", stock)]
            yield Case(name, f"V={vocab}", rows, dtype, ours, made, rivals, warm=True)

    vocab, dtype = min(_EAGER_VOCAB, setup.vocab), setup.dtypes[0]
    made, ops = inputs.each_kind((1, vocab), dtype, _arguments), _ops(vocab, how)
    eager = partial(Case, setting=f"V={vocab}, eager", batch=1, dtype=dtype, inputs=made)
    for name in ("sample, top-k and top-p", "next_token", "logprobs"):
        ours = ops[name][0]
        yield eager(name, fn=ours, rivals=[Rival("under jit", ours)], warm=True, eager=True)


def only(*words: str) -> Callable[[Setup], Iterator[Case]]:
    """The part of the sweep for the ops whose names have one of `words`."""
    return lambda setup: (case for case in sweep(setup) if any(w in case.op for w in words))
