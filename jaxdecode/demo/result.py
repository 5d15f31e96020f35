"""What a request gives back."""

import dataclasses
from typing import NamedTuple

BAD_LOGITS = "the model's logits were not finite, or every token was banned."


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


class Timeline(NamedTuple):
    """Each request's tokens, and when each came, in seconds since the requests arrived."""

    tokens: list[list[int]]
    times: list[list[float]]
    drafted: int = 0
    accepted: int = 0
    reused: int = 0

    @property
    def seconds(self) -> float:
        return max(times[-1] for times in self.times)
