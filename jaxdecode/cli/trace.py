"""Draws the batching loop's schedule: a row per slot and a column per step."""

from collections.abc import Sequence

import jaxdecode

LEGEND = "T text prefill   I image prefill   . decode   _ waiting"
_TICK = 10  # Steps between the ruler's numbers.


def draw_trace(reports: Sequence[jaxdecode.StepReport], width: int) -> str:
    """The schedule, wrapped to `width` columns."""
    steps = [
        {slot: _mark(text, image, decode) for _, slot, text, image, decode in report.work}
        for report in reports
    ]
    slots = range(1 + max((slot for step in steps for slot in step), default=-1))
    margin = len(f"slot {len(slots) - 1}  ")
    per_line = max((width - margin) // _TICK, 1) * _TICK
    lines = []
    for first in range(0, len(steps), per_line):
        shown = steps[first : first + per_line]
        ticks = range(first, first + len(shown), _TICK)
        lines.append("step".ljust(margin) + "".join(str(tick).ljust(_TICK) for tick in ticks))
        for slot in slots:
            lines.append(f"slot {slot}".ljust(margin) + "".join(s.get(slot, " ") for s in shown))
        lines.append("")
    return "\n".join(line.rstrip() for line in [*lines, LEGEND])


def _mark(text_tokens: int, image_tokens: int, decode_tokens: int) -> str:
    return "I" if image_tokens else "T" if text_tokens else "." if decode_tokens else "_"
