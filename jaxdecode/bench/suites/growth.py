"""Each op against itself at a tenth of one size: time and memory may grow about tenfold."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.case import Case, Rival, Setup
from jaxdecode.bench.suites.sample import TOP_P, row_params, sampler
from jaxdecode.bench.suites.sampling import penalize, token_ids

_FACTOR = 10
_WORD_LEN = 4
_ITEM_LEN, _PLACEHOLDER = 64, 1


class _Sizes(NamedTuple):
    """The smaller of each pair."""

    batch: int
    vocab: int
    k: int = 25  # Ten times this is still drawn by a race.
    history: int = 2000
    words: int = 1000
    prompt: int = 100_000
    slots: int = 1024


def growth(setup: Setup) -> Iterator[Case]:
    dtype, how = setup.dtypes[0], setup.implementation

    def logits(n: _Sizes) -> tuple[Any, ...]:
        return (inputs.logits("flat", (n.batch, n.vocab), dtype),)

    def history(n: _Sizes) -> tuple[Any, ...]:
        return (token_ids(n.batch, n.history, n.vocab),)

    def draws(n: _Sizes) -> tuple[Any, ...]:
        return jax.random.key(0), *logits(n), row_params((n.batch,), top_k=n.k, top_p=TOP_P)

    def penalties(n: _Sizes) -> tuple[Any, ...]:
        half = token_ids(n.batch, n.history // 2, n.vocab)
        return *logits(n), half, half

    def bans(n: _Sizes) -> tuple[Any, ...]:
        return *logits(n), *history(n), token_ids(n.words, _WORD_LEN, n.vocab)

    def top_k(n: _Sizes, x: jax.Array) -> Any:
        return jaxdecode.top_k(x, min(n.k, n.vocab), implementation=how)

    # The op, the sizes that grow, its call and the maker of its inputs. Both take the sizes first.
    table: list[tuple[str, str, Callable[..., Any], Callable[..., Any]]] = [
        ("sample", "batch vocab k", lambda _, *args: sampler(how)(*args), draws),
        ("top_k", "batch vocab k", top_k, logits),
        ("apply_penalties", "history", lambda _, *args: penalize(*args), penalties),
        ("apply_no_repeat_ngram", "history", _ban_ngrams, bans),
        ("apply_bad_words", "history words", lambda _, *a: jaxdecode.apply_bad_words(*a), bans),
        ("propose_draft", "history", lambda _, x: jaxdecode.propose_draft(x, max_draft=4), history),
        ("locate_items, split_fuse", "prompt", _chunk_prompts, _prompts),
        ("schedule_step", "slots", _schedule, _prefills),
    ]
    usual = _Sizes(-(-max(setup.batches) // _FACTOR), setup.vocab)
    for op, sizes, fn, make in table:
        for size in sizes.split():
            small = usual._replace(vocab=-(-usual.vocab // _FACTOR)) if size == "vocab" else usual
            value = getattr(small, size)
            large = small._replace(**{size: value * _FACTOR})
            rivals = [Rival(f"{size}={value}", partial(fn, small), inputs=partial(make, small))]
            name, made = f"{size}={value * _FACTOR}", {"flat": partial(make, large)}
            yield Case(op, name, large.batch, dtype, partial(fn, large), made, rivals, memory=True)


def _ban_ngrams(n: _Sizes, x: jax.Array, history: jax.Array, words: jax.Array) -> jax.Array:
    return jaxdecode.apply_no_repeat_ngram(x, history, 3)


def _prefills(n: _Sizes) -> tuple[Any, ...]:
    """Slots that have all just arrived, with prompts so short that each gets a chunk."""
    arrival = np.random.default_rng(0).permutation(n.slots).astype(np.int32)
    return np.full_like(arrival, 2), 0 * arrival, arrival, 0 * arrival


def _schedule(n: _Sizes, *state: jax.Array) -> Any:
    return jaxdecode.schedule_step(*state, token_budget=2 * n.slots)


def _prompts(n: _Sizes) -> tuple[Any, ...]:
    """Prompts with an image in every thousand tokens."""
    ids = np.zeros((n.batch, n.prompt // 1000, 1000), np.int32)
    ids[..., :_ITEM_LEN] = _PLACEHOLDER
    return ids.reshape(len(ids), -1), np.full(ids.shape[:2], _ITEM_LEN, np.int32)


@partial(jax.vmap, in_axes=(None, 0, 0))
def _chunk_prompts(n: _Sizes, input_ids: jax.Array, item_lens: jax.Array) -> Any:
    starts, _ = jaxdecode.locate_items(input_ids, item_lens, placeholder_id=_PLACEHOLDER)
    budget = 2048
    max_chunks = n.prompt // (budget - _ITEM_LEN) + 1
    return jaxdecode.split_fuse(n.prompt, starts, item_lens, budget=budget, max_chunks=max_chunks)
