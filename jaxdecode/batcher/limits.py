"""What a batcher's slots have room for."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxdecode.rules.keywords.room import Room


class Limits(NamedTuple):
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

    @property
    def room(self) -> Room:
        return Room(
            {**self._asdict(), **self.for_constraints}, self.vocab_size, self.placeholder_id
        )
