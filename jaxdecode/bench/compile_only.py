"""`--compile-only`: each op beside its baselines, as compiled for an H100 that need not be here."""

import dataclasses
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxdecode.bench import compiled, machine_code
from jaxdecode.bench.case import Case
from jaxdecode.bench.output import Table

_FIGURES = ("launches", "loops", "host_reads", "scratch", "registers", "spills", "widest_load")
_LEGEND = """\
launches: kernels, fusions and copies. host reads: branches and loops whose predicate XLA reads on
the host. Each counts one inside a loop once. scratch: bytes.
registers, spills, widest load and code (the last three in bytes): the most of any Pallas kernel.
seconds: to trace, lower and compile here. Programs reuse the work of those before them."""
_FIGURE_WIDTH = len("999,999,999")


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    batch: int
    dtype: str
    program: str
    figures: dict[str, float | None]

    def cells(self) -> dict[str, str]:
        names = {
            "op": self.op,
            "batch": str(self.batch),
            "dtype": self.dtype,
            "program": self.program,
        }
        known = {name: value for name, value in self.figures.items() if value is not None}
        return names | {name.replace("_", " "): f"{value:,}" for name, value in known.items()}


def distinct_programs(cases: Iterable[Case]) -> Iterator[tuple[Case, str, Callable[..., Any]]]:
    """Each with its case and its name. A traced setting appears only if it brings a new one."""
    seen: set[Any] = set()
    for case in cases:
        stock = {r.name: r.fn for r in case.rivals if not r.peer and r.inputs is None}
        types = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(_arguments(case)))
        for name, fn in ({"jaxdecode": case.fn} | stock).items():
            if (fn, types) not in seen:
                seen.add((fn, types))
                yield case, name, fn


def describe(case: Case, name: str, fn: Callable[..., Any]) -> Row:
    program = compiled.describe(fn, *_arguments(case))
    figures = {figure: getattr(program, figure) for figure in _FIGURES}
    try:
        figures["code"] = max(map(machine_code.size, program.kernels), default=None)
    except (OSError, subprocess.CalledProcessError):  # XLA may have a `ptxas` that we cannot find.
        figures["code"] = None
    figures["seconds"] = round(program.seconds, 1)
    return Row(case.name, case.batch, case.dtype, name, figures)


def heading(vocab: int) -> str:
    target = f"the {compiled.H100.name}, V = {vocab}"
    return f"Compiled by JAX {jax.__version__} for {target}. Nothing was run.\n{_LEGEND}"


def table_for(cases: Sequence[Case]) -> Table:
    programs = ["jaxdecode", *(r.name for case in cases for r in case.rivals if not r.peer)]
    return Table(
        {"op": max(len(case.name) for case in cases), "batch": 0, "dtype": len("bfloat16")}
        | {"program": max(map(len, programs))}
        | dict.fromkeys((name.replace("_", " ") for name in _FIGURES), 0)
        | {"scratch": _FIGURE_WIDTH, "code": len("999,999"), "seconds": 0}
    )


def _arguments(case: Case) -> tuple[Any, ...]:
    return next(iter(case.inputs.values()))()
