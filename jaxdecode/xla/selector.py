"""Top-k for the CPU, read in place: the k best groups hold the k best tokens."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.portable.ranking import ABSENT, GROUP, from_ordinal


def best(ordinals: jax.Array, k: int) -> jax.Array:
    """The positions of up to `k` largest ordinals, the earlier first among ties."""
    k = min(k, ordinals.shape[-1])
    # The CPU sorts anything but float32, which it orders by its bits: `ABSENT`, a negative NaN,
    # comes last. A program that is traced here may be exported to where NaN ranks otherwise.
    return lax.platform_dependent(
        ordinals,
        cpu=lambda x: lax.top_k(from_ordinal(x), k)[1],
        default=lambda x: lax.top_k(x, k)[1],
    )


def best_tokens(
    x: jax.Array,
    group_maxima: jax.Array,
    k: int,
    to_ordinals: Callable[[jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `k` best entries of several rows together, by ordinal, then row, then id.

    Args:
      x: `[K, V]`, the rows.
      group_maxima: `[K, G]`, the ordinal of the best entry in each group.
      k: How many to return, if there are that many groups' worth.
      to_ordinals: Ranks the values `[n, GROUP]` of groups, given the row `[n, 1]` of each.

    Returns:
      Their ordinals, rows and ids. Where `x` holds too few, the rest have the ordinal `ABSENT`.
    """
    width = x.shape[-1]
    window = min(GROUP, width)
    chosen = best(group_maxima.ravel(), k)
    chosen = lax.sort(chosen, is_stable=False)  # By id, which then breaks ties between tokens.
    rows, firsts = 0 * chosen, chosen * GROUP
    if len(x) > 1:
        groups = jnp.int32(group_maxima.shape[-1])
        rows, firsts = lax.div(chosen, groups), lax.rem(chosen, groups) * GROUP

    # A group at the end of `x` is read through a window that overlaps its neighbour.
    starts = jnp.minimum(firsts, width - window)
    # The barriers stop XLA from redoing a window's arithmetic for each of its elements.
    corners, firsts = lax.optimization_barrier((jnp.stack([rows, starts], axis=1), firsts))
    rows, starts = corners.T
    dimensions = lax.GatherDimensionNumbers((1,), (0,), (0, 1))
    values = lax.gather(x, corners, dimensions, (1, window), mode="promise_in_bounds")
    values = lax.optimization_barrier(values)
    ids = starts[:, None] + jnp.arange(window, dtype=jnp.int32)[None]
    own = (ids & -GROUP) == firsts[:, None]
    ordinals = jnp.where(own, to_ordinals(values, rows[:, None]), ABSENT)
    if len(chosen) == k:  # Their k maxima outrank the rest, which a heap then skips quickly.
        ordinals = jnp.where(ordinals >= group_maxima.ravel()[chosen].min(), ordinals, ABSENT)
    found = best(ordinals.ravel(), k)
    slots, lanes = lax.div(found, jnp.int32(window)), lax.rem(found, jnp.int32(window))
    return ordinals.ravel()[found], rows[slots], starts[slots] + lanes
