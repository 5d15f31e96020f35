"""`--compile-only`: each op beside its baselines, as compiled for an H100 that need not be here."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxdecode.bench import compiled, report
from jaxdecode.bench.case import Case

_FIGURES = ("launches", "loops", "scratch", "registers", "spills", "widest_load")
_LEGEND = (
    "launches: kernels, fusions and copies, counting one inside an XLA loop or branch once. "
    "scratch: bytes.\nregisters, spills and widest load (both in bytes): of the Pallas kernels."
)


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    batch: int
    dtype: str
    program: str
    figures: dict[str, int | None]


def describe(cases: Iterable[Case]) -> Iterator[Row]:
    """A row for each distinct program. A traced setting appears only if it brings a new one."""
    seen: set[Any] = set()
    for case in cases:
        args = next(iter(case.inputs.values()))()
        types = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(args))
        stock = {r.name: r.fn for r in case.rivals if not r.peer and r.inputs is None}
        for name, fn in ({"jaxdecode": case.fn} | stock).items():
            if (fn, types) not in seen:
                seen.add((fn, types))
                program = compiled.describe(fn, *args)
                figures = {figure: getattr(program, figure) for figure in _FIGURES}
                yield Row(
                    f"{case.op} {case.setting}".strip(), case.batch, case.dtype, name, figures
                )


def text(rows: Sequence[Row], vocab: int) -> str:
    columns = ("op", "batch", "dtype", "program", *(name.replace("_", " ") for name in _FIGURES))
    cells = [
        [row.op, str(row.batch), row.dtype, row.program]
        + ["" if value is None else f"{value:,}" for value in row.figures.values()]
        for row in rows
    ]
    heading = f"Compiled by JAX {jax.__version__} for the {compiled.H100.name}, V = {vocab}."
    return f"{heading} Nothing was run.\n{_LEGEND}\n\n{report.table(columns, cells)}"
