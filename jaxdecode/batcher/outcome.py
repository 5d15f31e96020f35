"""What a step did for the requests, in columns, and the `StepReport` that lists it by request."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxdecode.batcher.step_report import DraftWork, SlotWork, StepReport, TokenEvent, TokenLogprobs
from jaxdecode.loops.stopping import Finish
from jaxdecode.sampling.report import Report
from jaxdecode.scoring.result import Score

T = TypeVar("T", bound=tuple[Any, ...])


class Events(NamedTuple):
    """Each array has an entry for each event."""

    request_ids: np.ndarray
    finish: np.ndarray
    drawn: dict[str, np.ndarray]  # The fields of `NextToken` that the batcher reports.


class Outcome(NamedTuple):
    events: Events
    work: np.ndarray  # int64[5, occupied slots], the fields of `SlotWork`.
    counts: np.ndarray  # [occupied slots], how many events each has.
    reused: dict[int, int]
    stops: dict[int, int]
    prompts: dict[int, Score]


def step_report(
    outcome: Outcome | None, failed: list[int], asked: Report, error: BaseException | None
) -> StepReport:
    """The requests that `failed` before the step come first."""
    events = [TokenEvent(request_id, -1, Finish.ERROR) for request_id in failed]
    logprobs = None
    if asked != Report():
        blanks = (asked.blank(failed=True) for _ in failed)
        logprobs = [x for row in blanks for x in _logprobs({k: v[None] for k, v in row.items()})]
    if outcome is None:
        return StepReport(events, [], logprobs, error=error)

    request_ids, finish, drawn = outcome.events
    finishes: list[Finish | None] = [None] * len(finish)
    for index in finish.nonzero()[0].tolist():
        finishes[index] = Finish(finish[index])
    events += _named(TokenEvent, request_ids.tolist(), drawn["token"].tolist(), finishes)
    if logprobs is not None:
        logprobs += _logprobs(drawn)
    work, drafts = _work(outcome.work.tobytes()).copy(), []
    if (drafted := (outcome.work[-1] > 1).nonzero()[0]).size:
        ids, slots, _, _, decoded = outcome.work[:, drafted]
        columns = ids, slots, decoded - 1, outcome.counts[drafted] - 1
        drafts = _named(DraftWork, *(x.tolist() for x in columns))
    return StepReport(
        events, work, logprobs, drafts, error, outcome.reused, outcome.stops, outcome.prompts
    )


@functools.lru_cache(maxsize=1)
def _work(columns: bytes) -> list[SlotWork]:
    """One step's is the last one's again, until a request starts, ends or drafts."""
    return _named(SlotWork, *np.frombuffer(columns, np.int64).reshape(5, -1).tolist())


def _named(cls: type[T], *columns: Iterable[Any]) -> list[T]:
    """A named tuple for each row. Its own constructor is Python, and takes four times as long."""
    return list(map(tuple.__new__, itertools.repeat(cls), zip(*columns, strict=True)))


def _logprobs(drawn: dict[str, np.ndarray]) -> list[TokenLogprobs]:
    def column(name: str) -> Iterable[Any]:
        if (x := drawn.get(name)) is None:
            return [None] * len(drawn["token"])
        # Copies, so that an entry which the caller keeps does not hold the whole step's arrays.
        return map(np.ndarray.copy, x) if x.ndim > 1 else x.tolist()

    return list(map(TokenLogprobs, *map(column, TokenLogprobs.__match_args__)))
