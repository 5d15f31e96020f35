"""Maps a function of one row over rows that may be sharded."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxdecode.core.launch import Tree
from jaxdecode.core.op import Op

T = TypeVar("T")


def each_row(fn: Callable[..., T], *trees: Any) -> T:
    """`jax.vmap(fn)(*trees)`, for rows that may be sharded on any kind of mesh."""
    leaves, structure = jax.tree.flatten(trees)
    return _as_op(fn, tuple(leaf.ndim - 1 for leaf in leaves))(*leaves, structure=structure)


@functools.cache
def _as_op(fn: Callable[..., Any], ranks: tuple[int, ...]) -> Op:
    def run(*leaves: jax.Array, structure: Tree) -> Any:
        return jax.vmap(fn)(*structure.unflatten(leaves))

    operands = " ".join(f"leaf[{' axis' * rank}]" for rank in ranks)
    return Op(fn.__name__.lstrip("_"), operands, run)
