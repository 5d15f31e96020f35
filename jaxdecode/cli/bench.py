"""`jaxdecode bench`: its arguments, and the run that prints each result as it comes."""

import argparse
import dataclasses
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jaxdecode
from jaxdecode.bench import compile_only, compiled, lowered, timing, wording
from jaxdecode.bench.case import DTYPES, USUAL_VOCAB, Setup, cores
from jaxdecode.bench.measure import Result, measure
from jaxdecode.bench.output import Report
from jaxdecode.bench.suites import DEFAULT, SUITES
from jaxdecode.cli import serving
from jaxdecode.cli.errors import path_of
from jaxdecode.demo.errors import InputError
from jaxdecode.native import library

_CPU_BATCHES, _ACCELERATOR_BATCHES, _COMPILED_BATCHES = (1, 32), (1, 32, 128), (32,)
_QUICK = timing.Effort(rounds=1, turn_seconds=0.01, cache_bytes=1 << 16)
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
    add("--vector-bits", type=int, choices=(128, 256), help="hold the native call to this width")
    add("--peers", action="store_true", help="also time PyTorch, and FlashInfer on a GPU")
    add("--quick", action="store_true", help="one short round on cached inputs")
    add("--json", action="store_true", help="print one JSON object in place of the tables")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--plot", type=Path, metavar="FILE", help="draw times beside baselines (matplotlib)")
    mode("--compile-only", action="store_true", help="describe the H100 and TPU programs")


def _run_suites(args: argparse.Namespace) -> int:
    for name in args.suites:
        if name not in SUITES:
            raise InputError(f"there is no suite {name!r}. Choose from: {', '.join(SUITES)}")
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
    def describe_for(target: compile_only.Target) -> None:
        out.text(target.heading.format(jax=jax.__version__, vocab=setup.vocab))
        for name in names:
            programs = compile_only.programs(name, setup, target)
            table = compile_only.table_for(programs, target)
            out.text(f"\n{table.header()}")
            for program in programs:
                if row := out.attempt(program.case, compile_only.describe, program, target):
                    out.text(table.rows([row.cells()]))

    about = _about(setup) | {"device": compiled.H100.name, "tpu": lowered.TPU.device_kind}
    with Report(about, "programs", as_json=args.json) as out:
        if reason := compiled.unavailable():
            print(f"jaxdecode bench: {reason}", file=sys.stderr)
        else:
            describe_for(compile_only.H100)
            out.text("")
        out.section("tpu_programs")
        describe_for(compile_only.TPU)
    return 1 if out.failures else 0


def _time(names: list[str], setup: Setup, args: argparse.Namespace) -> int:
    path = path_of(setup.implementation)
    draw = _plotter(args.plot) if args.plot else None
    if args.vector_bits:
        if library.MISSING:
            raise InputError(f"--vector-bits needs the native call, but {library.MISSING}.")
        library.limit_vector_bits(args.vector_bits)
    effort = _QUICK if args.quick else timing.Effort()
    bandwidth = timing.copy_bandwidth(effort)
    about = _about(setup) | {"path": path, "copy_bytes_per_second": bandwidth}
    results: list[Result] = []
    with Report(about, "results", as_json=args.json) as out:
        out.text(wording.heading(about))
        for name in names:
            cases = list(SUITES[name](setup))
            table = wording.table_for(cases, chained=setup.platform != "cpu")
            out.text(f"\n{table.header()}")
            for case in cases:
                if result := out.attempt(case, measure, case, effort, bandwidth, args.peers):
                    out.text(table.rows(wording.rows(result)))
                    results.append(result)
        out.text(f"\n{wording.summary(results)}")
    title = f"{about['device']}, V = {setup.vocab}"
    if draw and not draw(results, title, args.plot) and not out.failures:
        raise InputError("no plot, as nothing had a baseline.")
    return 1 if out.failures else 0


def _plotter(path: Path) -> Callable[[list[Result], str, Path], bool]:
    """Finds what would spoil the plot before the run's minutes are spent."""
    try:
        from jaxdecode.bench import plot
    except ImportError:
        raise InputError("--plot needs matplotlib: pip install matplotlib") from None
    if path.suffix[1:].lower() not in plot.FORMATS:
        raise InputError(f"--plot needs a name that ends in one of: {', '.join(plot.FORMATS)}")
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise InputError(f"--plot cannot write {path}")
    return plot.draw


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
