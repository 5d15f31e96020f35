"""How a record of settings declares its fields, so that checks and configs can be derived."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

_LARGEST = float(np.finfo(np.float32).max)


class Range(NamedTuple):
    """The values of a per-row setting. It is an integer if `off` is, and else a finite float."""

    off: float
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_integer(self) -> bool:
        return isinstance(self.off, int)


def per_row(off: float, low: float = -math.inf, high: float = math.inf) -> Any:
    """A traced field, which is None when it is known to be off."""
    return dataclasses.field(default=None, metadata={"range": Range(off, low, high)})


def flag(*reorders: str) -> Any:
    """A static field. It swaps the order of the settings named, so it needs them all to be on."""
    return dataclasses.field(default=False, metadata={"static": True, "reorders": reorders})


def declared(record: Any, kind: str) -> dict[str, Any]:
    """The `"range"` of each per-row field of `record`, or what each flag `"reorders"`."""
    return {f.name: f.metadata[kind] for f in dataclasses.fields(record) if kind in f.metadata}


def in_range(record: Any) -> jax.Array | bool:
    """Whether every traced float is valid. No integer is invalid."""
    valid: jax.Array | bool = True
    for name, limits in declared(record, "range").items():
        if (value := getattr(record, name)) is not None and not limits.is_integer:
            valid &= (value >= max(limits.low, -_LARGEST)) & (value <= min(limits.high, _LARGEST))
    return valid
