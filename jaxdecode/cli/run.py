"""`jaxdecode run`: takes a config from its file to its printed results."""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

import jax

import jaxdecode
from jaxdecode.cli import report
from jaxdecode.cli.terminal import Stopwatch, note, progress
from jaxdecode.cli.trace import draw_trace
from jaxdecode.core.implementation import IMPLEMENTATIONS
from jaxdecode.demo import runner
from jaxdecode.demo.config import (
    find_config,
    parse_config,
    read_toml,
    shipped_configs,
    shipped_folder,
    summary,
)
from jaxdecode.demo.errors import InputError
from jaxdecode.demo.model import Model
from jaxdecode.demo.ops import run_ops
from jaxdecode.demo.result import Result

_EXAMPLES = """\
examples:
  jaxdecode run greedy --trace
  jaxdecode run greedy --implementation interpret
  jaxdecode run my-requests.toml --json > results.jsonl"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{_shipped_configs()}\n\n{_EXAMPLES}"
    parser.add_argument(
        "config", nargs="?", metavar="CONFIG", help="a TOML file, or the name of a shipped config"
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
        help="auto (the default) uses the kernels on an NVIDIA GPU; interpret runs them on the CPU",
    )


def run(args: argparse.Namespace) -> int:
    if args.list or args.config is None:
        print(f"{_shipped_configs()}\n\nRun one with: jaxdecode run NAME")
        return 0
    path = find_config(args.config)
    return _run_config(
        path, as_json=args.json, trace=args.trace, implementation=args.implementation
    )


def _shipped_configs() -> str:
    shipped = shipped_configs()
    lines = [f"  {name:<10} {summary(path)}" for name, path in shipped.items()]
    return "\n".join([f"shipped configs, in {shipped_folder()}:", *lines])


def _run_config(path: Path, *, as_json: bool, trace: bool, implementation: Any) -> int:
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
            served, steps = runner.serve(model, params, jobs, implementation, progress)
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


def _describe_speed(tokens: int, watch: Stopwatch) -> str:
    running = max(watch.seconds - watch.compile_seconds, 1e-3)
    return (
        f"{tokens} tokens in {running:.1f} s on {jax.devices()[0].device_kind}: "
        f"{tokens / running:.1f} tokens per second, plus {watch.compile_seconds:.1f} s to compile"
    )
