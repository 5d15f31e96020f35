"""Each op against itself at a tenth of one size: time and memory may grow about tenfold."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.bench import inputs
from jaxdecode.bench.case import Case, Rival, Setup
from jaxdecode.bench.suites.sample import TOP_P, row_params, sampler
from jaxdecode.bench.suites.sampling import penalize, token_ids

_FACTOR = 10
_SMALL_K = 25  # Ten times this is still drawn by a race.
_SMALL_HISTORY = 2000
_SMALL_WORDS, _WORD_LEN = 1000, 4
_SMALL_PROMPT = 100_000
_SMALL_SLOTS = 1024
_ITEM_LEN, _PLACEHOLDER = 64, 1


def growth(setup: Setup) -> Iterator[Case]:
    dtype = setup.dtypes[0]
    base = {"batch": -(-max(setup.batches) // _FACTOR), "vocab": setup.vocab, "k": _SMALL_K}
    base |= {"history": _SMALL_HISTORY, "prompt": _SMALL_PROMPT, "words": _SMALL_WORDS}
    base |= {"slots": _SMALL_SLOTS}

    def case(op: str, size: str, fn: Callable[..., Any], make: Callable[..., Any]) -> Case:
        """`fn` and `make` both take the sizes first."""
        small = base | {"vocab": -(-setup.vocab // _FACTOR)} if size == "vocab" else base
        large = small | {size: small[size] * _FACTOR}
        rival = Rival(f"{size}={small[size]}", partial(fn, small), inputs=partial(make, small))
        return Case(
            op,
            f"{size}={large[size]}",
            large["batch"],
            dtype,
            partial(fn, large),
            {"flat": partial(make, large)},
            [rival],
            memory=True,
        )

    def logits(sizes: dict[str, int]) -> tuple[Any, ...]:
        return (inputs.logits("flat", (sizes["batch"], sizes["vocab"]), dtype),)

    def sample_args(sizes: dict[str, int]) -> tuple[Any, ...]:
        params = row_params((sizes["batch"],), top_k=sizes["k"], top_p=TOP_P)
        return jax.random.key(0), *logits(sizes), params

    def penalty_args(sizes: dict[str, int]) -> tuple[Any, ...]:
        history = token_ids(sizes["batch"], sizes["history"] // 2, sizes["vocab"])
        return *logits(sizes), history, history

    def history(sizes: dict[str, int]) -> tuple[Any, ...]:
        return (token_ids(sizes["batch"], sizes["history"], sizes["vocab"]),)

    def ban_args(sizes: dict[str, int]) -> tuple[Any, ...]:
        return *logits(sizes), *history(sizes), token_ids(sizes["words"], _WORD_LEN, sizes["vocab"])

    def ban_ngrams(_: Any, x: jax.Array, history: jax.Array, words: jax.Array) -> jax.Array:
        return jaxdecode.apply_no_repeat_ngram(x, history, 3)

    def top_k(sizes: dict[str, int], x: jax.Array) -> Any:
        return jaxdecode.top_k(x, min(sizes["k"], x.shape[-1]), implementation=setup.implementation)

    for size in ("batch", "vocab", "k"):
        yield case("sample", size, lambda _, *a: sampler(setup.implementation)(*a), sample_args)
        yield case("top_k", size, top_k, logits)
    yield case("apply_penalties", "history", lambda _, *args: penalize(*args), penalty_args)
    yield case("apply_no_repeat_ngram", "history", ban_ngrams, ban_args)
    for size in ("history", "words"):
        yield case("apply_bad_words", size, lambda _, *a: jaxdecode.apply_bad_words(*a), ban_args)
    yield case("propose_draft", "history", _propose, history)
    yield case("locate_items, split_fuse", "prompt", _chunk_prompts, _prompts)
    yield case("schedule_step", "slots", _schedule, _prefills)


def _propose(sizes: dict[str, int], history: jax.Array) -> jax.Array:
    return jaxdecode.propose_draft(history, max_draft=4)


def _prefills(sizes: dict[str, int]) -> tuple[Any, ...]:
    """Slots that have all just arrived, with prompts so short that each gets a chunk."""
    arrival = np.random.default_rng(0).permutation(sizes["slots"]).astype(np.int32)
    return np.full_like(arrival, 2), 0 * arrival, arrival, 0 * arrival


def _schedule(sizes: dict[str, int], *state: jax.Array) -> Any:
    return jaxdecode.schedule_step(*state, token_budget=2 * sizes["slots"])


def _prompts(sizes: dict[str, int]) -> tuple[Any, ...]:
    """Prompts with an image in every thousand tokens."""
    ids = np.zeros((sizes["batch"], sizes["prompt"] // 1000, 1000), np.int32)
    ids[..., :_ITEM_LEN] = _PLACEHOLDER
    return ids.reshape(len(ids), -1), np.full(ids.shape[:2], _ITEM_LEN, np.int32)


def _chunk_prompts(sizes: dict[str, int], input_ids: jax.Array, item_lens: jax.Array) -> Any:
    def chunk(input_ids: jax.Array, item_lens: jax.Array) -> Any:
        starts, _ = jaxdecode.locate_items(input_ids, item_lens, placeholder_id=_PLACEHOLDER)
        length, budget = sizes["prompt"], 2048
        max_chunks = length // (budget - _ITEM_LEN) + 1
        return jaxdecode.split_fuse(length, starts, item_lens, budget=budget, max_chunks=max_chunks)

    return jax.vmap(chunk)(input_ids, item_lens)
