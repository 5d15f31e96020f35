"""The host's record of a batcher's requests: queued, running, or failed and yet to be told so."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdecode.batcher import prompts
from jaxdecode.batcher.device import Device
from jaxdecode.batcher.draw import SlotResults, StepOutput
from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.outcome import Events, Outcome
from jaxdecode.batcher.prefixes import Prefixes, Prompt
from jaxdecode.batcher.rules import Level
from jaxdecode.batcher.slots import Array, SlotRules, Slots
from jaxdecode.core.settings import PENALTIES
from jaxdecode.loops.stopping import Finish
from jaxdecode.sampling.automaton import FREE
from jaxdecode.sampling.report import Report
from jaxdecode.scoring.result import Score

_NO_PENALTIES = {name: keyword.off for name, keyword in PENALTIES.items()}
# So many requests hardly ever all stop on the same step, which would leave the next with no work.
_MANY = 4


@dataclasses.dataclass
class Job:
    request_id: int
    row: Slots
    prompt_left: int
    rules: SlotRules | None
    shared: Prompt
    payloads: dict[int, Any]  # Of the items that have not run, by index.
    encoded: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # Likewise.
    slot: int | None = None
    reused: int = 0  # The prompt tokens that it skipped, until a report has said so.
    awaits: tuple["Job", int] | None = None  # Another's prefill, and the length that it needs.
    scores: list[Score] = dataclasses.field(default_factory=list)  # Of its prompt's rows so far.

    @property
    def has_automaton(self) -> bool:
        return self.row.first_state != FREE

    @property
    def level(self) -> Level:
        if self.rules is not None:
            return max(Level.of(stack) for stack in self.rules if stack.on)
        if self.has_automaton or (self.row.texts is not None and len(self.row.texts)):
            return Level.KEYWORDS
        is_plain = vars(self.row.penalties) == _NO_PENALTIES and not len(self.row.stop)
        return Level.NONE if is_plain else Level.HISTORY

    @property
    def reusable(self) -> np.ndarray:
        """The tokens that it need not run. The last must, for its logits."""
        return self.shared.tokens[: 0 if self.row.scores_prompt else int(self.row.prompt_len) - 1]

    def prefill(self, tokens: int) -> tuple[int, int]:
        """Moves on by up to `tokens` of the prompt. Returns the text and the item tokens."""
        tokens, of_items = min(tokens, self.prompt_left), 0
        self.prompt_left -= tokens
        for index in list(self.payloads):
            if self.row.item_starts[index] < self.row.prompt_len - self.prompt_left:
                of_items += int(self.row.item_lens[index])
                del self.payloads[index]
                self.encoded.pop(index, None)
        return tokens - of_items, of_items


class _BySlot(NamedTuple):
    """Each field is 0 for a free slot."""

    request_id: Array
    prompt_len: Array
    limit: Array
    sure: Array  # The new tokens that it is sure to draw, but for an error.
    level: Array
    drawn: Array = 0  # Its new tokens so far.
    trusted: Array = 0  # Whether its next draft is worth a wider step.

    @classmethod
    def of(cls, job: Job) -> "_BySlot":
        row, level = job.row, job.level
        may_stop = len(row.eos_ids) or len(row.stop) or level >= Level.KEYWORDS
        return cls(job.request_id, row.prompt_len, row.limit, 0 if may_stop else row.limit, level)


class Jobs:
    """What every step needs of the running jobs is in arrays, so that none loops over the slots."""

    def __init__(self, limits: Limits, max_slots: int, report: Report, shares: bool) -> None:
        self.submitted = 0
        self.prefixes = Prefixes(max_slots, limits.max_len) if shares else None
        self._report, self._max_draft, self._max_slots = report, limits.max_draft, max_slots
        self.clear()

    def clear(self) -> None:
        """Drops every job and every prefix."""
        self.forget_prefixes()
        self.running: dict[int, Job] = {}  # By slot.
        self.prefilling: dict[int, Job] = {}  # Likewise.
        self.masks: dict[int, np.ndarray] = {}  # By id, each for its request's next draw.
        self.failed: list[int] = []  # Ids, for the next report.
        self._by_id: dict[int, Job] = {}  # Running or queued.
        self._queue: collections.OrderedDict[int, Job] = collections.OrderedDict()
        self._free = dict.fromkeys(reversed(range(self._max_slots)))  # The last is taken first.
        self._table = np.zeros((len(_BySlot._fields), self._max_slots), np.int64)
        self._by_slot = _BySlot(*self._table)

    def __len__(self) -> int:
        return len(self._by_id) + len(self.failed)

    def __iter__(self) -> Iterator[Job]:
        """Those that are running or queued."""
        return iter(self._by_id.values())

    def get(self, request_id: int) -> Job | None:
        return self._by_id.get(request_id)

    def drawn(self, job: Job) -> int:
        """Its new tokens so far."""
        return 0 if job.slot is None else int(self._by_slot.drawn[job.slot])

    @property
    def trusted(self) -> np.ndarray:
        """Whether each slot's next draft is worth a wider step."""
        return self._by_slot.trusted

    def masks_by_slot(self) -> dict[int, np.ndarray]:
        slots = ((self._by_id[request_id].slot, mask) for request_id, mask in self.masks.items())
        return {slot: mask for slot, mask in slots if slot is not None}

    def level(self) -> Level:
        """The highest of the running jobs."""
        return Level(self._by_slot.level.max())

    def longest(self) -> int:
        """The most tokens that a running job may hold after the next step, and an unread one."""
        return int((self._by_slot.prompt_len + self._by_slot.drawn).max()) + self._max_draft + 2

    def is_foreseeable(self) -> bool:
        """Whether the step after the unread one is a plain decode, whatever that one drew."""
        if self.prefilling or self._max_draft:
            return False
        after, own = self._by_slot.drawn + 1, self._by_slot
        if self._queue:  # A request that ends lets another in.
            return bool((after < own.sure).all())
        return bool((after < own.sure).any() or np.count_nonzero(after < own.limit) >= _MANY)

    def add(self, job: Job) -> None:
        self._by_id[job.request_id] = self._queue[job.request_id] = job
        self.submitted += 1

    def admit(self, device: Device) -> None:
        """Gives the free slots to the oldest jobs. One whose copy fails stays in the queue.

        A job that waits for another's prefill leaves a slot free, so later ones cannot starve it.
        """
        jobs = list(itertools.islice(self._queue.values(), len(self._free)))
        if (prefixes := self.prefixes) is None:
            for job in jobs:
                device.state.fill(slot := next(reversed(self._free)), job.row, job.rules)
                self._start(job, slot)
            return

        def held_for(job: Job) -> int:
            return 0 if job.awaits else prefixes.find(job.reusable, job.shared.salt).length

        if len(jobs) > 1:  # So that a newcomer does not take the slot of another's last turn.
            jobs.sort(key=held_for, reverse=True)
        for job in jobs:
            self._start_from_a_prefix(job, prefixes, device)

    def _start_from_a_prefix(self, job: Job, prefixes: Prefixes, device: Device) -> None:
        if job.awaits:
            other, length = job.awaits
            assert other.slot is not None
            if other.request_id in self._by_id and prefixes.is_coming(other.slot, length):
                return
        match = prefixes.find(job.reusable, job.shared.salt)
        if match.awaited > match.length:
            job.awaits = self.running[match.runner], match.awaited
            return
        slot, source, length = prefixes.place(job.reusable, match, self._free)
        if source != slot:
            prefixes.forget(slot)
            device.copy(source, slot, length)
        device.state.fill(slot, job.row, job.rules, past_len=length)
        prefixes.start(slot, job.shared, length, source)
        job.prompt_left -= length
        job.reused, job.awaits = length, None
        self._start(job, slot)

    def _start(self, job: Job, slot: int) -> None:
        del self._free[slot]
        job.slot, self._table[:, slot] = slot, _BySlot.of(job)
        self.running[slot] = self.prefilling[slot] = self._queue.pop(job.request_id)

    def drop(self, request_id: int) -> bool:
        if request_id in self.failed:
            self.failed.remove(request_id)
            return True
        job = self._by_id.pop(request_id, None)
        self._queue.pop(request_id, None)
        self.masks.pop(request_id, None)
        if job is not None and job.slot is not None:
            del self.running[job.slot]
            self.prefilling.pop(job.slot, None)
            self._free[job.slot], self._table[:, job.slot] = None, 0
            if self.prefixes:
                self.prefixes.stop(job.slot)
        return job is not None

    def fail(self, job: Job) -> None:
        self._forget(job)
        self.drop(job.request_id)
        self.failed.append(job.request_id)

    def forget_prefixes(self) -> None:
        if self.prefixes:
            self.prefixes.forget()

    def record(self, output: StepOutput) -> Outcome:
        """Moves the running jobs on by a step, and drops those that it ended."""
        own = self._by_slot
        table, drawn = output.unpacked(len(own.drawn))
        results, slots = SlotResults(*table), own.prompt_len.nonzero()[0]
        counts = results.counts[slots]
        # Each event's slot, the number of that slot's events before it, and its row of the draws.
        owners = rows = slots.repeat(counts)
        depths: np.ndarray | int = 0
        finish = results.finish[owners]
        if self._max_draft:
            depths = np.arange(len(owners)) - owners.searchsorted(owners)
            rows = results.first[owners] + depths
            finish[depths < results.counts[owners] - 1] = Finish.RUNNING
            own.trusted[slots] = results.trusted[slots]
        drawn = {name: x[rows] for name, x in drawn.items()}
        events = Events(own.request_id[owners], finish, drawn)
        work = np.zeros((5, len(slots)), np.int64)
        work[0], work[1], work[4] = own.request_id[slots], slots, results.seq_lens[slots]
        outcome = Outcome(events, work, counts, {}, {}, {})

        left = self._record_prefills(output, results, slots, outcome) if self.prefilling else 0
        own.drawn[slots] += counts
        for request_id in outcome.prompts:
            if not self._by_id[request_id].row.limit:
                self._blank_event(outcome, request_id)
        if self.prefixes:
            prompt_lens, new = own.prompt_len[slots], own.drawn[slots]
            self.prefixes.drew(owners, depths, drawn["token"])
            # A job's newest token has yet to run.
            self.prefixes.ran(slots, prompt_lens - left + np.maximum(new - 1, 0))
        if self.masks:
            for request_id in events.request_ids.tolist():
                self.masks.pop(request_id, None)
        for event in events.finish.nonzero()[0].tolist():
            job = self.running[slot := owners[event]]
            if events.finish[event] == Finish.ERROR:
                self._forget(job)
            if (index := results.stop_index[slot]) >= 0:
                outcome.stops[job.request_id] = int(job.row.stop_places[index])
            self.drop(job.request_id)
        return outcome

    def _record_prefills(
        self, output: StepOutput, results: SlotResults, slots: np.ndarray, outcome: Outcome
    ) -> Array:
        """Returns how much of its prompt each of `slots` has left."""
        seq_lens = results.seq_lens
        counts = np.zeros((3, len(seq_lens)), np.int64)
        for slot, job in sorted(self.prefilling.items()):
            text, items = job.prefill(int(seq_lens[slot]))
            counts[:, slot] = text, items, job.prompt_left
            if text + items and job.row.scores_prompt:
                self._record_prompt(job, output, seq_lens[:slot].sum(), text + items, outcome)
            if job.reused:
                outcome.reused[job.request_id], job.reused = job.reused, 0
            if not job.prompt_left:
                del self.prefilling[slot]
        outcome.work[2:4] = prefilled = counts[:2, slots]
        outcome.work[4] -= prefilled.sum(0)
        return counts[2, slots]

    def _record_prompt(
        self, job: Job, output: StepOutput, first: int, count: int, outcome: Outcome
    ) -> None:
        job.scores.append(jax.tree.map(lambda x: x[first : first + count].copy(), output.prompts))
        if not job.prompt_left:
            outcome.prompts[job.request_id] = prompts.whole(job.scores, self._report.top_n)
            job.scores = []

    def _blank_event(self, outcome: Outcome, request_id: int) -> None:
        """Of a request that only scores its prompt, and so has made no draw."""
        failed = bool(np.isnan(np.asarray(outcome.prompts[request_id].logprob)).any())
        own = outcome.events.request_ids == request_id
        outcome.events.finish[own] = Finish.ERROR if failed else Finish.LENGTH
        for name, blank in self._report.blank(failed=failed).items():
            outcome.events.drawn[name][own] = blank

    def _forget(self, job: Job) -> None:
        if self.prefixes and job.slot is not None:
            self.prefixes.forget(job.slot)
