"""Top-k without sorting a row, in XLA: the k best groups hold the k best tokens."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.portable.ranking import ABSENT, GROUP, from_key


def best(keys: jax.Array, k: int) -> jax.Array:
    """The positions of the `k` largest keys (or of all of them), the earlier first among ties."""
    k = min(k, keys.shape[-1])
    # The CPU sorts anything but float32, which it orders by its bits: `ABSENT`, a negative NaN,
    # comes last. Other backends make no such promise about NaN.
    return lax.platform_dependent(
        keys, cpu=lambda x: lax.top_k(from_key(x), k)[1], default=lambda x: lax.top_k(x, k)[1]
    )


def best_tokens(
    x: jax.Array,
    heads: jax.Array,
    k: int,
    to_keys: Callable[[jax.Array, jax.Array], jax.Array],
    offset: jax.Array | int = 0,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `k` best entries of several rows together, by key, then row, then id.

    Args:
      x: `[K, V]`, the rows or a shard of them.
      heads: `[K, G]`, the key of the best entry in each group of the whole rows.
      k: How many to return, if there are that many groups' worth.
      to_keys: Maps the values `[n, GROUP]` of groups, and the row `[n, 1]` of each, to keys.
      offset: The id of the first entry of `x`.

    Returns:
      Their keys, rows and ids. Where `x` holds too few, the rest have the key `ABSENT`.
    """
    width = x.shape[-1]
    window = min(GROUP, width)
    chosen = best(heads.ravel(), k)
    chosen = lax.sort(chosen, is_stable=False)  # By id, which then breaks ties between tokens.
    rows, firsts = 0 * chosen, chosen * GROUP
    if len(x) > 1:
        groups = jnp.int32(heads.shape[-1])
        rows, firsts = lax.div(chosen, groups), lax.rem(chosen, groups) * GROUP

    # A group at the end of `x` is read through a window that overlaps its neighbour.
    starts = jnp.clip(firsts - offset, 0, width - window)
    # The barriers stop XLA from redoing a window's arithmetic for each of its elements.
    corners, firsts = lax.optimization_barrier((jnp.stack([rows, starts], axis=1), firsts))
    rows, starts = corners.T
    dimensions = lax.GatherDimensionNumbers((1,), (0,), (0, 1))
    values = lax.gather(x, corners, dimensions, (1, window), mode="promise_in_bounds")
    values = lax.optimization_barrier(values)
    ids = (starts + offset)[:, None] + jnp.arange(window, dtype=jnp.int32)[None]
    own = (ids & -GROUP) == firsts[:, None]
    keys = jnp.where(own, to_keys(values, rows[:, None]), ABSENT)
    if len(chosen) == k:  # Their k heads outrank the rest, which a heap then passes over quickly.
        keys = jnp.where(keys >= heads.ravel()[chosen].min(), keys, ABSENT)
    found = best(keys.ravel(), k)
    slots, lanes = lax.div(found, jnp.int32(window)), lax.rem(found, jnp.int32(window))
    return keys.ravel()[found], rows[slots], (starts + offset)[slots] + lanes
