"""Draws time against batch size. It needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxdecode.bench.measure import Result

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())
_COLUMNS = 3
_PANEL_INCHES = (4.2, 3.4)


def draw(results: Sequence[Result], title: str, path: Path) -> bool:
    """Saves a panel for each op and setting that ran at several batch sizes, if any did.

    It shows the typical inputs, in the first dtype.
    """
    groups: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result.batch):
        if result.dtype == results[0].dtype:
            groups.setdefault(f"{result.op} {result.setting}", []).append(result)
    panels = {name: group for name, group in groups.items() if len(group) > 1}
    if not panels:
        return False
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    figure.suptitle(f"{title}, {results[0].dtype}")
    colors = {"jaxdecode": "black"}
    for index, (name, group) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        for label, points in _curves(group).items():
            color = colors.setdefault(label, f"C{len(colors) - 1}")
            axes.loglog(list(points), list(points.values()), "o-", label=label, color=color)
        batches = [result.batch for result in group]
        axes.set_xticks(batches, [str(batch) for batch in batches])
        axes.set_xticks([], minor=True)
        axes.set(title=name, xlabel="batch size", ylabel="milliseconds per call")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path)
    return True


def _curves(group: Sequence[Result]) -> dict[str, dict[int, float]]:
    curves: dict[str, dict[int, float]] = {}
    for result in group:
        rivals = {comparison.rival: comparison.seconds for comparison in result.comparisons}
        for label, seconds in ({"jaxdecode": result.seconds} | rivals).items():
            curves.setdefault(label, {})[result.batch] = 1e3 * next(iter(seconds.values()))
    return curves
