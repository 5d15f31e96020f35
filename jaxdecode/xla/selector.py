"""Top-k in plain JAX: the k best groups hold the k best tokens.

A TPU's compiler turns a gather of part of an axis into a loop, and a `lax.top_k` of integers into a
full sort. So this gathers whole groups of `[G, 128]`, and ranks float32. No NaN or -0 reaches
`lax.top_k`, since backends differ on their order.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.ranking import (
    ABSENT,
    GROUP,
    INF_ORDINAL,
    TINY_ORDINAL,
    from_ordinal,
    to_ordinal,
)
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla.edits import group_bits

Ranked: TypeAlias = tuple[jax.Array, jax.Array]  # Ordinals, best first, and their positions.

# The groups of a vocabulary of 2^18. So few are cheap to sort, whatever their type.
_SORTED = 2048


def best(ordinals: jax.Array, k: int) -> Ranked:
    """Up to `k` largest ordinals, the earlier first among ties, as the device compares floats.

    NaN comes back as +inf, and `ABSENT` as -inf. A subnormal may tie with zero.
    """
    values = from_ordinal(jnp.clip(ordinals, -INF_ORDINAL, INF_ORDINAL))
    values, positions = lax.top_k(values, min(k, ordinals.shape[-1]))
    return to_ordinal(values), positions


def best_exactly(ordinals: jax.Array, k: int) -> Ranked:
    """`best` of one row, with NaN above +inf and subnormals in their order."""
    k = min(k, len(ordinals))
    if len(ordinals) <= _SORTED:
        ranked, positions = lax.top_k(ordinals, k)
        return ranked, positions
    rounded = jnp.clip(ordinals, -INF_ORDINAL, INF_ORDINAL)
    rounded = jnp.where(jnp.abs(ordinals) < TINY_ORDINAL, 0, rounded)
    ranked, positions = best(rounded, k)
    last = ranked.min()

    def untie() -> Ranked:
        # Ordinals that round alike are within 2^24, so float32 holds their differences exactly.
        others = jnp.where(rounded > last, jnp.float32(jnp.inf), -jnp.inf)
        excess = jnp.where(rounded == last, (ordinals - last).astype(jnp.float32), others)
        chosen = lax.top_k(excess, k)[1]
        negated, chosen = lax.sort((-ordinals[chosen], chosen), num_keys=2)
        return -negated, chosen

    matters = ((rounded != ordinals) & (rounded >= last)).any()
    return lax.cond(any_row(matters), untie, lambda: (ranked, positions))


def best_tokens(
    groups: jax.Array,
    group_maxima: jax.Array,
    k: int,
    to_ordinals: Callable[[jax.Array, jax.Array], jax.Array],
    *,
    words: jax.Array | None = None,
    first: jax.Array | int = 0,
    rank: Callable[[jax.Array, int], Ranked] = best,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `k` best entries of several rows together, by ordinal, then row, then id.

    Args:
      groups: `[K, G, GROUP]`, the rows or a shard of one, filled out with -inf.
      group_maxima: `[K, G]`, the ordinal of the best entry in each group of the whole rows.
      k: How many to return, if there are that many groups' worth.
      to_ordinals: Ranks the values `[n, GROUP]` of groups, given the row `[n, 1]` of each.
      words: `[K, G, 4]`, a bitmask of the entries that count.
      first: The number of a shard's first group.
      rank: `best` or `best_exactly`.

    Returns:
      Their ordinals, rows and ids. Where `groups` holds too few, the rest rank as -inf.
    """
    chosen = rank(group_maxima.ravel(), k)[1]
    chosen = lax.sort(chosen, is_stable=False)  # By id, which then breaks ties between tokens.
    per_row = jnp.int32(group_maxima.shape[-1])
    values, here = read(groups.reshape(-1, GROUP), chosen - first)
    if words is not None:
        allowed = group_bits(read(words.reshape(-1, words.shape[2]), chosen - first)[0])
        values = jnp.where(allowed, values, -jnp.inf)
    ordinals = to_ordinals(values, lax.div(chosen, per_row)[:, None])
    ordinals, found = rank(jnp.where(here[:, None], ordinals, ABSENT).ravel(), k)
    chosen = chosen[lax.div(found, jnp.int32(GROUP))]
    ids = lax.rem(chosen, per_row) * GROUP + (found & (GROUP - 1))
    return ordinals, lax.div(chosen, per_row), ids


def read(groups: jax.Array, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whole groups of `[G, GROUP]`, and which of `numbers` are among them."""
    inside = jnp.clip(numbers, 0, len(groups) - 1)
    values = groups.at[inside].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return values, inside == numbers
