"""`--compile-only`: each op beside its baselines, for an H100 and a TPU that need not be here."""

import dataclasses
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxdecode.bench import compiled, lowered, machine_code
from jaxdecode.bench.case import Case, Setup
from jaxdecode.bench.output import Table
from jaxdecode.bench.suites import SUITES
from jaxdecode.core.backend import Implementation

_OURS, _OUR_XLA = "jaxdecode", "jaxdecode, XLA"
_H100_FIGURES = ("launches", "loops", "host_reads", "scratch", "registers", "spills", "widest_load")
_WIDTHS = {"scratch": len("999,999,999"), "code": len("999,999")}  # Wider than their names.
_H100_HEADING = f"""\
Compiled by JAX {{jax}} for the {compiled.H100.name}, V = {{vocab}}. Nothing was run.
launches: kernels, fusions and copies. host reads: branches and loops whose predicate XLA reads on
the host. Each counts one inside a loop once. scratch: bytes.
registers, spills, widest load and code (the last three in bytes): the most of any Pallas kernel.
seconds: to trace, lower and compile here. Programs reuse the work of those before them."""
_TPU_FIGURES = ("longest_sort", "longest_top_k", "partial_gathers")
_TPU_HEADING = f"""\
Lowered by JAX {{jax}} for a {lowered.TPU.device_kind}, V = {{vocab}}. Nothing was compiled or run.
longest sort, longest top k: in entries of a row. A top k of integers counts as a sort.
partial gathers: those of part of an axis, each of which a TPU runs as a loop."""


class Target(NamedTuple):
    """A device to describe programs for."""

    platform: str
    heading: str
    columns: Sequence[str]
    figures: Callable[..., dict[str, float | None]]  # Of a function and its arguments.


class Program(NamedTuple):
    case: Case
    name: str
    fn: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    batch: int
    dtype: str
    program: str
    figures: dict[str, float | None]

    def cells(self) -> dict[str, str]:
        names = {name: str(getattr(self, name)) for name in ("op", "batch", "dtype", "program")}
        known = {name: value for name, value in self.figures.items() if value is not None}
        return names | {name.replace("_", " "): f"{value:,}" for name, value in known.items()}


def programs(suite: str, setup: Setup, target: Target) -> list[Program]:
    """A suite's distinct programs. A traced setting appears only if it brings a new one."""

    def each(implementation: Implementation, ours: str) -> Iterator[Program]:
        how = dataclasses.replace(setup, platform=target.platform, implementation=implementation)
        for case in (case for case in SUITES[suite](how) if not case.on_host):
            yield Program(case, ours, case.fn)
            if ours == _OURS:
                stock = [rival for rival in case.rivals if not rival.peer and rival.inputs is None]
                yield from (Program(case, rival.name, rival.fn) for rival in stock)

    implementation = setup.implementation if target is H100 else "xla"
    found = list(each(implementation, _OURS))
    if implementation == "auto":
        found += each("xla", _OUR_XLA)
    distinct: dict[Any, Program] = {}
    for program in found:
        leaves = jax.tree.leaves(_arguments(program.case))
        distinct.setdefault((program.fn, *((x.shape, x.dtype) for x in leaves)), program)
    return list(distinct.values())


def describe(program: Program, target: Target) -> Row:
    case, name, fn = program
    return Row(case.name, case.batch, case.dtype, name, target.figures(fn, *_arguments(case)))


def table_for(programs: Sequence[Program], target: Target) -> Table:
    return Table(
        {"op": max(len(p.case.name) for p in programs), "batch": 0, "dtype": len("bfloat16")}
        | {"program": max(len(p.name) for p in programs)}
        | {name.replace("_", " "): _WIDTHS.get(name, 0) for name in target.columns}
    )


def _arguments(case: Case) -> tuple[Any, ...]:
    return next(iter(case.inputs.values()))()


def _h100_figures(fn: Callable[..., Any], *args: Any) -> dict[str, float | None]:
    program = compiled.describe(fn, *args)
    figures = {figure: getattr(program, figure) for figure in _H100_FIGURES}
    try:
        figures["code"] = max(map(machine_code.size, program.kernels), default=None)
    except (OSError, subprocess.CalledProcessError):  # XLA may have a `ptxas` that we cannot find.
        figures["code"] = None
    return figures | {"seconds": round(program.seconds, 1)}


def _tpu_figures(fn: Callable[..., Any], *args: Any) -> dict[str, float | None]:
    program = lowered.describe(fn, *args)
    return {figure: getattr(program, figure) for figure in _TPU_FIGURES}


H100 = Target("gpu", _H100_HEADING, (*_H100_FIGURES, "code", "seconds"), _h100_figures)
TPU = Target("tpu", _TPU_HEADING, _TPU_FIGURES, _tpu_figures)
