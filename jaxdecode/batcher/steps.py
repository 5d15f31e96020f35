"""Starts a batcher's steps and reads their results, so that an exception costs no token."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxdecode.batcher.device import Device, Ran
from jaxdecode.batcher.draw import StepOutput
from jaxdecode.batcher.items import ItemRows
from jaxdecode.batcher.jobs import Job, Jobs
from jaxdecode.batcher.outcome import Outcome
from jaxdecode.batcher.program import Shape
from jaxdecode.batcher.rules import Level


class Steps:
    """A step runs the model, draws, and is read. If one of those raises, `step` goes on from it."""

    def __init__(self, device: Device, jobs: Jobs, items: ItemRows, shapes: list[Shape]) -> None:
        self.failure: BaseException | None = None  # What lost the cache, until one is set.
        self._device, self._jobs, self._items, self._shapes = device, jobs, items, shapes
        self._undrawn: Ran | None = None
        self._unread: StepOutput | None = None

    def step(
        self, guesses: Sequence[tuple[Job, np.ndarray]] = (), *, ahead: bool = False
    ) -> Outcome | None:
        """What the next step did, or None if there is no work.

        With `ahead`, the step after it may start before it is read. The caller must then change
        nothing until the next call.
        """
        with self.noticing_failure():
            if self._unread is None:
                self._unread = self._start(guesses)
            if self._unread is None:
                return None
            following = self._start(()) if ahead and self._jobs.is_foreseeable() else None
            output = jax.device_get(self._unread)
        self._unread = following
        return self._jobs.record(output)

    def discard(self) -> None:
        """Forgets a step that has begun, once all its requests have ended."""
        self._undrawn = self._unread = None

    @contextlib.contextmanager
    def noticing_failure(self) -> Iterator[None]:
        """Ends the running requests if an exception has cost the arrays that they live in."""
        try:
            yield
        except BaseException as error:
            if self._device.lost():
                self.failure = error
                self.discard()
                for job in list(self._jobs.running.values()):
                    self._jobs.fail(job)
                self._jobs.forget_prefixes()
                self._device.state.clear()
            raise

    def _start(self, guesses: Sequence[tuple[Job, np.ndarray]]) -> StepOutput | None:
        device, jobs = self._device, self._jobs
        if self._undrawn is None:
            jobs.admit(device)
            if not jobs.running:
                return None
        masks = jobs.masks_by_slot()
        if self._undrawn is None:
            drafts = {
                job.slot: ids for job, ids in guesses if job.slot is not None and jobs.drawn(job)
            }
            # A request's next mask depends on this token, so one with a mask drafts nothing.
            drafts |= dict.fromkeys(masks, np.zeros(0, np.int32))
            shape = self._shape(drafts)
            self._undrawn = device.forward(shape, self._items.encode(device, jobs), drafts)
        scores = any(job.row.scores_prompt for job in jobs.prefilling.values())
        level = max(jobs.level(), Level.KEYWORDS if masks else Level.NONE)
        output = device.draw(self._undrawn, level, jobs.longest(), masks, scores)
        self._undrawn = None
        return output

    def _shape(self, drafts: dict[int, np.ndarray]) -> Shape:
        shape = Shape.DECODE
        if self._jobs.prefilling:
            shape = Shape.BUDGET
        elif self._device.limits.max_draft:
            drafting = np.count_nonzero(np.delete(self._jobs.trusted, list(drafts)))
            # The batcher's own guesses repay a wider step only if many requests have one.
            if any(map(len, drafts.values())) or 2 * drafting >= len(self._jobs.running):
                shape = Shape.DRAFTS
        return shape if shape in self._shapes else Shape.BUDGET
