"""What a batcher's slots have room for."""

import dataclasses
import functools
from collections.abc import Mapping

from jaxdecode.rules.keywords.room import Room

# A draw reads as many of a slot's tokens as its width, and each width is a program of its own. The
# least costs about as much as the rest of a draw. A finer ladder would lengthen `warmup`.
_LEAST_WIDTH, _GROWTH = 256, 8


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `Batcher` that size a slot."""

    max_len: int
    token_budget: int
    vocab_size: int
    max_items: int
    max_stops: int
    max_stop_len: int
    max_draft: int
    has_vocabulary: bool
    placeholder_id: int  # -1 without an encoder.
    for_constraints: Mapping[str, int]

    def width_for(self, tokens: int) -> int:
        """The least of `widths` that holds so many, or else `max_len`."""
        width = _LEAST_WIDTH
        while width < tokens:
            width *= _GROWTH
        return width if 2 * width < self.max_len else self.max_len

    @property
    def widths(self) -> list[int]:
        """Those to which a program may cut the arrays that have room for `max_len` tokens."""
        widths = [self.width_for(0)]
        while widths[-1] < self.max_len:
            widths.append(self.width_for(widths[-1] + 1))
        return widths

    @functools.cached_property
    def room(self) -> Room:
        return Room({**vars(self), **self.for_constraints}, self.vocab_size, self.placeholder_id)
