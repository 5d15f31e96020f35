"""Maps a function of one row over rows that may be sharded."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxdecode.core.launch import Tree
from jaxdecode.core.op import Op

T = TypeVar("T")


def each_row(fn: Callable[..., T], *trees: Any) -> T:
    """`jax.vmap(fn)(*trees)`, for rows that may be sharded on any kind of mesh.

    An array with only one row is shared by all, and is not copied.
    """
    leaves, structure = jax.tree.flatten(trees)
    ranks, shares = tuple(x.ndim - 1 for x in leaves), len({len(x) for x in leaves}) > 1
    return _as_op(fn, ranks, shares)(*leaves, structure=structure)


@functools.cache
def _as_op(fn: Callable[..., Any], ranks: tuple[int, ...], shares: bool) -> Op:
    def run(*leaves: jax.Array, structure: Tree) -> Any:
        axes = [0 if len(x) == len(leaves[0]) else None for x in leaves]
        leaves = tuple(x[0] if axis is None else x for x, axis in zip(leaves, axes, strict=True))
        return jax.vmap(lambda *row: fn(*structure.unflatten(row)), axes)(*leaves)

    operands = " ".join(f"leaf[{' axis' * rank}]" for rank in ranks)
    return Op(fn.__name__.lstrip("_"), operands, run, shares=shares, checks_varying=False)
