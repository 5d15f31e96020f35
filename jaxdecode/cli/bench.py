"""`jaxdecode bench`: its arguments, and the run that prints each result as it comes."""

import argparse
import dataclasses
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax

import jaxdecode
from jaxdecode.bench import compile_only, compiled, output, timing, wording
from jaxdecode.bench.case import DTYPES, USUAL_VOCAB, Case, Setup, cores
from jaxdecode.bench.measure import Result, measure
from jaxdecode.bench.suites import DEFAULT, SUITES
from jaxdecode.cli import serving
from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import Checks
from jaxdecode.demo.errors import InputError

_CPU_BATCHES, _ACCELERATOR_BATCHES, _COMPILED_BATCHES = (1, 32), (1, 32, 128), (32,)
_QUICK = timing.Effort(rounds=1, turn_seconds=0.01, cache_bytes=1 << 16)
_FAILED, _USAGE_ERROR = 1, 2
_EXAMPLES = """\
examples:
  jaxdecode bench sample --batch 32
  jaxdecode bench --json > results.json
  jaxdecode bench --serving --model HuggingFaceTB/SmolLM2-135M-Instruct"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    _add_suite_arguments(parser)
    serving.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.serving is None:
        if args.model is not None:
            raise InputError("--model applies only with --serving.")
        return _run_suites(args)
    defaults = argparse.ArgumentParser()
    _add_suite_arguments(defaults)
    for name, default in vars(defaults.parse_args([])).items():
        if name not in ("json", "quick") and getattr(args, name) != default:
            raise InputError("--serving takes only a config, --model, --quick and --json.")
    return serving.run(args)


def _add_suite_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)} (default: all)")
    add("--batch", type=positive, nargs="+", help="default: 1 32, and 128 too on a GPU")
    add("--vocab", type=positive, default=USUAL_VOCAB, help=f"default: {USUAL_VOCAB}")
    add("--dtype", choices=DTYPES, nargs="+", default=DTYPES[:2], help="default: the first two")
    add("--implementation", choices=("auto", "xla", "native", "pallas"), default="auto")
    add("--peers", action="store_true", help="also time PyTorch, and FlashInfer on a GPU")
    add("--quick", action="store_true", help="one short round on cached inputs")
    add("--json", action="store_true", help="print one JSON object in place of the tables")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--plot", type=Path, metavar="FILE", help="draw times beside baselines (matplotlib)")
    mode("--compile-only", action="store_true", help="describe the H100 and TPU programs")


def _run_suites(args: argparse.Namespace) -> int:
    if problem := _problem(args):
        print(f"jaxdecode bench: {problem}", file=sys.stderr)
        return _USAGE_ERROR
    backend = "gpu" if args.compile_only else jax.default_backend()
    batches = _CPU_BATCHES if backend == "cpu" else _ACCELERATOR_BATCHES
    setup = Setup(
        backend,
        args.vocab,
        tuple(args.batch or (_COMPILED_BATCHES if args.compile_only else batches)),
        tuple(args.dtype),
        args.implementation,
    )
    names = list(dict.fromkeys(args.suites or DEFAULT))
    if args.compile_only:
        # Growth compares times, and its programs are those of the other suites.
        return _compile([n for n in names if n != "growth" or args.suites], setup, args)
    return _time(names, setup, args)


def _compile(names: list[str], setup: Setup, args: argparse.Namespace) -> int:
    def describe_for(target: compile_only.Target, run: _Run) -> None:
        run.out.text(compile_only.heading(setup.vocab, target))
        for name in names:
            programs = compile_only.programs(name, setup, target)
            table = compile_only.table_for(programs, target)
            run.out.text(f"\n{table.header()}")
            for program in programs:
                work = partial(compile_only.describe, program, target)
                if row := run.attempt(program.case, work):
                    run.out.text(table.rows([row.cells()]))

    about = _about(setup) | {"device": compiled.H100.name, "tpu": compile_only.TPU.device}
    with _Run(output.Json(about, "programs") if args.json else output.Text()) as run:
        if reason := compiled.unavailable():
            print(f"jaxdecode bench: {reason}", file=sys.stderr)
        else:
            describe_for(compile_only.H100, run)
            run.out.text("")
        run.out.section("tpu_programs")
        describe_for(compile_only.TPU, run)
    return run.status


def _time(names: list[str], setup: Setup, args: argparse.Namespace) -> int:
    effort = _QUICK if args.quick else timing.Effort()
    bandwidth = timing.copy_bandwidth(effort)
    about = _about(setup) | {
        "path": Backend.resolve(Checks("bench"), setup.implementation).path,
        "copy_bytes_per_second": bandwidth,
    }
    results: list[Result] = []
    with _Run(output.Json(about, "results") if args.json else output.Text()) as run:
        run.out.text(wording.heading(about))
        for name in names:
            cases = list(SUITES[name](setup))
            table = wording.table_for(cases, chained=setup.platform != "cpu")
            run.out.text(f"\n{table.header()}")
            for case in cases:
                if result := run.attempt(
                    case, partial(measure, case, effort, bandwidth, args.peers)
                ):
                    run.out.text(table.rows(wording.rows(result)))
                    results.append(result)
        run.out.text(f"\n{wording.summary(results)}")
    if args.plot:
        from jaxdecode.bench import plot

        if not plot.draw(results, f"{about['device']}, V = {setup.vocab}", args.plot):
            print("jaxdecode bench: no plot, as nothing had a baseline", file=sys.stderr)
            return run.status or _USAGE_ERROR
    return run.status


class _Run:
    """Goes on after a case fails, since time on a GPU may be short."""

    def __init__(self, out: output.Text) -> None:
        self.out, self.status = out, 0
        self._failures: list[dict[str, Any]] = []

    def attempt(self, case: Case, work: Callable[[], Any]) -> Any:
        """Records and returns the dataclass that `work` gives, or None if it raises."""
        try:
            result = work()
        except Exception as error:
            why, self.status = output.one_line(error), _FAILED
            print(f"FAILED: {case.name}, batch {case.batch}, {case.dtype}: {why}", file=sys.stderr)
            where = {name: getattr(case, name) for name in ("op", "setting", "batch", "dtype")}
            self._failures.append(where | {"error": why})
            return None
        self.out.record(dataclasses.asdict(result))
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._failures:
            self.out.text(f"{len(self._failures)} FAILED, and are missing above.")
        self.out.close(self._failures)


def _problem(args: argparse.Namespace) -> str | None:
    """What would spoil the run, found before its minutes are spent."""
    for name in args.suites:
        if name not in SUITES:
            return f"there is no suite {name!r}. Choose from: {', '.join(SUITES)}"
    if args.compile_only:
        return None
    try:
        Backend.resolve(Checks("bench"), args.implementation)
    except ValueError as error:
        return str(error)
    if args.plot:
        try:
            from jaxdecode.bench import plot
        except ImportError:
            return "--plot needs matplotlib: pip install matplotlib"
        if args.plot.suffix[1:].lower() not in plot.FORMATS:
            return f"--plot needs a name that ends in one of: {', '.join(plot.FORMATS)}"
        if not os.access(args.plot.parent, os.W_OK) or args.plot.is_dir():
            return f"--plot cannot write {args.plot}"
    return None


def _about(setup: Setup) -> dict[str, Any]:
    device = jax.devices()[0].device_kind
    if setup.platform == "cpu":
        device = f"{platform.machine()} CPU, {cores()} cores"
    versions = {"jaxdecode": jaxdecode.__version__, "jax": jax.__version__}
    return versions | {"device": device, **dataclasses.asdict(setup)}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
