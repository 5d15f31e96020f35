"""What a batcher has room for, and the checks that a request's lists fit it."""

from collections.abc import Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks


class Limits(NamedTuple):
    """The arguments of `Batcher` that size a slot."""

    max_len: int
    token_budget: int
    vocab_size: int
    max_items: int
    max_stops: int
    max_stop_len: int
    max_biases: int
    max_bad_words: int
    max_bad_word_len: int
    max_banned_tokens: int
    max_draft: int
    placeholder_id: int  # -1 without an encoder.

    def ids(
        self, check: Checks, name: str, value: ArrayLike, *, padded: bool = False
    ) -> np.ndarray:
        """A list of known ids, on the host. If it may be `padded`, that is removed."""
        ids = jax.device_get(Checks(check.op).ints(name, jax.device_get(value), "L"))
        ids = ids[ids != -1] if padded else ids
        known = (ids >= 0) & ((ids < self.vocab_size) | (ids == self.placeholder_id))
        if not known.all():
            need = f"ids from 0 to vocab_size - 1 = {self.vocab_size - 1}"
            raise check.error(name, str(ids[~known][0]), need)
        return ids

    def lists(self, check: Checks, name: str, value: Any) -> list[np.ndarray]:
        """Lists of ids, which may be ragged or padded with -1."""
        if not isinstance(value, Sized | None):
            raise check.type_error(name, type(value).__name__, "a sequence, which may be empty")
        lists: Any = () if value is None else jax.device_get(value)
        return [self.ids(check, f"{name}[{i}]", ids, padded=True) for i, ids in enumerate(lists)]

    def table(self, check: Checks, name: str, value: Any, most: str, longest: str) -> np.ndarray:
        """The `lists` that are not empty, padded with -1. `most` and `longest` name limits."""
        lists = self.lists(check, name, value)
        for index, ids in enumerate(lists):
            self.check_room(check, f"{name}[{index}]", ids.size, longest)
        lists = [ids for ids in lists if ids.size]
        self.check_room(check, name, len(lists), most)
        table = np.full((len(lists), getattr(self, longest)), -1, np.int32)
        for row, ids in zip(table, lists, strict=True):
            row[: ids.size] = ids
        return table

    def check_room(self, check: Checks, name: str, size: int, limit: str) -> None:
        if size > (room := getattr(self, limit)):
            owner = "the encoder's " if limit == "max_items" else ""
            raise check.error(
                name, f"a length of {size}", f"no longer than {owner}{limit} = {room}"
            )
