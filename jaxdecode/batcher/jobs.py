"""The host's record of a batcher's requests: queued, running, or failed and yet to be told so."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdecode.batcher import prompts
from jaxdecode.batcher.bitmasks import Bitmasks
from jaxdecode.batcher.device import Device
from jaxdecode.batcher.prefixes import Prefixes, Prompt
from jaxdecode.batcher.program import StepOutput
from jaxdecode.batcher.rules import Level
from jaxdecode.batcher.slots import SlotRules, Slots
from jaxdecode.batcher.step_report import (
    DraftWork,
    SlotWork,
    StepReport,
    TokenEvent,
    TokenLogprobs,
)
from jaxdecode.loops.stopping import Finish
from jaxdecode.sampling.automaton import FREE
from jaxdecode.sampling.report import Report
from jaxdecode.scoring.result import Score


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
    mask: Bitmasks | None = None  # For its next draw.
    trusted: bool = False  # Whether its next draft is worth a wider step.
    drawn: int = 0  # Its new tokens so far.
    reused: int = 0  # The prompt tokens that it skipped, until a report has said so.
    awaits: tuple["Job", int] | None = None  # Another's prefill, and the length that it needs.
    scores: list[Score] = dataclasses.field(default_factory=list)  # Of its prompt's rows so far.

    @property
    def has_automaton(self) -> bool:
        return self.row.first_state != FREE

    @functools.cached_property
    def level(self) -> Level:
        levels = [Level.of(stack) for stack in self.rules or () if stack.on]
        has_texts = self.row.texts is not None and len(self.row.texts) > 0
        return max(
            levels, default=Level.KEYWORDS if self.has_automaton or has_texts else Level.NONE
        )

    @property
    def reusable(self) -> np.ndarray:
        """The tokens that it need not run. The last must, for its logits."""
        return self.shared.tokens[: 0 if self.row.scores_prompt else int(self.row.prompt_len) - 1]

    @property
    def positions(self) -> int:
        """Those of its slot's cache that count. Its newest token has yet to run."""
        return int(self.row.prompt_len) - self.prompt_left + max(self.drawn - 1, 0)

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


class Jobs:
    def __init__(self, max_slots: int, report: Report, prefixes: Prefixes | None) -> None:
        self.submitted = 0
        self.prefixes = prefixes
        self.running: dict[int, Job] = {}  # By slot.
        self.failed: list[int] = []  # Ids, for the next report.
        self._by_id: dict[int, Job] = {}  # Running or queued.
        self._queue: collections.OrderedDict[int, Job] = collections.OrderedDict()
        self._free = dict.fromkeys(reversed(range(max_slots)))  # The last is taken first.
        self._report = report

    def __len__(self) -> int:
        return len(self._by_id) + len(self.failed)

    def __iter__(self) -> Iterator[Job]:
        """Those that are running or queued."""
        return iter(self._by_id.values())

    def get(self, request_id: int) -> Job | None:
        return self._by_id.get(request_id)

    def add(self, job: Job) -> None:
        self._by_id[job.request_id] = self._queue[job.request_id] = job
        self.submitted += 1

    def admit(self, device: Device) -> None:
        """Gives the free slots to the oldest jobs. One that `device` fails on stays in the queue.

        A job that waits for another's prefill leaves a slot free, so later ones cannot starve it.
        """
        jobs = list(itertools.islice(self._queue.values(), len(self._free)))
        if (prefixes := self.prefixes) is None:
            for job in jobs:
                device.fill(slot := next(reversed(self._free)), job.row, job.rules)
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
        device.fill(slot, job.row, job.rules, past_len=length)
        prefixes.start(slot, job.shared, length, source)
        job.prompt_left -= length
        job.reused, job.awaits = length, None
        self._start(job, slot)

    def _start(self, job: Job, slot: int) -> None:
        del self._free[slot]
        job.slot, self.running[slot] = slot, self._queue.pop(job.request_id)

    def drop(self, request_id: int) -> bool:
        if request_id in self.failed:
            self.failed.remove(request_id)
            return True
        job = self._by_id.pop(request_id, None)
        self._queue.pop(request_id, None)
        if job is not None and job.slot is not None:
            del self.running[job.slot]
            self._free[job.slot] = None
            if self.prefixes:
                self.prefixes.stop(job.slot)
        return job is not None

    def fail(self, job: Job) -> None:
        self._forget(job)
        self.drop(job.request_id)
        self.failed.append(job.request_id)

    def report(self, output: StepOutput | None, error: BaseException | None) -> StepReport:
        """Records a step's `output`, if one ran, and tells the failed requests."""
        events = [TokenEvent(request_id, -1, Finish.ERROR) for request_id in self.failed]
        logprobs = None
        if self._report != Report():
            logprobs = [TokenLogprobs.blank(self._report, failed=True) for _ in events]
        report = StepReport(events, [], logprobs, error=error)
        self.failed.clear()
        if output is not None:
            self._record(output, report)
        return report

    def _record(self, output: StepOutput, report: StepReport) -> None:
        seq_lens, counts, finishes, stops = (x.tolist() for x in output[:4])
        tokens = output.drawn.token.tolist()
        for slot, job in sorted(self.running.items()):
            prefilled = job.prefill(seq_lens[slot])
            if any(prefilled) and job.row.scores_prompt:
                self._record_prompt(job, output, sum(seq_lens[:slot]), sum(prefilled), report)
            decoded, count = seq_lens[slot] - sum(prefilled), counts[slot]
            report.work.append(SlotWork(job.request_id, slot, *prefilled, decoded))
            if decoded > 1:
                report.drafts.append(DraftWork(job.request_id, slot, decoded - 1, count - 1))
            if job.reused:
                report.reused[job.request_id], job.reused = job.reused, 0
            first = slot if output.first is None else int(output.first[slot])
            if count and not job.drawn and not job.row.limit:
                self._end_with_no_token(job, report)
                continue
            job.drawn += count
            if self.prefixes:
                self.prefixes.ran(slot, job.positions, tokens[first : first + count])
            if not count:
                continue
            finish = Finish(finishes[slot]) or None
            for row in range(first, first + count):
                last = row == first + count - 1
                report.events.append(
                    TokenEvent(job.request_id, tokens[row], finish if last else None)
                )
                if report.logprobs is not None:
                    report.logprobs.append(TokenLogprobs.of(output.drawn, row))
            job.mask = None
            job.trusted = output.trusted is not None and bool(output.trusted[slot])
            if finish == Finish.ERROR:
                self._forget(job)
            if stops[slot] >= 0:
                report.stops[job.request_id] = int(job.row.stop_places[stops[slot]])
            if finish:
                self.drop(job.request_id)

    def _record_prompt(
        self, job: Job, output: StepOutput, first: int, count: int, report: StepReport
    ) -> None:
        job.scores.append(jax.tree.map(lambda x: x[first : first + count].copy(), output.prompts))
        if not job.prompt_left:
            report.prompts[job.request_id] = prompts.whole(job.scores, self._report.top_n)
            job.scores = []

    def _end_with_no_token(self, job: Job, report: StepReport) -> None:
        failed = bool(np.isnan(np.asarray(report.prompts[job.request_id].logprob)).any())
        report.events.append(
            TokenEvent(job.request_id, -1, Finish.ERROR if failed else Finish.LENGTH)
        )
        if report.logprobs is not None:
            report.logprobs.append(TokenLogprobs.blank(self._report, failed=failed))
        if self.prefixes and job.slot is not None:
            self.prefixes.ran(job.slot, job.positions, [])
        if failed:
            self._forget(job)
        self.drop(job.request_id)

    def _forget(self, job: Job) -> None:
        if self.prefixes and job.slot is not None:
            self.prefixes.forget(job.slot)
