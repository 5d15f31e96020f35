"""Draws the batching loop's schedule: a row per slot and a column per step."""

from collections.abc import Sequence

import jaxdecode

LEGEND = "T text prefill   I image prefill   . decode   _ waiting"
_TICK = 10  # Steps between the ruler's numbers.


def draw_trace(reports: Sequence[jaxdecode.StepReport], width: int) -> str:
    """The schedule, wrapped to `width` columns."""
    slots = sorted({work.slot for report in reports for work in report.work})
    rows = [row for slot in slots for row in _rows(reports, slot)]
    margin = max(len(label) for label, _ in rows) + 2
    per_line = max((width - margin) // _TICK, 1) * _TICK
    lines = []
    for first in range(0, len(reports), per_line):
        ticks = range(first, min(first + per_line, len(reports)), _TICK)
        lines.append("step".ljust(margin) + "".join(str(tick).ljust(_TICK) for tick in ticks))
        lines += [label.ljust(margin) + marks[first : first + per_line] for label, marks in rows]
        lines.append("")
    lines.append(LEGEND)
    if drafts := [work for report in reports for work in report.drafts]:
        drafted, accepted = sum(w.drafted for w in drafts), sum(w.accepted for w in drafts)
        lines.append(f"{accepted} of {drafted} drafted tokens accepted   + ten or more")
    if reused := sum(sum(report.reused.values()) for report in reports):
        run = sum(w.text_tokens + w.item_tokens for report in reports for w in report.work)
        lines.append(
            f"{reused} of {reused + run} prompt tokens reused   = starts from a shared prefix"
        )
    return "\n".join(line.rstrip() for line in lines)


def _rows(reports: Sequence[jaxdecode.StepReport], slot: int) -> list[tuple[str, str]]:
    """A slot's labels and marks: its work, and its drafts if it ran any."""
    work, drafted, accepted = ([" "] * len(reports) for _ in range(3))
    for step, report in enumerate(reports):
        for request_id, owner, text, image, decode in report.work:
            if owner == slot and request_id in report.reused:
                work[step] = "="
            elif owner == slot:
                work[step] = "I" if image else "T" if text else "." if decode else "_"
        for _, owner, *counts in report.drafts:
            if owner == slot:
                drafted[step], accepted[step] = (str(n) if n < 10 else "+" for n in counts)
    rows = {f"slot {slot}": work, "  drafted": drafted, "  accepted": accepted}
    return [(label, "".join(marks)) for label, marks in rows.items() if set(marks) != {" "}]
