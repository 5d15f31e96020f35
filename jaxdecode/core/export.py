"""Lets `jax.export` serialise functions that take or return this package's types."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import jax


def register_types(candidates: Iterable[object], prefix: str) -> None:
    """Registers the pytree types among `candidates`. Saved programs hold their names.

    They also hold the fields by position. For those programs to keep loading, a type may only gain
    fields at its end, with a default of None.
    """
    for cls in candidates:
        if not isinstance(cls, type):
            continue
        name = f"{prefix}.{cls.__name__}"
        if issubclass(cls, tuple):
            jax.export.register_namedtuple_serialization(cls, serialized_name=name)
        elif jax.tree_util.is_tree_node(cls):
            jax.export.register_pytree_node_serialization(
                cls,
                serialized_name=name,
                serialize_auxdata=lambda static: json.dumps(static).encode(),
                deserialize_auxdata=lambda data: tuple(json.loads(data)),
                from_children=getattr(cls, "tree_unflatten", functools.partial(_from_saved, cls)),
            )


def _from_saved(cls: Any, static: Sequence[Any], children: Sequence[Any]) -> Any:
    """Leaves the fields that are newer than the saved program at their defaults."""
    saved: dict[str, Any] = {}
    for is_static, values in ((True, static), (False, children)):
        fields = dataclasses.fields(cls)
        names = [f.name for f in fields if f.metadata.get("static", False) == is_static]
        saved |= zip(names[: len(values)], values, strict=True)
    return cls(**saved)
