"""Serves beam requests: a packed prefill in `split_fuse` chunks, then one `beam_search`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.demo.model import Implementation, Job, Model
from jaxdecode.demo.models import attention
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.models.llama import Cache, Llama
from jaxdecode.demo.request import CONSTRAINTS, PENALTIES
from jaxdecode.demo.result import BAD_LOGITS, Beam, Result

Options = tuple[tuple[str, Any], ...]  # Keywords, in a form that `jit` takes as static.


def beam_batches(model: Model, jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Groups of up to `max_slots` jobs that can share one compiled search, and the memory."""
    groups: dict[Options, list[Job]] = {}
    for job in jobs:
        groups.setdefault(_compiled_in(job), []).append(job)
    for group in groups.values():
        size = min(model.config.max_slots, model.most_at_once(group))
        for start in range(0, len(group), size):
            yield group[start : start + size]


def _compiled_in(job: Job) -> Options:
    request, bias = job.request, job.request.bias or {}
    options = request.changed(["num_beams", "early_stopping", "renormalize", *CONSTRAINTS])
    options |= {"bias_ids": tuple(bias), "bias": tuple(bias.values()), "eos_ids": job.eos_ids}
    return (*options.items(), ("max_new_tokens", request.max_new_tokens))


def search(model: Model, params: Params, jobs: Sequence[Job]) -> dict[int, Result]:
    """The results of one group from `beam_batches`, by position in the config."""
    hidden, cache = _prefill(model, params, jobs)
    prompts = np.full((len(jobs), model.cache_length(jobs)), -1, np.int32)
    for row, job in zip(prompts, jobs, strict=True):
        row[: len(job.ids)] = job.ids
    traced: dict[str, Any] = {
        name: np.array([getattr(job.request, key) for job in jobs], np.float32)
        for name, key in (PENALTIES | {"length_penalty": "length_penalty"}).items()
        if any(job.request.changed([key]) for job in jobs)
    }
    automaton, indices = model.automaton(jobs)
    if automaton:
        traced |= {"automaton": automaton, "automaton_index": np.int32(indices)}
    traced["rules"] = jobs[0].request.rules
    options = (*_compiled_in(jobs[0]), ("implementation", model.implementation))
    found = _search(model.llama, options, params, cache, hidden, prompts, **traced)
    rows = jax.device_get((found.tokens, found.lengths, found.scores, found.ok))
    return {job.index: _result(model, job, *row) for job, *row in zip(jobs, *rows, strict=True)}


def _prefill(model: Model, params: Params, jobs: Sequence[Job]) -> tuple[jax.Array, Cache]:
    """Each prompt's last hidden row, and a cache with a slot per prompt."""
    llama = model.llama
    tokens = np.concatenate([job.ids for job in jobs]).astype(np.int32)
    slots = np.repeat(np.arange(len(jobs), dtype=np.int32), [len(job.ids) for job in jobs])
    positions = np.concatenate([np.arange(len(job.ids), dtype=np.int32) for job in jobs])
    tiles = [tile for job in jobs for tile in job.tiles]
    room = model.room(len(tokens))
    budget = min(model.config.token_budget, room)

    item_lens = np.full(len(tiles), model.tokens_per_tile, np.int32)
    item_starts: Any = item_lens
    if tiles:
        item_starts, _ = jaxdecode.locate_items(
            np.pad(tokens, (0, room - len(tokens)), constant_values=-1),
            item_lens,
            placeholder_id=model.placeholder_id,
        )
    max_chunks = -(-room // budget) + len(tiles)  # A tile cuts at most one chunk short.
    plan = jaxdecode.split_fuse(
        len(tokens), item_starts, item_lens, budget=budget, max_chunks=max_chunks
    )
    assert plan.ok  # `Model.prepare` has refused whatever could not be cut.

    cache = llama.new_cache(len(jobs), model.cache_length(jobs), model.config.dtype)
    hidden = jnp.zeros((len(jobs), llama.hidden_size), jnp.float32)
    start, waiting_tiles = 0, iter(tiles)
    lens, items, count, _ = jax.device_get(plan)
    for length, num_tiles in zip(lens[:count], items[:count], strict=True):
        rows, padding = slice(start, start + length), (0, budget - length)
        x = llama.embed(params, jnp.asarray(np.pad(tokens[rows], padding)))
        if num_tiles:
            encoded = [model.encode_tile(t) for t in itertools.islice(waiting_tiles, num_tiles)]
            x = x.at[np.flatnonzero(tokens[rows] == model.placeholder_id)].set(jnp.vstack(encoded))
        places = np.pad(slots[rows], padding, constant_values=-1), np.pad(positions[rows], padding)
        hidden, cache = _prefill_chunk(
            llama, model.implementation, params, cache, hidden, x, *places
        )
        start += length
    return hidden, cache


@jax.jit(static_argnames=("llama", "implementation"), donate_argnames="cache")
def _prefill_chunk(
    llama: Llama,
    implementation: Implementation,
    params: Params,
    cache: Cache,
    last_hidden: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    positions: jax.Array,
) -> tuple[jax.Array, Cache]:
    owns = slots[None] == jnp.arange(len(last_hidden), dtype=jnp.int32)[:, None]
    seq_lens = owns.sum(1, dtype=jnp.int32)
    x, cache = llama.forward(params, cache, x, attention.packed_layout(slots, positions, seq_lens))
    last_rows = jaxdecode.rebuild_padding(x, seq_lens, implementation=implementation)
    return jnp.where(seq_lens[:, None] > 0, last_rows, last_hidden), cache


@jax.jit(static_argnames=("llama", "options"))
def _search(
    llama: Llama,
    options: Options,
    params: Params,
    cache: Cache,
    hidden: jax.Array,
    prompts: jax.Array,
    **traced: Any,
) -> jaxdecode.BeamResult:
    def step_fn(state: tuple[Cache, jax.Array], tokens: jax.Array) -> tuple[jax.Array, Any]:
        cache, positions = state
        layout = attention.Layout(jnp.arange(len(tokens)), positions, None)
        x, cache = llama.forward(params, cache, llama.embed(params, tokens), layout)
        return llama.logits(params, x), (cache, positions + 1)

    state = (cache, jnp.sum(prompts >= 0, axis=1, dtype=jnp.int32))
    logits = llama.logits(params, hidden)
    keywords = dict(options) | traced
    return jaxdecode.beam_search(step_fn, state, logits, prompt_tokens=prompts, **keywords)


def _result(
    model: Model, job: Job, tokens: np.ndarray, lengths: np.ndarray, scores: np.ndarray, ok: bool
) -> Result:
    filled = [(row[:n].tolist(), s) for row, n, s in zip(tokens, lengths, scores, strict=True) if n]
    if not (ok and filled):
        return Result(finish="error", error=BAD_LOGITS, beams=[])
    beams = [Beam(ids, model.text(job, ids), float(score)) for ids, score in filled]
    finish = "eos" if beams[0].tokens[-1] in job.eos_ids else "stop" if job.choices else "length"
    return Result(beams[0].tokens, beams[0].text, finish, beams=beams)
