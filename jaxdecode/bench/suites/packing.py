"""The benchmarks of packing and scheduling."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench import baselines
from jaxdecode.bench.case import Case, Rival, Setup

_HIDDEN = 4096
_MEAN_SEQUENCE = 16
_CHUNKS, _ITEMS, _ITEM_LEN = 100, 50, 64
_SLOTS, _MANY_SLOTS = 64, 1024
_ITEMS_PER_SLOT = 4


def rebuild_padding(setup: Setup) -> Iterator[Case]:
    def make(batch: int, dtype: str) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        seq_lens = rng.multinomial(batch * _MEAN_SEQUENCE, np.full(batch, 1 / batch))
        packed = rng.standard_normal((seq_lens.sum(), _HIDDEN), np.float32)
        return packed.astype(jnp.dtype(dtype)), seq_lens.astype(np.int32)

    dtype = setup.dtypes[0]
    ours = partial(jaxdecode.rebuild_padding, implementation=setup.implementation)
    launch = Rival("one launch", lambda _, seq_lens: baselines.one_launch(seq_lens))
    rivals = [Rival("cumsum, take, where", baselines.rebuild_padding), launch]
    for batch in setup.batches:
        made = {"mixed lengths": partial(make, batch, dtype)}
        yield Case("rebuild_padding", f"width={_HIDDEN}", batch, dtype, ours, made, rivals)


def split_fuse(setup: Setup) -> Iterator[Case]:
    def split(seq_len: jax.Array, starts: jax.Array, lens: jax.Array, budget: jax.Array) -> Any:
        return jaxdecode.split_fuse(seq_len, starts, lens, budget=budget, max_chunks=2 * _CHUNKS)

    def make(scale: int) -> tuple[Any, ...]:
        """The same prompt, stretched `scale` times, so that it has as many chunks and items."""
        seq_len = 10_000
        starts = np.linspace(0, seq_len, _ITEMS, endpoint=False, dtype=np.int32) + _ITEM_LEN
        sizes = (seq_len, starts, np.full(_ITEMS, _ITEM_LEN), seq_len // _CHUNKS)
        return tuple(np.asarray(size * scale, np.int32) for size in sizes)

    shorter = Rival("tokens=10,000", split, inputs=partial(make, 1))
    long = {"images": partial(make, 100)}
    yield Case("split_fuse", "tokens=1,000,000", 1, "int32", split, long, [shorter])


def schedule_step(setup: Setup) -> Iterator[Case]:
    """The serving benchmark sets it against a step of a real model."""

    def plan(*slots: jax.Array) -> Any:
        return jaxdecode.schedule_step(*slots, token_budget=len(slots[0]))

    def make(slots: int) -> tuple[Any, ...]:
        """A quarter of the slots prefill, with images. The rest decode."""
        rng = np.random.default_rng(0)
        prompt_lens = rng.integers(512, 1024, slots)
        past_lens = np.where(np.arange(slots) % 4 == 0, 0, prompt_lens + 8)
        starts = np.tile(4 + 2 * _ITEM_LEN * np.arange(_ITEMS_PER_SLOT), (slots, 1))
        state = (prompt_lens, past_lens, rng.permutation(slots), np.zeros(slots))
        return tuple(x.astype(np.int32) for x in (*state, starts, np.full_like(starts, _ITEM_LEN)))

    fewer = Rival(f"{_SLOTS} slots", plan, inputs=partial(make, _SLOTS))
    for slots, rivals in ((_SLOTS, []), (_MANY_SLOTS, [fewer])):
        mixed = {"mixed": partial(make, slots)}
        yield Case("schedule_step", f"budget={slots}", slots, "int32", plan, mixed, rivals)
