"""The serving benchmark: a config's requests through the batching loop, beside transformers.

All requests arrive at once, decode greedily and run to `max_new_tokens`, whatever their settings,
so that all engines do the same work. It also runs with no shared prefixes, as an ordinary model,
and a config with drafts without them. Compilation and loading are not timed.
"""

import dataclasses
import functools
import importlib.util
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.demo.config import Config
from jaxdecode.demo.errors import InputError, first_line
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models import attention
from jaxdecode.demo.models.layers import Params, Weights
from jaxdecode.demo.result import Timeline
from jaxdecode.demo.sampled import new_batcher, steps

NO_DRAFTS, NO_SHARING = "jaxdecode, no drafts", "jaxdecode, no shared prefixes"
_SCHEDULER_SLOTS = 64
_SCHEDULER_CALLS = 200
_DECODE_STEPS = 7
_PROMPT_LEN = 32  # Of the requests that the scheduler is timed on.


def measure(config: Config, rounds: int, note: Callable[[str], None]) -> dict[str, Any]:
    """Runs the engines in turns, and keeps the median round of each. `note` hears of each stage."""
    model = Model(config)
    jobs = _jobs(model)
    note(f"Loading {model.name} in {config.dtype}")
    weights = model.weights()
    params = model.llama.params(weights, config.dtype)
    note("Compiling")
    packed = functools.partial(new_batcher, model, params, jobs)
    batchers: dict[str, Callable[[], jaxdecode.Batcher]] = {
        "jaxdecode": functools.partial(packed, config)
    }
    if config.max_draft:
        batchers[NO_DRAFTS] = functools.partial(packed, dataclasses.replace(config, max_draft=0))
    batchers[NO_SHARING] = functools.partial(packed, config, shares_prefixes=False)
    batchers["jaxdecode, from_model"] = functools.partial(_ordinary, model, params, jobs)
    for make in batchers.values():
        make().warmup()
    engines = {name: functools.partial(_serve, make, jobs) for name, make in batchers.items()}
    devices = dict.fromkeys(engines, jax.devices()[0].device_kind)
    versions, not_run = {"jaxdecode": jaxdecode.__version__, "jax": jax.__version__}, {}
    try:
        peer = _transformers(model, weights)
    except ImportError as error:
        not_run["transformers"] = first_line(error)
    else:
        engines["transformers"] = functools.partial(peer.serve, jobs, config.max_slots)
        devices["transformers"] = peer.device_name
        versions |= peer.versions

    timelines: dict[str, list[Timeline]] = {name: [] for name in engines}
    for round_ in range(rounds):
        for name, serve in engines.items():
            note(f"Round {round_ + 1} of {rounds}: {name}")
            timelines[name].append(serve())
    medians = {
        name: sorted(runs, key=lambda t: t.seconds)[rounds // 2] for name, runs in timelines.items()
    }
    note("Timing the scheduler")
    results = {
        "model": model.name,
        "dtype": config.dtype,
        "requests": len(jobs),
        "prompt_tokens": sum(len(job.ids) for job in jobs),
        "new_tokens": sum(job.request.max_new_tokens for job in jobs),
        "token_budget": config.token_budget,
        "max_slots": config.max_slots,
        "rounds": rounds,
        "versions": versions,
        "engines": {name: {"device": devices[name]} | _rates(t) for name, t in medians.items()},
        "not_run": not_run,
        "scheduler": _scheduler_share(model, params),
    }
    ours = medians["jaxdecode"]
    results["prefixes"] = _compare(ours, medians[NO_SHARING]) | {"reused": ours.reused}
    if theirs := medians.get("transformers"):
        results |= _compare(ours, theirs)
    if plain := medians.get(NO_DRAFTS):
        results["drafts"] = _compare(ours, plain) | {
            "max_draft": config.max_draft,
            "drafted": ours.drafted,
            "accepted": ours.accepted,
            "share": ours.accepted / max(ours.drafted, 1),
        }
    return results


def _compare(ours: Timeline, theirs: Timeline) -> dict[str, Any]:
    same = sum(a == b for a, b in zip(ours.tokens, theirs.tokens, strict=True))
    return {"speedup": theirs.seconds / ours.seconds, "same_tokens": same}


def _jobs(model: Model) -> list[Job]:
    jobs = []
    for index, request in enumerate(model.config.requests):
        try:
            if request.num_beams or request.images:
                raise InputError("the serving benchmark takes neither beams nor images.")
            jobs.append(model.prepare(index, dataclasses.replace(request, stop=())))
        except InputError as error:
            raise InputError(f"request {index + 1}: {error}") from None
    return jobs


def _transformers(model: Model, weights: Weights) -> Any:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ImportError("pip install torch transformers")
    from jaxdecode.bench.serving_peer import Transformers

    return Transformers(model, weights, jax.default_backend() == "gpu")


def _greedy(ids: Sequence[int], max_new_tokens: int) -> jaxdecode.Request:
    return jaxdecode.Request(list(ids), max_new_tokens=max_new_tokens, temperature=0.0)


def _ordinary(model: Model, params: Params, jobs: Sequence[Job]) -> jaxdecode.Batcher:
    """The same model, as a function of one sequence."""
    llama, config, max_len = model.llama, model.config, model.cache_length(jobs)

    def forward(params: Params, cache: Any, tokens: jax.Array, start: jax.Array) -> Any:
        count, positions = len(tokens), start + jnp.arange(len(tokens))
        layout = attention.packed_layout(0 * tokens, positions, jnp.array([count]), count)
        return llama.forward(params, cache, llama.embed(params, tokens), layout)

    return jaxdecode.Batcher.from_model(
        forward,
        llama.logits,
        params,
        llama.new_cache(1, max_len, config.dtype),
        check=False,
        max_slots=min(config.max_slots, len(jobs)),
        max_len=max_len,
        token_budget=config.token_budget,
        vocab_size=llama.vocab_size,
        max_draft=config.max_draft,
    )


def _serve(make: Callable[[], jaxdecode.Batcher], jobs: Sequence[Job]) -> Timeline:
    batcher = make()
    jax.block_until_ready(batcher.cache)
    timeline = Timeline([[] for _ in jobs], [[] for _ in jobs])
    drafted = accepted = reused = 0
    start = time.perf_counter()
    for job in jobs:
        batcher.submit(_greedy(job.ids, job.request.max_new_tokens))
    for report in steps(batcher):
        drafted += sum(work.drafted for work in report.drafts)
        accepted += sum(work.accepted for work in report.drafts)
        reused += sum(report.reused.values())
        for request_id, token, finish in report.events:
            if finish == jaxdecode.Finish.ERROR:
                raise InputError(f"request {request_id + 1}: the model's logits were not finite.")
            timeline.tokens[request_id].append(token)
            timeline.times[request_id].append(time.perf_counter() - start)
    return timeline._replace(drafted=drafted, accepted=accepted, reused=reused)


def _rates(timeline: Timeline) -> dict[str, Any]:
    def spread(seconds: Sequence[float]) -> dict[str, float] | None:
        if not len(seconds):
            return None
        return {"median": float(np.median(seconds)), "p95": float(np.percentile(seconds, 95))}

    return {
        "seconds": timeline.seconds,
        "tokens_per_second": sum(map(len, timeline.tokens)) / timeline.seconds,
        "first_token_seconds": spread([times[0] for times in timeline.times]),
        "between_tokens_seconds": spread([gap for t in timeline.times for gap in np.diff(t)]),
    }


def _scheduler_share(model: Model, params: Params) -> dict[str, Any]:
    """A plan with many prefills, dispatch included, against the cheapest step: an upper bound."""
    slots, budget = _SCHEDULER_SLOTS, max(model.config.token_budget, 2 * _SCHEDULER_SLOTS)
    order = np.arange(slots, dtype=np.int32)
    past_lens = np.where(order % 2, _PROMPT_LEN, 0).astype(np.int32)  # Half of them decode.
    state = jax.device_put((np.full_like(order, _PROMPT_LEN), past_lens, order, 0 * order))
    plan = jax.jit(lambda *state: jaxdecode.schedule_step(*state, token_budget=budget))
    plan_seconds = _median_seconds(lambda: jax.block_until_ready(plan(*state)), _SCHEDULER_CALLS)

    request = dataclasses.replace(model.config.requests[0], max_new_tokens=_DECODE_STEPS + 2)
    jobs = [Job(index, request, [0], []) for index in range(slots)]
    config = dataclasses.replace(model.config, max_slots=slots, token_budget=slots, max_draft=0)
    batcher = new_batcher(model, params, jobs, config)
    for job in jobs:
        batcher.submit(_greedy(job.ids, request.max_new_tokens))
    batcher.step()
    step_seconds = _median_seconds(batcher.step, _DECODE_STEPS)
    return {
        "slots": slots,
        "schedule_seconds": plan_seconds,
        "step_seconds": step_seconds,
        "share": plan_seconds / step_seconds,
    }


def _median_seconds(function: Callable[[], Any], calls: int) -> float:
    seconds = timeit.repeat(function, number=1, repeat=1 + calls)
    return statistics.median(seconds[1:])  # The first call compiles.
