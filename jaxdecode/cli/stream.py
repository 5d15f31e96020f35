"""Prints one request's text as it comes."""

import jaxdecode
from jaxdecode.cli.terminal import printable, progress
from jaxdecode.core.backend import Implementation
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.result import Result
from jaxdecode.demo.sampled import SampledRequests


def stream(
    model: Model, params: Params, job: Job, implementation: Implementation
) -> tuple[dict[int, Result], list[jaxdecode.StepReport]]:
    """Returns what `runner.serve` does."""
    with progress("Compiling, and reading the prompt", len(job.ids)) as show:
        requests = SampledRequests(model, params, [job], implementation, streams=True)
        result, running = requests.results[job.index], requests.steps()
        steps, read = [], 0
        for step in running:
            steps.append(step)
            show(read := read + sum(work.text_tokens + work.item_tokens for work in step.work))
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
