"""Prints results as they come, so that a run which is cut short has still reported its work."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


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


class Text:
    """Prints the text, and drops the records."""

    def text(self, text: str) -> None:
        print(text, flush=True)

    def record(self, record: Mapping[str, Any]) -> None:
        pass

    def section(self, name: str) -> None:
        pass

    def close(self, failures: Sequence[Mapping[str, Any]]) -> None:
        pass


class Json(Text):
    """Prints one JSON object: `about`, the records under `name`, a line each, and the failures."""

    def __init__(self, about: Mapping[str, Any], name: str) -> None:
        print(json.dumps({**about, name: []}).removesuffix("]}"), flush=True)
        self._separator = ""

    def text(self, text: str) -> None:
        pass

    def record(self, record: Mapping[str, Any]) -> None:
        print(self._separator + json.dumps(record), flush=True)
        self._separator = ","

    def section(self, name: str) -> None:
        """The records from here on go under `name`."""
        print(f"], {json.dumps(name)}: [", flush=True)
        self._separator = ""

    def close(self, failures: Sequence[Mapping[str, Any]]) -> None:
        print(f'], "failures": {json.dumps(failures)}}}', flush=True)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
