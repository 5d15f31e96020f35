"""Serves beam requests: a packed prefill in `split_fuse` chunks, then one `beam_search`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.core.backend import Implementation
from jaxdecode.core.settings import PENALTIES
from jaxdecode.demo.constraints import Constraints
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models import attention
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.models.llama import Cache, Llama
from jaxdecode.demo.result import Beam, Result


def beam_batches(model: Model, jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Groups of up to `max_slots` jobs that can share one compiled search, and the memory."""
    groups: dict[Any, list[Job]] = {}
    for job in jobs:
        assert job.request.beams
        beams = job.request.beams
        static = (
            beams.num_beams,
            beams.early_stopping,
            beams.renormalize,
            job.request.max_new_tokens,
        )
        groups.setdefault((*static, job.request.constraints, job.eos_ids), []).append(job)
    for group in groups.values():
        size = min(model.config.max_slots, model.most_at_once(group))
        for start in range(0, len(group), size):
            yield group[start : start + size]


def search(
    model: Model, params: Params, jobs: Sequence[Job], implementation: Implementation
) -> dict[int, Result]:
    """The results of one group from `beam_batches`, by position in the config."""
    hidden, cache = _prefill(model, params, jobs, implementation)
    requests = [job.request for job in jobs]
    settings = [request.beams for request in requests if request.beams]
    prompts = np.full((len(jobs), model.cache_length(jobs)), -1, np.int32)
    for row, job in zip(prompts, jobs, strict=True):
        row[: len(job.ids)] = job.ids
    penalties = {
        name: np.array([r.penalties[name] for r in requests], np.float32)
        for name, limits in PENALTIES.items()
        if any(r.penalties[name] != limits.off for r in requests)
    }
    automaton, indices = model.automaton(jobs)
    choices = {"automaton": automaton, "automaton_index": np.int32(indices)} if automaton else {}
    found = _search(
        model.llama,
        params,
        cache,
        hidden,
        prompts,
        requests[0].constraints,
        **penalties,
        **choices,
        eos_ids=np.array(jobs[0].eos_ids, np.int32),
        length_penalty=np.array([s.length_penalty for s in settings], np.float32),
        num_beams=settings[0].num_beams,
        early_stopping=settings[0].early_stopping,
        renormalize=settings[0].renormalize,
        max_new_tokens=requests[0].max_new_tokens,
        implementation=implementation,
    )
    rows = jax.device_get((found.tokens, found.lengths, found.scores, found.ok))
    return {job.index: _result(model, job, *row) for job, *row in zip(jobs, *rows, strict=True)}


def _prefill(
    model: Model, params: Params, jobs: Sequence[Job], implementation: Implementation
) -> tuple[jax.Array, Cache]:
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
        hidden, cache = _prefill_chunk(
            llama,
            params,
            cache,
            hidden,
            x,
            np.pad(slots[rows], padding, constant_values=-1),
            np.pad(positions[rows], padding),
            implementation=implementation,
        )
        start += length
    return hidden, cache


@jax.jit(static_argnames=("llama", "implementation"), donate_argnames="cache")
def _prefill_chunk(
    llama: Llama,
    params: Params,
    cache: Cache,
    last_hidden: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    positions: jax.Array,
    *,
    implementation: Implementation,
) -> tuple[jax.Array, Cache]:
    owns = slots[None] == jnp.arange(len(last_hidden), dtype=jnp.int32)[:, None]
    seq_lens = owns.sum(1, dtype=jnp.int32)
    x, cache = llama.forward(params, cache, x, attention.packed_layout(slots, positions, seq_lens))
    last_rows = jaxdecode.rebuild_padding(x, seq_lens, implementation=implementation)
    return jnp.where(seq_lens[:, None] > 0, last_rows, last_hidden), cache


@jax.jit(
    static_argnames=(
        "llama",
        "constraints",
        "num_beams",
        "early_stopping",
        "renormalize",
        "max_new_tokens",
        "implementation",
    )
)
def _search(
    llama: Llama,
    params: Params,
    cache: Cache,
    hidden: jax.Array,
    prompts: jax.Array,
    constraints: Constraints,
    **options: Any,
) -> jaxdecode.BeamResult:
    def step_fn(state: tuple[Cache, jax.Array], tokens: jax.Array) -> tuple[jax.Array, Any]:
        cache, positions = state
        layout = attention.Layout(jnp.arange(len(tokens)), positions, None)
        x, cache = llama.forward(params, cache, llama.embed(params, tokens), layout)
        return llama.logits(params, x), (cache, positions + 1)

    state = (cache, jnp.sum(prompts >= 0, axis=1, dtype=jnp.int32))
    logits = llama.logits(params, hidden)
    options |= constraints.for_beam_search()
    return jaxdecode.beam_search(step_fn, state, logits, prompt_tokens=prompts, **options)


def _result(
    model: Model, job: Job, tokens: np.ndarray, lengths: np.ndarray, scores: np.ndarray, ok: bool
) -> Result:
    filled = [(row[:n].tolist(), s) for row, n, s in zip(tokens, lengths, scores, strict=True) if n]
    if not (ok and filled):
        result = Result(beams=[])
        result.fail()
        return result
    text = model.text(job)
    beams = [Beam(ids, text.read(ids, ended=True)[0], float(score)) for ids, score in filled]
    finish = "eos" if beams[0].tokens[-1] in job.eos_ids else "stop" if job.choices else "length"
    return Result(beams[0].tokens, beams[0].text, finish, beams=beams)
