"""A flag for each key of a request, and the table of those that were given."""

import argparse
import io
import sys
import tomllib
from collections.abc import Mapping
from typing import Any, get_args

from jaxdecode.demo.errors import InputError
from jaxdecode.demo.request import KEYS
from jaxdecode.demo.table import PAST_LIMITS, Strings, Table

_MAX_PROMPT_CHARS = 1 << 22  # About a million tokens.


def flag(key: str) -> str:
    return "--" + {"images": "image", "choices": "choice"}.get(key, key).replace("_", "-")


class Flags(Table):
    """Its errors name flags, and not keys, unless `sources` says that a key came from elsewhere."""

    def __init__(
        self, entries: Mapping[str, Any], where: str, sources: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(entries, where)
        self._sources = sources or {}

    def name(self, key: str) -> str:
        return self._sources.get(key) or flag(key)

    def error(self, message: str) -> InputError:
        return InputError(message)


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a request, in place of a config",
        "What is not given comes from the checkpoint's generation_config.json.",
    )
    by_type: dict[Any, dict[str, Any]] = {
        str | None: {"type": _text, "metavar": "TEXT"},
        get_args(Strings)[0]: {"type": _text, "metavar": "TEXT", "action": "append"},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        bool: {"action": argparse.BooleanOptionalAction},
    }
    for key, hint in KEYS.items():
        kind, _, purpose = get_args(hint)
        options = by_type.get(kind, {"type": _toml_value, "metavar": "VALUE"})
        purpose += "; may be repeated" * (options.get("action") == "append")
        if key == "images":  # A file's name need not be UTF-8.
            options = options | {"type": str, "metavar": "FILE"}
        group.add_argument(flag(key), dest=key, help=purpose, **options)


def given_keys(args: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key in KEYS if (value := getattr(args, key)) is not None}


def read_prompt(argument: str) -> str:
    """The text of --prompt. Standard input loses the newline that ends its last line."""
    text = _read_stdin() if argument == "-" else argument
    if len(text) > _MAX_PROMPT_CHARS:
        raise InputError(f"the prompt is too long: it may have {_MAX_PROMPT_CHARS:,} characters.")
    return text.removesuffix("\n") if argument == "-" else text


def _read_stdin() -> str:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        return sys.stdin.read(_MAX_PROMPT_CHARS + 1) if sys.stdin else ""
    except UnicodeError:
        raise InputError("the prompt is not UTF-8 text; save it as UTF-8.") from None


def _text(text: str) -> str:
    try:
        text.encode()  # An argument's bad bytes get this far, as lone surrogates.
    except UnicodeError:
        raise argparse.ArgumentTypeError("it is not UTF-8 text") from None
    return text


def _toml_value(text: str) -> Any:
    """What is not TOML is a bare word, which the key's own check takes or refuses."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    except (RecursionError, ValueError):
        raise argparse.ArgumentTypeError(PAST_LIMITS.rstrip(".")) from None
