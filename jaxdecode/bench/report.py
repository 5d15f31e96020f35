"""Prints results as plain-text tables, which are also valid Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxdecode.bench.measure import Comparison, Result, Target

_COLUMNS = (
    *("op", "batch", "dtype", "time", "worst", "of copy"),
    *("against", "its time", "speedup", "worst", "target"),
)
_LEGEND = (
    "time and speedup: on peaked logits. worst: the worse of peaked and flat, which decides each"
    " target.\nof copy: the least bytes that the op must move, per second, as a share of the copy"
    " bandwidth."
)


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, without those that are empty in every row."""
    kept = [i for i in range(len(columns)) if any(row[i] for row in rows)]
    widths = {i: max(len(row[i]) for row in (columns, *rows)) for i in kept}
    rule = ["-" * widths.get(i, 0) for i in range(len(columns))]
    return "\n".join(
        "| " + " | ".join(row[i].ljust(widths[i]) for i in kept) + " |"
        for row in (columns, rule, *rows)
    )


def heading(about: Mapping[str, Any]) -> str:
    gigabytes = about["copy_bytes_per_second"] / 1e9
    return (
        f"jaxdecode {about['jaxdecode']}, JAX {about['jax']}, {about['device']}, "
        f"V = {about['vocab']}, implementation {about['implementation']}.\n"
        f"Copy bandwidth: {_figure(gigabytes)} GB/s, read plus written.\n{_LEGEND}"
    )


def results_table(results: Sequence[Result]) -> str:
    return table(_COLUMNS, [row for result in results for row in _rows(result)])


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


def _rows(result: Result) -> Iterator[list[str]]:
    times = list(result.seconds.values())
    ours = [
        _name(result),
        str(result.batch),
        result.dtype,
        duration(times[0]),
        duration(max(times)) if len(times) > 1 else "",
        "" if result.bandwidth_share is None else f"{result.bandwidth_share:.0%}",
    ]
    others = [_cells(comparison) for comparison in result.comparisons]
    others += [["", "", "", "", _verdict(target)] for target in result.targets]
    for index, cells in enumerate(others or [[""] * 5]):
        yield (ours if index == 0 else [""] * len(ours)) + cells


def _cells(comparison: Comparison) -> list[str]:
    speedups = list(comparison.speedup.values())
    return [
        comparison.rival,
        duration(next(iter(comparison.seconds.values()))),
        f"{_figure(speedups[0])}x",
        f"{_figure(min(speedups))}x" if len(speedups) > 1 else "",
        _verdict(comparison.target) if comparison.target else "",
    ]


def _verdict(target: Target) -> str:
    measured, bound = _figure(target.measured), f"{target.bound:g}"
    detail = {
        "speedup": f"{measured}x, needs {bound}x",
        "cost": f"{measured}x its time, limit {bound}x",
        "memory": f"{measured}x its memory, limit {bound}x",
        "bandwidth": f"{target.measured:.0%} of copy, needs {target.bound:.0%}",
    }[target.quantity]
    return f"{'met' if target.met else 'MISSED'}: {detail}"


def _figure(value: float) -> str:
    """Three significant figures, never with an exponent above zero."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
