"""Prints results as they come, so that a run which is cut short has still reported its work."""

import dataclasses
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxdecode.bench.case import Case


class Table:
    """A plain-text table, which is also valid Markdown. The columns' widths are set up front."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self._widths = {name: max(width, len(name)) for name, width in widths.items()}

    def header(self) -> str:
        rule = {name: "-" * width for name, width in self._widths.items()}
        return self.rows([{name: name for name in self._widths}, rule])

    def rows(self, rows: Sequence[Mapping[str, str]]) -> str:
        return "\n".join(
            "| " + " | ".join(row.get(name, "").ljust(n) for name, n in self._widths.items()) + " |"
            for row in rows
        )


class Report:
    """Prints text, or one JSON object: `about`, records under `name`, a line each, and failures.

    It goes on after a case fails, since time on a GPU may be short.
    """

    def __init__(self, about: Mapping[str, Any], name: str, *, as_json: bool) -> None:
        self.failures: list[dict[str, Any]] = []
        self._as_json, self._separator = as_json, ""
        self._json(json.dumps({**about, name: []}).removesuffix("]}"))

    def text(self, text: str) -> None:
        if not self._as_json:
            print(text, flush=True)

    def attempt(self, case: Case, work: Callable[..., Any], *args: Any) -> Any:
        """Records and returns the dataclass that `work(*args)` gives, or None if it raises."""
        try:
            result = work(*args)
        except Exception as error:
            why = one_line(error)
            print(f"FAILED: {case.name}, batch {case.batch}, {case.dtype}: {why}", file=sys.stderr)
            where = {name: getattr(case, name) for name in ("op", "setting", "batch", "dtype")}
            self.failures.append(where | {"error": why})
            return None
        self._json(self._separator + json.dumps(dataclasses.asdict(result)))
        self._separator = ","
        return result

    def section(self, name: str) -> None:
        """The records from here on go under `name`."""
        self._json(f"], {json.dumps(name)}: [")
        self._separator = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.failures:
            self.text(f"{len(self.failures)} FAILED, and are missing above.")
        self._json(f'], "failures": {json.dumps(self.failures)}}}')

    def _json(self, line: str) -> None:
        if self._as_json:
            print(line, flush=True)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
