"""Puts timed results into words and table cells."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxdecode.bench.case import Case
from jaxdecode.bench.measure import Comparison, Result
from jaxdecode.bench.output import Table
from jaxdecode.bench.timing import CHAIN

_LEGEND = (
    "time and speedup: on peaked logits. worst: the worse of peaked and flat.\n"
    "of copy: the least bytes that the op must move, per second, as a share of the copy"
    " bandwidth.\nOver many keys, time is the median key's, and worst time the slowest key's."
)
_CHAINED = f"\nchained: the worse wall time per call, over {CHAIN} calls in one compiled loop."
_TIME_WIDTH = 7


def table_for(cases: Sequence[Case], *, chained: bool) -> Table:
    rivals = [rival.name for case in cases for rival in case.rivals]
    times = ("time", "worst time", "chained") if chained else ("time", "worst time")
    return Table(
        {"op": max(len(case.name) for case in cases), "batch": 0, "dtype": len("bfloat16")}
        | dict.fromkeys(times, _TIME_WIDTH)
        | {"of copy": 0, "against": max(map(len, rivals), default=0), "its time": _TIME_WIDTH}
        | {"speedup": 0, "worst": _TIME_WIDTH}
        | ({"memory": 0} if any(case.memory for case in cases) else {})
        | ({"first call": 0} if any(case.first_call for case in cases) else {})
    )


def heading(about: Mapping[str, Any]) -> str:
    gigabytes = about["copy_bytes_per_second"] / 1e9
    return (
        f"jaxdecode {about['jaxdecode']}, JAX {about['jax']}, {about['device']}, "
        f"V = {about['vocab']}, implementation {about['implementation']}, "
        f"which runs {about['path']}.\n"
        f"Copy bandwidth: {_figure(gigabytes)} GB/s, read plus written.\n{_LEGEND}"
    ) + (_CHAINED if about["platform"] != "cpu" else "")


def summary(results: Sequence[Result]) -> str:
    """Which clocks were read, and each peer that could not run."""
    lines = []
    clocks = {"device": "the GPU's kernels and copies", "host": "wall time, dispatch included"}
    for clock, meaning in clocks.items():
        if count := sum(result.clock == clock for result in results):
            lines.append(f"Timed in {count} of {len(results)} cases: {meaning}.")
    not_run = {name: why for result in results for name, why in result.not_run.items()}
    return "\n".join(lines + [f"Not run: {name} ({why})" for name, why in not_run.items()])


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{_figure(seconds / scale)} {unit}"
    return f"{_figure(seconds * 1e6)} us"


def rows(result: Result) -> list[dict[str, str]]:
    """A row for each comparison, the first with the library's own figures."""
    times = list(result.seconds.values())
    ours = {
        "op": f"{result.op} {result.setting}".strip(),
        "batch": str(result.batch),
        "dtype": result.dtype,
    }
    ours["time"] = duration(times[0])
    if len(times) > 1:
        ours["worst time"] = duration(max(times))
    if result.chained_seconds:
        ours["chained"] = duration(max(result.chained_seconds.values()))
    if result.bandwidth_share is not None:
        ours["of copy"] = f"{result.bandwidth_share:.0%}"
    if result.memory_ratio is not None:
        ours["memory"] = f"{_figure(result.memory_ratio)}x"
    if result.first_call_seconds is not None:
        ours["first call"] = duration(result.first_call_seconds)
    first, *rest = [_cells(comparison) for comparison in result.comparisons] or [{}]
    return [ours | first, *rest]


def _cells(comparison: Comparison) -> dict[str, str]:
    speedups = list(comparison.speedup.values())
    return {
        "against": comparison.rival,
        "its time": duration(next(iter(comparison.seconds.values()))),
        "speedup": f"{_figure(speedups[0])}x",
        "worst": f"{_figure(min(speedups))}x" if len(speedups) > 1 else "",
    }


def _figure(value: float) -> str:
    """Three significant figures, never with an exponent above zero."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
