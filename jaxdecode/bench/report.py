"""Puts timed results into words and table cells."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxdecode.bench.case import Case
from jaxdecode.bench.measure import Comparison, Result, Target
from jaxdecode.bench.output import Table
from jaxdecode.bench.timing import CHAIN

_LEGEND = (
    "time and speedup: on peaked logits. worst: the worse of peaked and flat, which decides each"
    " target.\nof copy: the least bytes that the op must move, per second, as a share of the copy"
    " bandwidth.\nOver many keys, time is the median key's, and worst time the slowest key's."
)
_CHAINED = f"\nchained: the worse wall time per call, over {CHAIN} calls in one compiled loop."
_TIME_WIDTH, _TARGET_WIDTH = 7, 38


def table_for(cases: Sequence[Case], *, chained: bool) -> Table:
    rivals = [rival.name for case in cases for rival in case.rivals]
    times = ("time", "worst time", "chained") if chained else ("time", "worst time")
    return Table(
        {"op": max(len(case.name) for case in cases), "batch": 0, "dtype": len("bfloat16")}
        | dict.fromkeys(times, _TIME_WIDTH)
        | {"of copy": 0, "against": max(map(len, rivals), default=0), "its time": _TIME_WIDTH}
        | {"speedup": 0, "worst": _TIME_WIDTH, "target": _TARGET_WIDTH}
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
    """How many targets were met, each miss, and each peer that could not run."""
    targets = [(result, label, target) for result in results for label, target in _targets(result)]
    met = sum(target.met for *_, target in targets)
    lines = [f"{met} of {len(targets)} targets met." if targets else "No target applies here."]
    lines += [
        f"- {_name(result)}, batch {result.batch}, {result.dtype}{label}: {_verdict(target)}"
        for result, label, target in targets
        if not target.met
    ]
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


def _name(result: Result) -> str:
    return f"{result.op} {result.setting}".strip()


def _targets(result: Result) -> Iterator[tuple[str, Target]]:
    yield from ((f", against {c.rival}", c.target) for c in result.comparisons if c.target)
    yield from (("", target) for target in result.targets)


def rows(result: Result) -> list[dict[str, str]]:
    """A row for each comparison or target, the first with the library's own figures."""
    times = list(result.seconds.values())
    ours = {"op": _name(result), "batch": str(result.batch), "dtype": result.dtype}
    ours["time"] = duration(times[0])
    if len(times) > 1:
        ours["worst time"] = duration(max(times))
    if result.chained_seconds:
        ours["chained"] = duration(max(result.chained_seconds.values()))
    if result.bandwidth_share is not None:
        ours["of copy"] = f"{result.bandwidth_share:.0%}"
    others = [_cells(comparison) for comparison in result.comparisons]
    first, *rest = others + [{"target": _verdict(target)} for target in result.targets] or [{}]
    return [ours | first, *rest]


def _cells(comparison: Comparison) -> dict[str, str]:
    speedups = list(comparison.speedup.values())
    return {
        "against": comparison.rival,
        "its time": duration(next(iter(comparison.seconds.values()))),
        "speedup": f"{_figure(speedups[0])}x",
        "worst": f"{_figure(min(speedups))}x" if len(speedups) > 1 else "",
        "target": _verdict(comparison.target) if comparison.target else "",
    }


def _verdict(target: Target) -> str:
    measured, bound = _figure(target.measured), f"{target.bound:g}"
    detail = {
        "speedup": f"{measured}x, needs {bound}x",
        "cost": f"{measured}x its time, limit {bound}x",
        "first call": f"first call {measured} s, limit {bound} s",
        "memory": f"{measured}x its memory, limit {bound}x",
        "bandwidth": f"{target.measured:.0%} of copy, needs {target.bound:.0%}",
    }[target.quantity]
    return f"{'met' if target.met else 'MISSED'}: {detail}"


def _figure(value: float) -> str:
    """Three significant figures, never with an exponent above zero."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
