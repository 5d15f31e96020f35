"""Takes many slots' rows to the device at once, in one array for each dtype.

A transfer's time goes to the number of its arrays and hardly to their size, and a row has dozens.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_BYTES = 128 << 10  # Of the rows that travel together. One row alone pays for all of that room.


class _Field(NamedTuple):
    """Where one array of a row lies."""

    dtype: str
    columns: tuple[int, int]
    shape: tuple[int, ...]

    def of(self, tables: dict[str, Any]) -> Any:
        table = tables[self.dtype]
        return table[:, slice(*self.columns)].reshape(len(table), *self.shape)


class Packed(NamedTuple):
    tables: dict[str, Any]  # [rows, columns], by dtype.
    layout: "_Layout"

    def row(self, index: jax.Array | int) -> list[jax.Array]:
        """Its leaves."""
        tables = {name: table[index][None] for name, table in self.tables.items()}
        return [field.of(tables)[0] for field in self.layout]


@jax.tree_util.register_static
class _Layout(tuple[_Field, ...]):
    pass


class Packer:
    """For up to `room` pytrees like `blank`, which also pads their arrays and the unused rows."""

    def __init__(self, blank: Any, most: int) -> None:
        self._blank = jax.tree.leaves(blank)
        self.room = min(most, max(_BYTES // sum(x.nbytes for x in self._blank), 1))
        fields, parts = [], collections.defaultdict[str, list[np.ndarray]](list)
        for x in self._blank:
            start = sum(part.size for part in parts[x.dtype.name])
            fields.append(_Field(x.dtype.name, (start, start + x.size), x.shape))
            parts[x.dtype.name].append(x.ravel())
        self._layout = _Layout(fields)
        self._tables = {
            name: np.tile(np.concatenate(x), (self.room, 1)) for name, x in parts.items()
        }

    def __call__(self, rows: Sequence[Any]) -> Packed:
        tables = {name: table.copy() for name, table in self._tables.items()}
        columns = zip(*map(jax.tree.leaves, rows), strict=True)
        for field, blank, values in zip(self._layout, self._blank, columns, strict=False):
            if not field.shape:
                tables[field.dtype][: len(rows), field.columns[0]] = values
                continue
            stacked = field.of(tables)
            for index, value in enumerate(values):
                if value is not blank and value.size:
                    stacked[(index, *map(slice, value.shape))] = value
        return Packed(tables, self._layout)
