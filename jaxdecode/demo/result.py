"""What a request gives back."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxdecode.loops.batcher.report import DraftWork


class Beam(NamedTuple):
    tokens: list[int]
    text: str
    score: float


@dataclasses.dataclass
class Result:
    """`finish` is "eos", "stop", "length", "error" or "refused"; the last two come with `error`."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    text: str = ""
    finish: str = ""
    error: str | None = None
    beams: list[Beam] | None = None

    def fail(self) -> None:
        self.finish = "error"
        self.error = "the model's logits were not finite, or every token was banned."


class Timeline(NamedTuple):
    """Each request's tokens, and when each came, in seconds since the requests arrived."""

    tokens: list[list[int]]
    times: list[list[float]]
    drafts: Sequence[DraftWork] = ()

    @property
    def seconds(self) -> float:
        return max(times[-1] for times in self.times)
