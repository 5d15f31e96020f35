"""What a constraint is: a dataclass of keywords, with what they do to one row's step.

A constraint overrides the methods under "A step" that it needs. They see one row, so a field of no
axes is a scalar. The rest turn what callers give into that dataclass, and follow from its keywords.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxdecode.core.checks import Checks, never_empty
from jaxdecode.rules.history import History
from jaxdecode.rules.keyword import Keyword
from jaxdecode.rules.room import MAX_LEN, Room, Size

C = TypeVar("C", bound="Constraint")


class Amounts(NamedTuple):
    ids: jax.Array  # [n], padded with -1.
    amounts: jax.Array  # float32[n], to add to their logits.


@dataclass_transform(frozen_default=True, kw_only_default=True)
def constraint(cls: type[C]) -> type[C]:
    """Makes a subclass of `Constraint` a frozen dataclass, and a pytree."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))
    return cls


@dataclasses.dataclass(frozen=True)
class Constraint:
    # A step. The edits act in this order, with the penalties after the biases.

    def biases(self) -> Amounts | None:
        """What to add before the penalties, on every step. It is called once for all rows."""
        return None

    def amounts(self, history: History) -> Amounts | None:
        """What to add after the penalties. It must list no id twice."""
        return None

    def bans(self, history: History) -> jax.Array | None:
        """The ids to ban, padded with -1."""
        return None

    def forces(self, history: History) -> jax.Array | None:
        """The token to take, or -1. It is an error if a grammar bans it."""
        return None

    def forces_when_allowed(self, history: History) -> jax.Array | None:
        """The token to take unless a grammar bans it or another is forced, or -1."""
        return None

    def holds_stops(self, history: History) -> jax.Array | None:
        """Whether to ignore a stop sequence that ends at the newest token."""
        return None

    # The keywords.

    @classmethod
    def keywords(cls) -> dict[str, Keyword]:
        return {field.name: field.metadata["keyword"] for field in dataclasses.fields(cls)}

    @classmethod
    def is_off(cls, given: Mapping[str, Any]) -> bool:
        return all(k.is_off(given.get(name)) for name, k in cls.keywords().items() if k.switch)

    @classmethod
    def checked(cls, check: Checks, given: Mapping[str, Any]) -> Self | None:
        """From a loop's keywords, or None if it is off, so that it compiles to nothing."""
        keywords = cls.keywords()
        for name, keyword in keywords.items():
            is_set = not keyword.is_off(given.get(name))
            if (
                is_set
                and keyword.needs
                and keywords[keyword.needs].is_off(given.get(keyword.needs))
            ):
                got = str(given.get(keyword.needs))
                raise check.error(keyword.needs, got, f"a token id, since {name} is set")
        if cls.is_off(given):
            return None
        arrays = {name: k.checked(check, name, given.get(name)) for name, k in keywords.items()}
        if not all(arrays[name].size for name, k in keywords.items() if k.switch):
            return None
        return cls(**{name: never_empty(x) for name, x in arrays.items()})

    def is_valid(self, vocab_size: int) -> jax.Array | bool:
        """For each row, whether its traced values are in range."""
        valid: jax.Array | bool = True
        for name, keyword in self.keywords().items():
            valid &= keyword.is_valid(getattr(self, name), vocab_size)
        return valid

    # A batcher's slot, which holds one row in NumPy arrays of fixed sizes.

    @classmethod
    def request_defaults(cls) -> dict[str, Any]:
        """Its fields in `Request`, which are also its keys in a config."""
        return {name: () if k.rank else k.default for name, k in cls.keywords().items()}

    @classmethod
    def sizes(cls) -> list[Size]:
        """The keywords that it adds to `Batcher`."""
        return [size for k in cls.keywords().values() for size in k.room if size != MAX_LEN]

    @classmethod
    def sizes_for(cls, request: Mapping[str, Any]) -> dict[str, int]:
        """The least room that holds a request's lists."""
        needed = {}
        for name, keyword in cls.keywords().items():
            lists = [request.get(name, ())]
            for size in keyword.room:
                needed[size.name] = max(map(len, lists), default=0)
                lists = [part for parts in lists for part in parts]
        return {size.name: needed[size.name] for size in cls.sizes()}

    @classmethod
    def idle(cls, room: Room) -> "Constraint":
        """Off, at its full sizes."""
        arrays: dict[str, np.ndarray] = {
            name: np.full([max(room.sizes[size.name], 1) for size in k.room], k.off, k.dtype)
            for name, k in cls.keywords().items()
        }
        return cls(**arrays)

    @classmethod
    def of_request(
        cls, check: Checks, request: Mapping[str, Any], room: Room
    ) -> "Constraint | None":
        """At no more than those sizes, or None if it is off."""
        given = {}
        for name, keyword in cls.keywords().items():
            value, sizes = jax.device_get(request[name]), [size.name for size in keyword.room]
            if keyword.rank == 2:
                value = room.table(check, name, value, *sizes)
            elif keyword.rank == 1 and value is not None:
                value = room.ids(check, name, value, padded=True)
                room.require(check, name, len(value), *sizes)
            elif keyword.dtype is np.int32 and value is not None:
                value = check.static_int(name, value, low=-1 if keyword.low < 0 else 0)
            given[name] = value
        return jax.device_get(cls.checked(check, given))
