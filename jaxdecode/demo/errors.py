"""The error that the command line prints as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A problem with a config, a checkpoint or a request, which the user can fix."""


def suggest(name: str, known: Iterable[str], what: str) -> str:
    """A sentence that offers the nearest of `known`, or lists them all when none is near."""
    options = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), options, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"The {what} are {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """The gist of another library's message, which often runs to a paragraph."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
