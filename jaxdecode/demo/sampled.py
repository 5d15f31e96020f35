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


def step(batcher: jaxdecode.Batcher) -> jaxdecode.StepReport:
    """A step of a run that ends if the model fails."""
    report = batcher.step()
    if report.error:
        raise report.error
    return report


class SampledRequests:
    """Runs jobs to their end. `results`, by position in the config, fills as `steps` runs.

    With `streams`, a result's text grows with each step, by what no later token can change.
    """

    def __init__(
        self, model: Model, params: Params, jobs: Sequence[Job], *, streams: bool = False
    ) -> None:
        self.results = {job.index: Result() for job in jobs}
        self._model, self._streams = model, streams
        self._batcher = new_batcher(model, params, jobs, model.config)
        self._batcher.automaton, indices = model.automaton(jobs)
        self._jobs: dict[int, Job] = {}
        for job, index in zip(jobs, indices, strict=True):
            try:
                self._jobs[self._batcher.submit(self._request(job, index))] = job
            except ValueError as error:
                self.results[job.index] = Result(finish="refused", error=str(error))

    def steps(self) -> Iterator[jaxdecode.StepReport]:
        while self._batcher.pending:
            report = step(self._batcher)
            for request_id, token, finish in report.events:
                self._record(self._jobs[request_id], token, finish)
            yield report

    def _request(self, job: Job, automaton_index: int) -> jaxdecode.Request:
        request = job.request
        return jaxdecode.Request(
            job.ids,
            max_new_tokens=request.max_new_tokens,
            items=[(self._model.tokens_per_tile, tile) for tile in job.tiles],
            **request.changed(["temperature", *FILTERS, "bias", *CONSTRAINTS]),
            **{name: getattr(request, key) for name, key in PENALTIES.items()},
            rules=request.rules,
            seed=request.seed,
            eos_ids=job.eos_ids,
            stop=request.stop,
            automaton_index=automaton_index,
        )

    def _record(self, job: Job, token: int, finish: jaxdecode.Finish | None) -> None:
        result = self.results[job.index]
        if finish == jaxdecode.Finish.ERROR:
            result.finish, result.error = "error", BAD_LOGITS
        else:
            result.tokens.append(token)
            result.finish = "" if finish is None else finish.name.lower()
        if result.finish or self._streams:
            stopped = result.finish == "stop" and not job.choices
            ended = bool(result.finish)
            result.text = self._model.text(job, result.tokens, ended=ended, stopped=stopped)
