"""Each op and its gradient against stock JAX, from a few long rows to many short ones.

Then each function that a Python loop might call, eagerly against its own time under `jit`.
"""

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
from jaxdecode.bench.suites.sampling import free_model, penalize, token_ids

_LOGITS = 1 << 17  # In a batch of short rows.
_SHORT_ROWS = (1000, 128, 64, 23, 6)
_EAGER_VOCAB = 32000
_HISTORY = 256


class _Given(NamedTuple):
    """All that any op takes besides its logits. A compiled call drops what it does not read."""

    key: jax.Array
    tokens: Any
    history: Any
    words: Any
    bitmask: Any
    lens: Any
    hidden: Any
    params: dict[str, Any]


_Op = Callable[[jax.Array, _Given], Any]


def _gradient(op: _Op) -> _Op:
    """Of its first float result, which is also the cotangent, so that XLA can fold nothing."""

    def pull_back(x: jax.Array, given: _Given) -> Any:
        def first(x: jax.Array) -> jax.Array:
            return next(y for y in jax.tree.leaves(op(x, given)) if y.dtype != jnp.int32)

        y, backward = jax.vjp(first, x)
        return backward(y)

    return pull_back


def _ops(vocab: int, how: Choice) -> dict[str, tuple[_Op, _Op]]:
    """By name: the library's call, and stock JAX's."""
    k, n = min(TOP_K, vocab // 8 + 2), min(5, vocab)
    return {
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
        "apply_no_repeat_ngram": (
            lambda x, g: jaxdecode.apply_no_repeat_ngram(x, g.history, 2),
            lambda x, g: baselines.ban_after(x, g.history, baselines.bigrams(g.history)),
        ),
        "apply_bad_words": (
            lambda x, g: jaxdecode.apply_bad_words(x, g.history, g.words),
            lambda x, g: baselines.ban_after(x, g.history, g.words[None]),
        ),
        "remove_padding": (
            lambda x, g: jaxdecode.remove_padding(x, g.tokens, **how).values,
            lambda x, g: baselines.remove_padding(x, g.tokens),
        ),
        "restore_padding": (
            lambda x, g: jaxdecode.restore_padding(x, g.lens, max_len=2, **how),
            lambda x, g: baselines.restore_padding(x, g.lens, 2),
        ),
        "rebuild_padding": (
            lambda x, g: jaxdecode.rebuild_padding(x, g.lens, **how),
            lambda x, g: baselines.rebuild_padding(x, g.lens),
        ),
    }


def _others(vocab: int, how: Choice) -> dict[str, _Op]:
    """The functions that stock JAX has no short form of. Other suites time them at scale."""
    automaton = jaxdecode.Automaton.from_sequences(token_ids(_HISTORY, 3, vocab), vocab_size=vocab)
    beams = partial(jaxdecode.beam_init, 1, num_beams=1, max_new_tokens=_HISTORY)
    started, step = beams(), jax.jit(free_model)
    head, chain = jnp.ones((1, vocab)), jnp.zeros((1, 3, vocab))
    return {
        "verify_draft": lambda x, g: jaxdecode.verify_draft(g.key, chain, g.words[0], **how),
        "propose_draft": lambda x, g: jaxdecode.propose_draft(g.history, max_draft=4),
        "locate_items": lambda x, g: jaxdecode.locate_items(g.history, g.lens, placeholder_id=0),
        "split_fuse": lambda x, g: jaxdecode.split_fuse(64, g.lens, g.lens, budget=8, max_chunks=9),
        "schedule_step": lambda x, g: jaxdecode.schedule_step(*[g.lens] * 4, token_budget=8),
        "beam_init": lambda x, g: beams(),
        "beam_step": lambda x, g: jaxdecode.beam_step(started, x[:, None], **how),
        "beam_finalize": lambda x, g: jaxdecode.beam_finalize(started),
        "Automaton.bitmask": lambda x, g: automaton.bitmask(g.lens, **how),
        "Automaton.advance": lambda x, g: automaton.advance(g.lens, g.tokens, **how),
        "Automaton.lookup": lambda x, g: automaton.lookup(g.words),
        "score": lambda x, g: jaxdecode.score(g.hidden, head, g.tokens, **how),
        "generate": lambda x, g: jaxdecode.generate(g.key, step, x, x, max_new_tokens=16, **how),
        "beam_search": lambda x, g: jaxdecode.beam_search(
            step, x, x, num_beams=4, max_new_tokens=16, **how
        ),
    }


def _arguments(x: np.ndarray) -> tuple[np.ndarray, _Given]:
    rows, vocab = x.shape
    history, words = token_ids(rows, min(_HISTORY, vocab), vocab), token_ids(8, 2, vocab)
    bitmask, lens = token_ids(rows, -(-vocab // 32), 2**31), np.full(-(-rows // 2), 2, np.int32)
    lens[0] -= rows % 2
    params = row_params((rows,), top_p=TOP_P, min_p=MIN_P)
    return x, _Given(
        jax.random.key(0), history[:, 0], history, words, bitmask, lens, x[:, :1], params
    )


def sweep(setup: Setup) -> Iterator[Case]:
    how, scale = Choice(implementation=setup.implementation), min(_LOGITS, setup.vocab)
    shapes = [(batch, setup.vocab) for batch in setup.batches]
    shapes += [(scale // vocab + 1, vocab) for vocab in _SHORT_ROWS]
    for dtype, (rows, vocab) in itertools.product(setup.dtypes, shapes):
        made, ops = inputs.each_kind((rows, vocab), dtype, _arguments), _ops(vocab, how)
        for name in [name for name in ops if not name.startswith("sample")]:
            ops[f"{name}, gradient"] = _gradient(ops[name][0]), _gradient(ops[name][1])
        for name, (ours, stock) in ops.items():
            rivals = [Rival("stock JAX", stock)]
            yield Case(name, f"V={vocab}", rows, dtype, ours, made, rivals, warm=True)


def eager(setup: Setup) -> Iterator[Case]:
    how, vocab = Choice(implementation=setup.implementation), min(_EAGER_VOCAB, setup.vocab)
    made = inputs.each_kind((1, vocab), setup.dtypes[0], _arguments)
    calls = {name: ours for name, (ours, _) in _ops(vocab, how).items()} | _others(vocab, how)
    for name, ours in calls.items():
        rivals = [Rival("under jit", ours)]
        yield Case(
            name, f"V={vocab}", 1, setup.dtypes[0], ours, made, rivals, warm=True, eager=True
        )


def only(*words: str) -> Callable[[Setup], Iterator[Case]]:
    """The part of the sweep for the ops whose names have one of `words`."""
    return lambda setup: (case for case in sweep(setup) if any(w in case.op for w in words))
