"""Draws each op's time beside its baselines'. It needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxdecode.bench.measure import Result

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())
_WIDTH_INCHES, _ROW_INCHES, _MARGIN_INCHES = 10, 0.3, 2


def draw(results: Sequence[Result], title: str, path: Path) -> bool:
    """Saves a line for each op and setting that has a baseline, if any has.

    It shows the typical inputs, at the largest batch and in the first dtype.
    """
    compared = [r for r in results if r.comparisons and r.dtype == results[0].dtype]
    if not compared:
        return False
    batch = max(result.batch for result in compared)
    lines = {f"{r.op} {r.setting}": r for r in compared if r.batch == batch}
    height = _MARGIN_INCHES + _ROW_INCHES * len(lines)
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="milliseconds per call")
    axes.set_title(f"{title}, {results[0].dtype}, batch {batch}")
    for label, points in _points(lines).items():
        style = "k*" if label == "jaxdecode" else "o"
        axes.plot(list(points.values()), list(points), style, markersize=9, label=label)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, fontsize="small")
    figure.savefig(path)
    return True


def _points(lines: dict[str, Result]) -> dict[str, dict[str, float]]:
    """For the library and then each baseline, its milliseconds on each line."""
    points: dict[str, dict[str, float]] = {}
    for name, result in lines.items():
        rivals = {comparison.rival: comparison.seconds for comparison in result.comparisons}
        for label, seconds in ({"jaxdecode": result.seconds} | rivals).items():
            points.setdefault(label, {})[name] = 1e3 * next(iter(seconds.values()))
    return points
