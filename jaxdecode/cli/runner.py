"""Runs jobs with a progress bar: sampled ones through the batcher, and the rest as searches."""

from collections.abc import Sequence

import jaxdecode
from jaxdecode.cli.terminal import printable, progress
from jaxdecode.demo import beams
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.result import Result
from jaxdecode.demo.sampled import SampledRequests, batches

# The jobs' results, by position in the config, and the batching loop's steps.
Served = tuple[dict[int, Result], list[jaxdecode.StepReport]]


def serve(model: Model, params: Params, jobs: Sequence[Job]) -> Served:
    results: dict[int, Result] = {}
    steps = []
    for sampled in batches([job for job in jobs if not job.request.num_beams]):
        most_tokens = sum(len(job.ids) + job.request.max_new_tokens for job in sampled)
        with progress(f"Generating for {_count(len(sampled))}", most_tokens) as advance:
            requests = SampledRequests(model, params, sampled)
            for step in requests.steps():
                steps.append(step)
                advance(_prompt_tokens(step) + len(step.events))
        results |= requests.results
    for batch in beams.beam_batches(model, [job for job in jobs if job.request.num_beams]):
        with progress(f"Searching beams for {_count(len(batch))}"):
            results |= beams.search(model, params, batch)
    return results, steps


def stream(model: Model, params: Params, job: Job) -> Served:
    """Prints the job's text as it comes."""
    with progress("Compiling, and reading the prompt", len(job.ids)) as advance:
        requests = SampledRequests(model, params, [job], streams=True)
        result, running = requests.results[job.index], requests.steps()
        steps = []
        for step in running:
            steps.append(step)
            advance(_prompt_tokens(step))
            if len(result.tokens) > 1:  # The second token has a program of its own to compile.
                break
    shown = _show_from(0, result.text)
    for step in running:
        steps.append(step)
        shown = _show_from(shown, result.text)
    print(flush=True)
    return requests.results, steps


def _show_from(shown: int, text: str) -> int:
    print(printable(text[shown:]), end="", flush=True)
    return max(shown, len(text))


def _prompt_tokens(step: jaxdecode.StepReport) -> int:
    return sum(w.text_tokens + w.item_tokens for w in step.work) + sum(step.reused.values())


def _count(requests: int) -> str:
    return f"{requests} request" + "s" * (requests != 1)
