"""The room that a batcher's slot has for a request's lists, and the checks that they fit."""

import dataclasses
from collections.abc import Mapping, Sized

import jax
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks, OpChecks
from jaxdecode.sampling.fields import Size

MAX_LEN = Size("max_len", 0, "")  # For a list with an entry for each step. Every batcher has it.


@dataclasses.dataclass(frozen=True)
class Room:
    sizes: Mapping[str, int]  # By the name of the argument of `Batcher`.
    vocab_size: int
    placeholder_id: int  # -1 without an encoder.

    def ids(
        self, check: Checks, name: str, value: ArrayLike, *, padded: bool = False
    ) -> np.ndarray:
        """A list of known ids, on the host. If it may be `padded`, that is removed."""
        if (ids := _plain_ids(value, self.vocab_size)) is not None:
            return ids
        ids = np.asarray(OpChecks(check.op).ints(name, jax.device_get(value), "L"))
        ids = ids[ids != -1] if padded else ids
        known = (ids >= 0) & ((ids < self.vocab_size) | (ids == self.placeholder_id))
        if not known.all():
            need = f"ids from 0 to vocab_size - 1 = {self.vocab_size - 1}"
            raise check.error(name, str(ids[~known][0]), need)
        return ids

    def lists(self, check: Checks, name: str, value: object) -> list[np.ndarray]:
        """Lists of ids, which may be ragged or padded with -1."""
        if not isinstance(value, Sized | None):
            raise check.type_error(name, type(value).__name__, "a sequence, which may be empty")
        check.nested(name, value)
        lists = () if value is None else jax.device_get(value)
        return [self.ids(check, f"{name}[{i}]", ids, padded=True) for i, ids in enumerate(lists)]

    def table(self, check: Checks, name: str, value: object, most: str, longest: str) -> np.ndarray:
        """The `lists` that are not empty, padded with -1. `most` and `longest` name sizes."""
        lists = self.lists(check, name, value)
        for index, ids in enumerate(lists):
            self.require(check, f"{name}[{index}]", ids.size, longest)
        lists = [ids for ids in lists if ids.size]
        self.require(check, name, len(lists), most)
        table = np.full((len(lists), self.sizes[longest]), -1, np.int32)
        for row, ids in zip(table, lists, strict=True):
            row[: ids.size] = ids
        return table

    def require(self, check: Checks, name: str, length: int, size: str) -> None:
        if length > (room := self.sizes[size]):
            owner = "the encoder's " if size == "max_items" else ""
            raise check.error(
                name, f"a length of {length}", f"no longer than {owner}{size} = {room}"
            )


def _plain_ids(value: object, vocab_size: int) -> np.ndarray | None:
    """A copy of a list that needs no closer look, which takes a microsecond for each id."""
    if isinstance(value, list | tuple):
        is_plain = set(map(type, value)) <= {int} and (
            not value or 0 <= min(value) <= max(value) < vocab_size
        )
    elif type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        is_plain = value.min(initial=0) >= 0 and int(value.max(initial=0)) < vocab_size
    else:
        return None
    return np.array(value, np.int32) if is_plain else None
