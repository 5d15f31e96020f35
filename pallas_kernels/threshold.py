"""A first threshold for a selection, from the group maxima alone.

It should let through the tokens that the goal needs, and few others.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.ranking import Goal, from_ordinal, midpoint, select, to_ordinal
from pallas_kernels import intrinsics
from pallas_kernels.order import Order
from pallas_kernels.tiles import total

# The 50th best of real logits lies 3 to 19 below the best.
_FIRST_STRIDE, _LEAST_STRIDE = 8.0, 0.5
# A probe keeps this far from either end of the bracket, so that it shrinks even on a bent line.
_LEAST_SHARE = 0.2
# After this many probes by value, the range of ordinals is halved, which suits any scale.
_PROBES_BY_VALUE, _MOST_PROBES = 10, 24
# One more probe costs about as much as sweeping this many more groups.
_SPARE_GROUPS = 14
# For top-p, a threshold is close enough once it is known to within this factor of weight.
_CLOSE_WEIGHTS = 0.6
# Room for chance in `_groups_holding`: a share more tokens, and a few more groups.
_MORE_TOKENS, _MORE_GROUPS = 1.1, 8


class _Search(NamedTuple):
    low: jax.Array  # Lets enough through.
    high: jax.Array  # May not.
    groups: jax.Array  # How many reach `low`.
    log_too_few: jax.Array  # The logarithm of how many reach `high`.
    probes: jax.Array


def guess(
    order: Order,
    maxima: jax.Array,
    groups: int,
    goal: Goal,
    mass_below: Callable[[jax.Array], jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """A threshold, and how many groups reach it.

    It is sure to be low enough for a goal with a mass, and likely to be for any other.

    Args:
      order: How values rank.
      maxima: A tile with the ordinals of distinct groups' maxima, padded with `ABSENT`.
      groups: How many that is.
      goal: What the tokens from the ordinal up should meet.
      mass_below: A bound on the weight of the tokens under an ordinal.
    """
    by_mass = goal.mass < jnp.inf
    wanted = jnp.where(by_mass, goal.tokens, _groups_holding(goal.tokens, groups))
    settle_for = _SPARE_GROUPS + jnp.where(by_mass, 0, wanted + (wanted >> 6))
    top, aim = from_ordinal(order.top), _log2((wanted + settle_for) >> 1)

    def unsettled(s: _Search) -> jax.Array:
        more = (s.groups > settle_for) & (s.low + order.grain < s.high) & (s.probes < _MOST_PROBES)
        if mass_below:
            ratio = order.weight(top + (from_ordinal(s.low) - from_ordinal(s.high)))
            more &= ~(by_mass & (ratio > _CLOSE_WEIGHTS))
        return more

    def next_value(s: _Search) -> jax.Array:
        """The logarithm of a count is close to linear in the threshold, so follow that line."""
        low, high = from_ordinal(s.low), from_ordinal(s.high)
        depth, missing = top - high, aim - s.log_too_few
        share = jnp.clip(
            missing / (_log2(s.groups) - s.log_too_few), _LEAST_SHARE, 1 - _LEAST_SHARE
        )
        share = jnp.where(by_mass, 0.5, share)
        # Until a probe has let enough through, walk down in strides that at most double.
        stride = depth + _FIRST_STRIDE
        on_line = depth * missing / s.log_too_few + _LEAST_STRIDE
        stride = jnp.where(~by_mass & (on_line < stride) & (s.log_too_few > 0), on_line, stride)
        return jnp.maximum(share * low + (1 - share) * high, high - stride)

    def probe(s: _Search) -> _Search:
        ordinal = to_ordinal(next_value(s)) & -order.grain
        usable = (s.probes < _PROBES_BY_VALUE) & (s.low < ordinal) & (ordinal < s.high)
        ordinal = jnp.where(usable, ordinal, midpoint(s.low, s.high) & -order.grain)
        found = total(intrinsics.count(maxima >= ordinal))
        enough = found >= wanted
        if mass_below:
            assert order.mass is not None
            spare = order.mass - goal.mass
            enough |= lax.cond(by_mass, lambda: mass_below(ordinal) <= spare, lambda: False)
        too_high = s._replace(high=ordinal, log_too_few=_log2(found))
        return select(enough, s._replace(low=ordinal, groups=found), too_high)._replace(
            probes=s.probes + 1
        )

    floor = order.round_up(goal.floor)
    # Two counts in one sum. If enough groups tie for the top, no probe would find that out quickly.
    both = total(intrinsics.count(maxima >= floor) + (intrinsics.count(maxima == order.top) << 16))
    above_floor, at_top = both & 0xFFFF, both >> 16
    start = _Search(floor, order.top + order.grain, above_floor, jnp.float32(0), jnp.int32(0))
    tied = (at_top >= goal.tokens) & (order.top >= floor)
    start = select(tied, start._replace(low=order.top, groups=at_top), start)
    end = lax.while_loop(unsettled, probe, start)
    return end.low, end.groups


def _log2(count: jax.Array) -> jax.Array:
    """To within 0.09, from the bits of the float."""
    bits = lax.bitcast_convert_type(count.astype(jnp.float32), jnp.int32)
    return bits.astype(jnp.float32) * 2.0**-23 - 127


def _groups_holding(k: jax.Array, groups: int) -> jax.Array:
    """How many groups the `k` best tokens fall in, at most, unless they avoid one another.

    `k` groups are sure to hold `k` tokens, but at k = 1,000 that lets 6,000 real logits through.
    Tokens that are scattered at random share groups as counted here, and real ones share more.
    """
    share = 1 - jnp.exp2(k.astype(jnp.float32) * (-_MORE_TOKENS * 1.442695 / groups))
    likely = jnp.minimum((share * groups).astype(jnp.int32) + _MORE_GROUPS, groups)
    return jnp.minimum(k, likely)
