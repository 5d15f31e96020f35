"""Runs a config's requests: sampled ones through the batcher, and the rest as beam searches."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

import jaxdecode
from jaxdecode.core.backend import Implementation
from jaxdecode.demo import beams
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.result import Result
from jaxdecode.demo.sampled import SampledRequests

# (description, total) -> a context, which gives a function that takes the amount done.
Progress: TypeAlias = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]


def serve(
    model: Model,
    params: Params,
    jobs: Sequence[Job],
    implementation: Implementation,
    progress: Progress,
) -> tuple[dict[int, Result], list[jaxdecode.StepReport]]:
    """The jobs' results, by position in the config, and the batching loop's steps."""
    results: dict[int, Result] = {}
    steps = []
    if sampled := [job for job in jobs if not job.request.beams]:
        most_tokens = sum(len(job.ids) + job.request.max_new_tokens for job in sampled)
        with progress(f"Generating for {_count(len(sampled))}", most_tokens) as show:
            requests = SampledRequests(model, params, sampled, implementation)
            done = 0
            for step in requests.steps():
                steps.append(step)
                done += sum(w.text_tokens + w.item_tokens for w in step.work) + len(step.events)
                done += sum(step.reused.values())
                show(done)
        results |= requests.results
    searched = [job for job in jobs if job.request.beams]
    for batch in beams.beam_batches(model, searched):
        with progress(f"Searching beams for {_count(len(batch))}", None):
            results |= beams.search(model, params, batch, implementation)
    return results, steps


def _count(requests: int) -> str:
    return f"{requests} request" + "s" * (requests != 1)
