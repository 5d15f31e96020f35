"""`jaxdecode run`: takes a config from its file to its printed results."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import jaxdecode
from jaxdecode.cli import report
from jaxdecode.cli.terminal import Stopwatch, note, progress
from jaxdecode.cli.trace import draw_trace
from jaxdecode.demo import beams
from jaxdecode.demo.config import parse_config, read_toml
from jaxdecode.demo.errors import InputError
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.ops import run_ops
from jaxdecode.demo.result import Result
from jaxdecode.demo.sampled import SampledRequests


def run(path: Path, *, as_json: bool, trace: bool, implementation: Any) -> int:
    """Runs a config, and returns the exit status."""
    table = read_toml(path)
    if "op" in table:
        run_ops(table, as_json=as_json, implementation=implementation)
        return 0
    config = parse_config(table, path.parent)
    _check_implementation(implementation)
    model = Model(config)

    jobs, results = [], {}
    steps: list[jaxdecode.StepReport] = []
    for index, request in enumerate(config.requests):
        try:
            jobs.append(model.prepare(index, request))
        except InputError as error:
            results[index] = Result(finish="refused", error=str(error))
            _note_error(index, results[index])
    if jobs:
        note(f"Loading {model.name} in {config.dtype}")
        params = jax.block_until_ready(model.params())
        with Stopwatch() as watch:
            served, steps = serve(model, params, jobs, implementation)
        results |= served

    for index, request in enumerate(config.requests):
        if as_json:
            print(report.as_json(results[index]))
        elif results[index].finish != "refused":
            has_text = model.pretrained is not None
            print(report.as_text(index + 1, request, results[index], has_text=has_text))
    if trace and steps:
        drawing = draw_trace(steps, shutil.get_terminal_size().columns)
        print(drawing + "\n", file=sys.stderr if as_json else sys.stdout)
    elif trace:
        note("There is no schedule to draw: only greedy and sampled requests are batched.")
    sys.stdout.flush()
    for job in jobs:
        _note_error(job.index, results[job.index])
    if jobs:
        note(_describe_speed(sum(len(result.tokens) for result in results.values()), watch))

    finishes = {result.finish for result in results.values()}
    return 2 if "refused" in finishes else 1 if "error" in finishes else 0


def serve(
    model: Model, params: Params, jobs: Sequence[Job], implementation: Any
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
                done += sum(w.text_tokens + w.item_tokens + w.decode_tokens for w in step.work)
                show(done)
        results |= requests.results
    searched = [job for job in jobs if job.request.beams]
    for batch in beams.beam_batches(searched, model.config.max_slots):
        with progress(f"Searching beams for {_count(len(batch))}"):
            results |= beams.search(model, params, batch, implementation)
    return results, steps


def _check_implementation(implementation: Any) -> None:
    """Fails now, and not after a download, if the kernels cannot run here."""
    try:
        jax.jit(lambda x: jaxdecode.min_p_filter(x, 0.0, implementation=implementation)).lower(
            jax.ShapeDtypeStruct((1, 128), "float32")
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"--implementation {implementation}: {error}") from None


def _note_error(index: int, result: Result) -> None:
    if result.error:
        verb = "was refused" if result.finish == "refused" else "failed"
        note(f"jaxdecode: request {index + 1} {verb}: {result.error}")


def _count(requests: int) -> str:
    return f"{requests} request" + "s" * (requests != 1)


def _describe_speed(tokens: int, watch: Stopwatch) -> str:
    running = max(watch.seconds - watch.compile_seconds, 1e-3)
    return (
        f"{tokens} tokens in {running:.1f} s on {jax.devices()[0].device_kind}: "
        f"{tokens / running:.1f} tokens per second, plus {watch.compile_seconds:.1f} s to compile"
    )
