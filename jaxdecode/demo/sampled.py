"""Serves greedy and sampled requests through the batching loop."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxdecode
from jaxdecode.demo.config import Config
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models import attention
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.models.llama import Cache, Llama
from jaxdecode.demo.request import CONSTRAINTS, FILTERS, PENALTIES, RequestConfig
from jaxdecode.demo.result import BAD_LOGITS, Result

# Up to about this many rows, a step takes the time to read the weights, so a narrower step for
# decoding would not repay its compilation.
_FREE_ROWS = 16


@functools.cache  # A batcher reuses the compiled steps of the same functions.
def model_functions(llama: Llama, budget: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def model_fn(
        params: Params, cache: Cache, batch: jaxdecode.PackedBatch
    ) -> tuple[jax.Array, Cache]:
        x = llama.embed(params, batch.tokens)
        if batch.item_rows is not None:
            x = jnp.where(batch.is_item[:, None], batch.item_rows, x)
        if batch.decode_only:
            layout = attention.Layout(batch.slots, batch.positions, None)
        else:
            # A step of fewer rows than the budget has no prefill, and equal room for each slot.
            longest = len(x) // len(batch.seq_lens) if len(x) < budget else None
            layout = attention.packed_layout(batch.slots, batch.positions, batch.seq_lens, longest)
        return llama.forward(params, cache, x, layout)

    return model_fn, llama.logits


def batches(jobs: Sequence[Job]) -> list[list[Job]]:
    """Groups that can share a batcher, in whose vocabulary a special token has text or has none."""
    kinds = dict.fromkeys(job.in_stops for job in jobs)
    return [[job for job in jobs if job.in_stops == kind] for kind in kinds]


def new_batcher(
    model: Model,
    params: Params,
    jobs: Sequence[Job],
    config: Config,
    *,
    shares_prefixes: bool = True,
) -> jaxdecode.Batcher:
    """A batcher with no more slots, cache or budget than `jobs` can use, or `config` allows."""
    llama, max_len = model.llama, model.cache_length(jobs)
    slots = min(config.max_slots, model.most_at_once(jobs))
    max_draft = min(config.max_draft, max(job.request.max_new_tokens for job in jobs) - 1)
    budget = min(config.token_budget, sum(max(model.room(len(j.ids)), max_draft + 1) for j in jobs))
    encoder = None
    if max_tiles := max(len(job.tiles) for job in jobs):
        encoder = jaxdecode.ItemEncoder(
            lambda _, tile: model.encode_tile(tile),
            placeholder_id=model.placeholder_id,
            width=llama.hidden_size,
            max_items=model.room(max_tiles),
        )
    stops = max(len(job.request.stop) for job in jobs)
    vocabulary = (
        model.pretrained.vocabulary(jobs[0].in_stops) if model.pretrained and stops else None
    )
    model_fn, head_fn = model_functions(llama, budget)
    return jaxdecode.Batcher(
        model_fn,
        head_fn,
        params,
        llama.new_cache(slots, max_len, config.dtype),
        max_slots=slots,
        max_len=max_len,
        token_budget=budget,
        vocab_size=llama.vocab_size,
        encoder=encoder,
        copy_fn=attention.copy_slot if shares_prefixes and len(jobs) > 1 else None,
        max_draft=max_draft,
        vocabulary=vocabulary,
        max_stops=max(1, model.room(stops), *(len(job.eos_ids) for job in jobs)),
        **_room_for([job.request for job in jobs]),
        rules=jobs[0].request.rules,
        min_p_first=config.min_p_first,
        top_p_first=config.top_p_first,
        decode_shape=budget > max(slots, _FREE_ROWS),
        implementation=model.implementation,
    )


def _room_for(requests: Sequence[RequestConfig]) -> dict[str, Any]:
    """The least room in a slot that holds each request's lists."""
    return {
        "max_biases": max(len(r.bias or ()) for r in requests),
        "max_bad_words": max(len(r.bad_words) for r in requests),
        "max_bad_word_len": max((len(word) for r in requests for word in r.bad_words), default=0),
        "max_banned_tokens": max(sum(map(len, r.banned_tokens)) for r in requests),
        "max_dry_breakers": max(len(r.dry_breakers) for r in requests),
    }


def steps(batcher: jaxdecode.Batcher) -> Iterator[jaxdecode.StepReport]:
    """The steps of a run that ends if the model fails."""
    while batcher.pending:
        if (report := batcher.step()).error:
            raise report.error
        yield report


def generate(
    model: Model, params: Params, jobs: Sequence[Job], results: dict[int, Result]
) -> Iterator[jaxdecode.StepReport]:
    """Runs one group from `batches`. Each step adds to `results`, by position in the config."""
    batcher = new_batcher(model, params, jobs, model.config)
    batcher.automaton, indices = model.automaton(jobs)
    submitted: dict[int, Job] = {}
    for job, index in zip(jobs, indices, strict=True):
        results[job.index] = Result()
        try:
            submitted[batcher.submit(_request(model, job, index))] = job
        except ValueError as error:
            results[job.index] = Result(finish="refused", error=str(error))
    for report in steps(batcher):
        for request_id, token, finish in report.events:
            job = submitted[request_id]
            result = results[job.index]
            if finish == jaxdecode.Finish.ERROR:
                result.error = BAD_LOGITS
            else:
                result.tokens.append(token)
            if finish is not None:
                result.finish = finish.name.lower()
                result.text = model.text(job, result.tokens, stopped=request_id in report.stops)
        yield report


def _request(model: Model, job: Job, automaton_index: int) -> jaxdecode.Request:
    request = job.request
    return jaxdecode.Request(
        job.ids,
        max_new_tokens=request.max_new_tokens,
        items=[(model.tokens_per_tile, tile) for tile in job.tiles],
        **request.changed(["temperature", *FILTERS, "bias", "stop", "rules", *CONSTRAINTS]),
        **{name: getattr(request, key) for name, key in PENALTIES.items()},
        seed=request.seed,
        eos_ids=job.eos_ids,
        automaton_index=automaton_index,
    )
