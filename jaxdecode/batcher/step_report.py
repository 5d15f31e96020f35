"""What a batcher's step tells its caller."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxdecode.loops.stopping import Finish
from jaxdecode.scoring.result import Score


class TokenEvent(NamedTuple):
    """An entry of `StepReport.events`."""

    request_id: int
    token: int
    finish: Finish | None


class SlotWork(NamedTuple):
    """An entry of `StepReport.work`."""

    request_id: int
    slot: int
    text_tokens: int
    item_tokens: int
    decode_tokens: int


class DraftWork(NamedTuple):
    """An entry of `StepReport.drafts`."""

    request_id: int
    slot: int
    drafted: int
    accepted: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenLogprobs:
    """An entry of `StepReport.logprobs`: one row of a `NextToken`, on the host."""

    logprob: float | None
    top_tokens: np.ndarray | None
    top_logprobs: np.ndarray | None
    kept: np.ndarray | None
    kept_count: int | None


@dataclasses.dataclass(frozen=True)
class StepReport:
    """What one `Batcher.step` did.

    Attributes:
        events: A `(request_id, token, finish)` named tuple for each new token. `finish` is None
            until a request's last token, and then a `Finish`. The token is -1 with `Finish.ERROR`,
            and for a request of no new tokens. With drafts a request may have several, in order.
        work: A `(request_id, slot, text_tokens, item_tokens, decode_tokens)` named tuple for each
            occupied slot. The counts are all 0 for a request that had to wait. Drafted tokens
            count as decode tokens.
        logprobs: For each event, a record with the `logprob`, `top_tokens`, `top_logprobs`, `kept`
            and `kept_count` of a `NextToken`, as Python numbers and NumPy arrays. It is None if
            the batcher has no `report`, `top_n` or `max_kept`.
        drafts: A `(request_id, slot, drafted, accepted)` named tuple for each slot that ran a
            draft. Each `accepted` token adds an event, and saves a step.
        error: The exception that lost the cache, such as an error while the model ran. Set a new
            `cache` to go on.
        reused: By request id, the prompt tokens that it took from a slot and did not run. A request
            is listed on its first step, if it took any.
        stops: By request id, the place in its `stop` of the one that ended it in this step.
        prompts: By request id, a `Score` of `[P]` in NumPy, on the last prefill step of a request
            with `prompt_logprobs`. Entry `i` is for token `i` given those before it, as `score`
            gives it with `raw=True` and the batcher's `top_n`. Entry 0 and items are padding.
    """

    events: list[TokenEvent]
    work: list[SlotWork]
    logprobs: list[TokenLogprobs] | None = None
    drafts: list[DraftWork] = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    reused: dict[int, int] = dataclasses.field(default_factory=dict)
    stops: dict[int, int] = dataclasses.field(default_factory=dict)
    prompts: dict[int, Score] = dataclasses.field(default_factory=dict)
