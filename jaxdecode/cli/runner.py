"""Runs jobs with a progress bar: sampled ones through the batcher, and the rest as searches."""

from collections.abc import Iterator, Sequence

import jaxdecode
from jaxdecode.cli.terminal import printable, progress
from jaxdecode.demo import beams, sampled
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.result import Result


def serve(
    model: Model, params: Params, jobs: Sequence[Job], *, streams: bool
) -> tuple[dict[int, Result], list[jaxdecode.StepReport]]:
    """The results, by position in the config, and the batcher's steps. Only one job can stream."""
    results: dict[int, Result] = {}
    if streams:
        return results, list(_stream(model, params, jobs[0], results))
    steps = []
    for batch in sampled.batches([job for job in jobs if not job.request.num_beams]):
        most_tokens = sum(len(job.ids) + job.request.max_new_tokens for job in batch)
        with progress(f"Generating for {_count(len(batch))}", most_tokens) as advance:
            for step in sampled.generate(model, params, batch, results):
                steps.append(step)
                advance(_prompt_tokens(step) + len(step.events))
    for batch in beams.beam_batches(model, [job for job in jobs if job.request.num_beams]):
        with progress(f"Searching beams for {_count(len(batch))}"):
            results |= beams.search(model, params, batch)
    return results, steps


def _stream(
    model: Model, params: Params, job: Job, results: dict[int, Result]
) -> Iterator[jaxdecode.StepReport]:
    """Prints the job's text as it comes."""

    def show_from(shown: int) -> int:
        result = results[job.index]
        text = result.text if result.finish else model.text(job, result.tokens, ended=False)
        print(printable(text[shown:]), end="", flush=True)
        return max(shown, len(text))

    running = sampled.generate(model, params, [job], results)
    with progress("Compiling, and reading the prompt", len(job.ids)) as advance:
        for step in running:
            yield step
            advance(_prompt_tokens(step))
            if len(results[job.index].tokens) > 1:  # The second has its own program to compile.
                break
    shown = show_from(0)
    for step in running:
        yield step
        shown = show_from(shown)
    print(flush=True)


def _prompt_tokens(step: jaxdecode.StepReport) -> int:
    return sum(w.text_tokens + w.item_tokens for w in step.work) + sum(step.reused.values())


def _count(requests: int) -> str:
    return f"{requests} request" + "s" * (requests != 1)
