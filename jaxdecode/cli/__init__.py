"""The command line: `jaxdecode run`, `jaxdecode bench` and `jaxdecode check`."""

import argparse
import dataclasses
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

import jaxdecode
from jaxdecode.bench import serving
from jaxdecode.cli import bench, check
from jaxdecode.cli.terminal import note
from jaxdecode.core.implementation import IMPLEMENTATIONS
from jaxdecode.demo import config, runner
from jaxdecode.demo.errors import InputError, first_line, suggest

_DEMO_MODULES = ("huggingface_hub", "jinja2", "PIL", "safetensors", "tokenizers")
_BAD_INPUT = 2
# As a shell reports a program that these signals killed.
_INTERRUPTED = 130
_BROKEN_PIPE = 141

_EXAMPLES = """\
examples:
  jaxdecode run demo          generate text: greedily, with min-p and with beams
  jaxdecode run ops           see what each op returns, with no download
  jaxdecode run               list the shipped configs
  jaxdecode check             compare every kernel with its XLA twin
  jaxdecode bench             time each op beside its baselines
  jaxdecode bench --serving   time the batching loop beside transformers"""
_RUN_EXAMPLES = """\
examples:
  jaxdecode run greedy --trace
  jaxdecode run greedy --implementation interpret
  jaxdecode run my-requests.toml --json > results.jsonl"""
_BENCH_EXAMPLES = """\
examples:
  jaxdecode bench sample --batch 32
  jaxdecode bench --json > results.json
  jaxdecode bench --serving --model HuggingFaceTB/SmolLM2-135M-Instruct"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every letter.
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except InputError as error:
        note(f"jaxdecode: {error}")
        return _BAD_INPUT
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _DEMO_MODULES:
            raise
        note(f"jaxdecode: a checkpoint needs {error.name}; run pip install 'jaxdecode[demo]'.")
        return _BAD_INPUT
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        note(
            f"jaxdecode: out of memory; try smaller sizes or a 16-bit dtype ({first_line(error)})."
        )
        return 1
    except KeyboardInterrupt:
        note("jaxdecode: interrupted.")
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes again on exit, and would complain about the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, as every other bad input is."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _dispatch(argv: Sequence[str]) -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="jaxdecode",
        description="Sampling, beam search and batching for language models in JAX.",
        epilog=_EXAMPLES,
        formatter_class=layout,
    )
    version = f"jaxdecode {jaxdecode.__version__} (JAX {jax.__version__})"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, purpose, add_arguments, handler in (
        ("run", "generate text, or call ops, from a config", _add_run_arguments, _run),
        ("bench", "time the ops, or the batching loop", _add_bench_arguments, _bench),
        ("check", "compare every kernel with its XLA twin", _add_check_arguments, check.run),
    ):
        description = purpose[0].upper() + purpose[1:] + "."
        command = commands.add_parser(
            name, help=purpose, description=description, formatter_class=layout
        )
        add_arguments(command)
        command.set_defaults(handler=handler)

    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        is_config = argv[0].endswith(".toml") or argv[0] in config.shipped_configs()
        hint = suggest(argv[0], commands.choices, "commands")
        hint = f"Did you mean 'jaxdecode run {argv[0]}'?" if is_config else hint
        raise InputError(f"unknown command {argv[0]!r}. {hint}")
    try:
        args = parser.parse_args(argv)
    finally:
        sys.stdout.flush()  # --help exits from here, and its pipe may be closed too.
    if args.command is None:
        parser.print_help()
        return 0
    return args.handler(args)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{_shipped_configs()}\n\n{_RUN_EXAMPLES}"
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


def _run(args: argparse.Namespace) -> int:
    if args.list or args.config is None:
        print(f"{_shipped_configs()}\n\nRun one with: jaxdecode run NAME")
        return 0
    path = config.find_config(args.config)
    return runner.run(path, as_json=args.json, trace=args.trace, implementation=args.implementation)


def _shipped_configs() -> str:
    shipped = config.shipped_configs()
    lines = [f"  {name:<10} {config.summary(path)}" for name, path in shipped.items()]
    return "\n".join([f"shipped configs, in {config.shipped_folder()}:", *lines])


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  jaxdecode check\n  jaxdecode check --op top_k --width 1000"
    check.add_arguments(parser)


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _BENCH_EXAMPLES
    bench.add_arguments(parser)
    group = parser.add_argument_group("the serving benchmark")
    group.add_argument(
        "--serving",
        nargs="?",
        const="serving",
        metavar="CONFIG",
        help="time a config's requests through the batching loop, beside transformers if it is "
        "installed; the default config has 32 requests and random weights",
    )
    group.add_argument(
        "--model", help="with --serving, a hub name or a folder to use in place of the config's"
    )


def _bench(args: argparse.Namespace) -> int:
    if args.serving is None:
        if args.model is not None:
            raise InputError("--model applies only with --serving.")
        return bench.run(args)
    defaults = argparse.ArgumentParser()
    bench.add_arguments(defaults)
    for name, default in vars(defaults.parse_args([])).items():
        if name not in ("json", "quick") and getattr(args, name) != default:
            raise InputError("--serving takes only a config, --model, --quick and --json.")
    path = config.find_config(args.serving)
    workload = config.parse_config(config.read_toml(path), path.parent)
    if args.model is not None:
        workload = dataclasses.replace(workload, model=config.find_model(args.model, Path()))
    return serving.run(workload, rounds=1 if args.quick else 3, as_json=args.json)
