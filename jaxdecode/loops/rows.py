"""What `generate` and beam search both do to each row."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.op import Op

T = TypeVar("T")


def each_row(fn: Callable[..., T], *trees: Any) -> T:
    """`jax.vmap(fn)(*trees)`, for rows that may be sharded on any kind of mesh."""
    leaves, structure = jax.tree.flatten(trees)
    return _as_op(fn, tuple(leaf.ndim - 1 for leaf in leaves))(*leaves, structure=structure)


@functools.cache
def _as_op(fn: Callable[..., Any], ranks: tuple[int, ...]) -> Op:
    def run(*leaves: jax.Array, structure: Any) -> Any:
        return jax.vmap(fn)(*structure.unflatten(leaves))

    return Op(fn.__name__.lstrip("_"), ranks, run)


def check_prefill(check: Checks, logits: ArrayLike) -> jax.Array:
    """Checks `logits[B, V]`, and makes `B` the batch that row parameters broadcast to."""
    return check.logits("logits", check.logits("logits", logits, "B V"))


def check_eos_ids(check: Checks, eos_ids: ArrayLike) -> jax.Array:
    """One id, several, or several per row, as int32[..., E]."""
    last_id = check.sizes.get("V", np.inf) - 1
    ids = [eos_ids] if jnp.isscalar(eos_ids) else eos_ids
    return check.ints("eos_ids", ids, "... E", low=-1, high=last_id)
