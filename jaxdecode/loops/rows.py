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


def ban_eos(logits: jax.Array, eos_ids: jax.Array, too_short: jax.Array) -> jax.Array:
    """Bans `eos_ids[rows, E]` in the rows that are `too_short`, by writing those entries alone."""
    if not eos_ids.size:
        return logits
    ids = jnp.where(too_short[:, None], eos_ids, -1)
    # The two indices must be sharded alike.
    rows = jnp.zeros_like(ids) + jnp.arange(len(logits), dtype=jnp.int32)[:, None]
    sharding = jax.typeof(logits).sharding
    # Adding, where setting would do, keeps a NaN or +inf visible.
    return logits.at[rows, ids].add(
        -jnp.inf,
        mode="drop",
        wrap_negative_indices=False,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )
