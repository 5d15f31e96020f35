"""The error that the command line prints as one line, without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

_QUOTED_CHARS = 300  # Of another library's message, which may repeat a whole file.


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
    return lines[0][:_QUOTED_CHARS].rstrip(".:") if lines else type(error).__name__


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Reports a library's failure on the user's files. Those errors share no narrower base."""
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in a Rust extension is not even an Exception.
        reason, cause = first_line(error), error.__cause__ or error.__context__
        if cause and first_line(cause) not in reason:
            reason += f": {first_line(cause)}"
        raise InputError(f"{problem} ({reason}).") from None
