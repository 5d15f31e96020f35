"""Safe text, progress and timing for the terminal."""

import contextlib
import importlib.util
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

# Control characters but tab and newline, and the overrides that reorder the text around them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with its control codes spelled out, so that a terminal shows them and obeys none."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def note(message: str) -> None:
    """Prints one line to stderr."""
    print(printable(message).replace("\n", r"\n"), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal, or else one line. Yields a function that advances it."""
    if not sys.stderr.isatty() or not importlib.util.find_spec("rich"):
        note(description)
        yield lambda amount: None
        return

    import rich.console
    import rich.progress

    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda amount: bar.advance(task, amount)


class Stopwatch:
    """Times a `with` block, and the part of it that JAX spent tracing and compiling."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> "Stopwatch":
        jax.monitoring.register_event_time_span_listener(self._record)
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds = time.perf_counter() - self._start
        jax.monitoring.unregister_event_time_span_listener(self._record)

    @property
    def compile_seconds(self) -> float:
        total = covered = 0.0
        for start, end in sorted(self._spans):  # Traces nest, so spans overlap.
            total += max(end - max(start, covered), 0)
            covered = max(covered, end)
        return total

    def _record(self, event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if "/compile/" in event:
            self._spans.append((start_time, end_time))
