"""The slots as the device has them, and the requests that have yet to be written to them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.rules import narrowed, steps_in
from jaxdecode.batcher.slots import SlotProgress, SlotRules, Slots, put_rows, put_rules
from jaxdecode.batcher.uploads import Packed, Packer
from jaxdecode.loops.eager.program import Program

_NO_SLOT = np.array(-1, np.int32)
# By slot, in the order of their arrival: a width, and the row that fits it.
_Waiting = dict[int, tuple[int, tuple[Any, ...]]]


class SlotState:
    """Call `write` before a step reads `slots`, `rules` or `progress`."""

    def __init__(
        self,
        limits: Limits,
        idle: Slots,
        idle_rules: SlotRules,
        progress: SlotProgress,
        upload: Callable[[Any], Any],
    ) -> None:
        """`idle` is one row with no request, and `progress` that of idle slots. Both are NumPy."""
        self._limits, self._upload, self._count = limits, upload, len(progress.running)
        self._idle, self._idle_rules, self._no_progress = idle, idle_rules, progress
        self._put_rows, self._put_rules = Program(put_rows, [0, 1]), Program(put_rules, [0])
        self._row_packers, self._rule_packers = {}, {}
        for width in limits.widths:
            row, rules = idle._replace(prompt=idle.prompt[:width]), narrowed(idle_rules, width)
            self._row_packers[width] = Packer((_NO_SLOT, _NO_SLOT, row), self._count)
            self._rule_packers[width] = Packer((_NO_SLOT, rules), self._count)
        self.clear()

    def clear(self) -> None:
        rows = jax.tree.map(lambda x: np.stack([x] * self._count), (self._idle, self._idle_rules))
        self.slots, self.rules, self.progress = self._upload((*rows, self._no_progress))
        self._new_rows: _Waiting = {}
        self._new_rules: _Waiting = {}
        self._rule_widths: dict[int, int] = {}  # Of the slots that have any.

    def fill(self, slot: int, row: Slots, rules: SlotRules | None, past_len: int = 0) -> None:
        self._new_rows.pop(slot, None)
        self._new_rows[slot] = self._limits.width_for(len(row.prompt)), (slot, past_len, row)
        if rules is not None or slot in self._rule_widths:
            own = self._limits.width_for(steps_in(rules or ()))
            # It must cover what the slot's last request had, and what is waiting to replace that.
            waiting = self._new_rules.get(slot, (0,))[0]
            width = max(own, waiting, self._rule_widths.pop(slot, 0))
            self._new_rules[slot] = width, (slot, narrowed(rules or self._idle_rules, width))
            if rules is not None:
                self._rule_widths[slot] = own

    def empty(self, slot: int, past_len: int = 0) -> None:
        self.fill(slot, self._idle._replace(prompt=self._idle.prompt[:0]), None, past_len)

    def write(self) -> None:
        for rows in self._uploaded(self._new_rules, self._rule_packers):
            self.rules = self._put_rules(self.rules, rows)
        for rows in self._uploaded(self._new_rows, self._row_packers):
            self.slots, self.progress = self._put_rows(self.slots, self.progress, rows)

    def lower(self) -> Iterator[Callable[[], Any]]:
        """A function that compiles it, for each program that `write` may run."""
        for width in self._limits.widths:
            rows, rules = self._upload(
                (self._row_packers[width]([]), self._rule_packers[width]([]))
            )
            yield self._put_rules.lower(self.rules, rules).compile
            yield self._put_rows.lower(self.slots, self.progress, rows).compile

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Every slot is idle meanwhile."""
        real = dict(vars(self))
        try:
            self.clear()
            yield
        finally:
            vars(self).update(real)

    def _uploaded(self, waiting: _Waiting, packers: dict[int, Packer]) -> Iterator[Packed]:
        """The oldest rows of one width at a time. Each stops waiting once it has been written."""
        for width, alike in itertools.groupby(list(waiting.values()), lambda entry: entry[0]):
            while rows := [row for _, row in itertools.islice(alike, packers[width].room)]:
                yield self._upload(packers[width](rows))
                for slot, *_ in rows:
                    del waiting[slot]
