"""Reads the command line, and hands it to a command."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

import jaxdecode
from jaxdecode.cli.errors import exit_status
from jaxdecode.demo.errors import InputError, suggest

_EXAMPLES = """\
examples:
  jaxdecode run --prompt "Why is the sky blue?"
  jaxdecode run demo          generate text: greedily, with min-p and with beams
  jaxdecode run ops           see what each op returns, with no download
  jaxdecode run               list the shipped configs
  jaxdecode check             compare the kernels and the C++ with plain JAX
  jaxdecode bench             time each op beside its baselines
  jaxdecode bench --serving   time the batching loop beside transformers"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every letter.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")  # Or it asks for PyTorch.
    return exit_status(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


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
    for name, purpose in (
        ("run", "generate text from a prompt or a config, or call ops"),
        ("bench", "time the ops, or the batching loop"),
        ("check", "compare the kernels and the C++ with plain JAX"),
    ):
        description = purpose[0].upper() + purpose[1:] + "."
        command = commands.add_parser(
            name, help=purpose, description=description, formatter_class=layout
        )
        if name in argv:  # Only `run` needs msgspec, so the others work with JAX alone.
            module = importlib.import_module(f"jaxdecode.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)

    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        from jaxdecode.demo import config

        is_config = argv[0].endswith(".toml") or argv[0] in config.shipped_configs()
        hint = suggest(argv[0], commands.choices, "commands")
        hint = f"Did you mean 'jaxdecode run {argv[0]}'?" if is_config else hint
        raise InputError(f"unknown command {argv[0]!r}. {hint} To give a prompt, use run --prompt.")
    try:
        args = parser.parse_args(argv)
    finally:
        sys.stdout.flush()  # --help exits from here, and its pipe may be closed too.
    if args.command is None:
        parser.print_help()
        return 0
    return args.handler(args)
