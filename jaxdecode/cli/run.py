"""`jaxdecode run`: takes a prompt or a config to its printed results."""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import jax

import jaxdecode
from jaxdecode.cli import flags, formats, prompt, runner
from jaxdecode.cli.cache import keep_compiled_programs
from jaxdecode.cli.errors import path_of
from jaxdecode.cli.terminal import Stopwatch, note
from jaxdecode.cli.trace import draw_trace
from jaxdecode.core.backend import IMPLEMENTATIONS
from jaxdecode.demo import config
from jaxdecode.demo.errors import InputError
from jaxdecode.demo.model import Job, Model
from jaxdecode.demo.ops import run_ops
from jaxdecode.demo.request import RequestConfig
from jaxdecode.demo.result import Result

_EXAMPLES = """\
examples:
  jaxdecode run --prompt "Why is the sky blue?"
  jaxdecode run --prompt "What is this?" --image photo.jpg
  jaxdecode run --prompt - --model path/to/checkpoint --temperature 0.8 --min-p 0.1 < question.txt
  jaxdecode run greedy --trace
  jaxdecode run greedy --implementation interpret
  jaxdecode run my-requests.toml --json > results.jsonl"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{_shipped_configs()}\n\n{_EXAMPLES}"
    parser.add_argument(
        "config", nargs="*", metavar="CONFIG", help="a TOML file, or the name of a shipped config"
    )
    parser.add_argument(
        "--model",
        help=f"for a prompt: a hub name or a folder (default: {prompt.TEXT_MODEL}, or with --image "
        f"{prompt.VISION_MODEL})",
    )
    parser.add_argument(
        "--dtype", choices=get_args(config.Dtype), help="for a prompt (default: float32)"
    )
    parser.add_argument("--list", action="store_true", help="list the shipped configs")
    parser.add_argument("--json", action="store_true", help="print one JSON object per request")
    parser.add_argument(
        "--trace", action="store_true", help="draw the schedule: a row per slot, a column per step"
    )
    parser.add_argument(
        "--implementation",
        choices=IMPLEMENTATIONS,
        default="auto",
        help="auto (the default) is native on a CPU, and the kernels on an NVIDIA GPU; interpret "
        "runs those on the CPU",
    )
    flags.add_request_flags(parser)


def run(args: argparse.Namespace) -> int:
    given = flags.given_keys(args)
    prompt_flags = [*given, *(key for key in ("model", "dtype") if getattr(args, key) is not None)]
    name = " ".join(args.config)  # Several words are a prompt that lacks its flag, or its quotes.
    if prompt_flags and (args.list or args.config):
        other = "--list" if args.list else f"the config {name!r}"
        raise InputError(
            f"{flags.flag(prompt_flags[0])} does not go with {other}; give one of them. "
            "A prompt of several words needs quotes."
        )
    if prompt_flags:
        path_of(args.implementation)
        model, job = prompt.prepare(given, args.model, args.dtype, args.implementation)
        streams = not (args.json or job.request.num_beams)
        return _serve(model, [job.request], [job], {}, args, streams=streams)
    if args.list or not args.config:
        print(f"{_shipped_configs()}\n\nRun one with: jaxdecode run NAME")
        print('Or give a prompt: jaxdecode run --prompt "Why is the sky blue?"')
        return 0
    return _run_config(config.find_config(name), args)


def _shipped_configs() -> str:
    lines = [f"shipped configs, in {config.shipped_folder()}:"]
    for name, path in config.shipped_configs().items():
        opening_comment = path.read_text("utf-8").partition("\n")[0].lstrip("# ")
        lines.append(f"  {name:<10} {opening_comment}")
    return "\n".join(lines)


def _run_config(path: Path, args: argparse.Namespace) -> int:
    table = config.read_toml(path)
    if "op" in table:
        run_ops(table, as_json=args.json, implementation=args.implementation)
        return 0
    path_of(args.implementation)
    model = Model(config.parse_config(table, path.parent), args.implementation)
    jobs, refused = [], {}
    for index, request in enumerate(model.config.requests):
        try:
            jobs.append(model.prepare(index, request))
        except InputError as error:
            refused[index] = Result(finish="refused", error=str(error))
            _note_error(index, refused[index])
    return _serve(model, model.config.requests, jobs, refused, args, streams=False)


def _serve(
    model: Model,
    requests: Sequence[RequestConfig],
    jobs: Sequence[Job],
    results: dict[int, Result],
    args: argparse.Namespace,
    *,
    streams: bool,
) -> int:
    """Adds the jobs' results to those of refused requests, prints all, and returns the status."""
    steps: list[jaxdecode.StepReport] = []
    if jobs:
        keep_compiled_programs()
        weights = model.weights()  # The hub shows a download's progress itself.
        note(f"Loading {model.name} in {model.config.dtype}")
        params = model.llama.params(weights, model.config.dtype)
        del weights  # Random ones are a second copy of the model.
        with Stopwatch() as watch:
            served, steps = runner.serve(model, params, jobs, streams=streams)
        results = results | served

    for index, request in enumerate(requests):
        if args.json:
            print(formats.as_json(results[index]))
        elif streams:
            note(f"({formats.describe_settings(request)}; finish: {results[index].finish})")
        elif results[index].finish != "refused":
            has_text = model.pretrained is not None
            print(formats.as_text(index + 1, request, results[index], has_text=has_text))
    if args.trace and steps:
        drawing = draw_trace(steps, shutil.get_terminal_size().columns)
        print(drawing + "\n", file=sys.stderr if args.json else sys.stdout)
    elif args.trace:
        note("There is no schedule to draw: only greedy and sampled requests are batched.")
    sys.stdout.flush()
    for job in jobs:
        _note_error(job.index, results[job.index])
    if jobs:
        tokens = sum(len(result.tokens) for result in results.values())
        note(_describe_speed(tokens, watch, args.implementation))

    finishes = {result.finish for result in results.values()}
    return 2 if "refused" in finishes else 1 if "error" in finishes else 0


def _note_error(index: int, result: Result) -> None:
    if result.error:
        verb = "was refused" if result.finish == "refused" else "failed"
        note(f"jaxdecode: request {index + 1} {verb}: {result.error}")


def _describe_speed(tokens: int, watch: Stopwatch, implementation: str) -> str:
    running = max(watch.seconds - watch.compile_seconds, 1e-3)
    return (
        f"{tokens} tokens in {running:.1f} s on {jax.devices()[0].device_kind} "
        f"({path_of(implementation)}): "
        f"{tokens / running:.1f} tokens per second, plus {watch.compile_seconds:.1f} s to compile"
    )
