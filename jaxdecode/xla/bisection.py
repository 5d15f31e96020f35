"""The shortest prefix of a ranking that meets a goal, by bisection: XLA's way to an exact cut."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.ranking import (
    Cut,
    Goal,
    Tally,
    from_ordinal,
    midpoint,
    select,
    to_ordinal,
)

# Probes that a search places by value, before it falls back on halving the range of ordinals.
_PROBES_BY_VALUE = 20
_BFLOAT16_SHIFT = 16


class _State(NamedTuple):
    """`Cut(low, last)` is enough. `Cut.at(high)` and `Cut(low, too_early)` are not."""

    low: jax.Array
    last: jax.Array
    high: jax.Array
    too_early: jax.Array
    tally: Tally  # Of the cut that is enough.
    short_tally: Tally  # Of the longest cut that is not.
    measured: jax.Array  # Whether `tally` is known yet.
    probes: jax.Array
    unfinished: jax.Array


def shortest_prefix(
    measure: Callable[[Cut], Tally],
    goal: Goal,
    *,
    top: jax.Array,
    size: int,
    dtype: jax.typing.DTypeLike,
    skip: jax.Array | bool = False,
    while_loop: Callable[..., Any] = lax.while_loop,
) -> tuple[Cut, Tally]:
    """Bisects first on ordinals, then on ids among the ties.

    Whatever the data, it takes under `_PROBES_BY_VALUE + 40 + log2(size)` probes.

    Args:
      measure: Tallies a cut.
      goal: Where the prefix ends.
      top: The highest ordinal.
      size: A bound on the ids.
      dtype: What the values were rounded to. Ordinals between two of its values are not probed.
      skip: True for a row that is already done, but runs on under `vmap`.
      while_loop: Stands in for `lax.while_loop`.
    """
    shift = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    grain = 1 << (_BFLOAT16_SHIFT - shift)
    best = from_ordinal(top)

    def next_ordinal(s: _State) -> jax.Array:
        # Half of all ordinals lie within 1 of zero, where halving them wastes probes. So walk down
        # from the best value in doubling strides, which also keeps the prefixes short.
        low, high = from_ordinal(s.low << shift), from_ordinal(s.high << shift)
        by_value = (
            to_ordinal(jnp.maximum(0.5 * low + 0.5 * high, high - (best - high) - 1.0)) >> shift
        )
        by_ordinal = midpoint(s.low, s.high)
        usable = (s.probes < _PROBES_BY_VALUE) & (s.low < by_value) & (by_value < s.high)
        ordinal = jnp.where(s.probes == 1, s.high - 1, jnp.where(usable, by_value, by_ordinal))
        # float32 logits are often widened bfloat16, with long ties. So try those values first,
        # and once two neighbours bracket the cut, see whether it falls on the lower.
        coarse = ordinal & -grain
        on_grain = ((s.low & (grain - 1)) == 0) & (s.high - s.low <= grain)
        return jnp.where(coarse > s.low, coarse, jnp.where(on_grain, s.low + 1, ordinal))

    def probe(s: _State) -> _State:
        first = ~s.measured
        on_ties = s.measured & (s.low + 1 >= s.high)
        ordinal = jnp.where(first | on_ties, s.low, next_ordinal(s))
        last = jnp.where(on_ties, s.too_early + ((s.last - s.too_early) >> 1), s.last)
        tally = measure(Cut(ordinal << shift, last))
        suffices = goal.is_met(tally)
        ends_at_floor = first & ~suffices
        s = select(
            suffices | ends_at_floor,
            s._replace(low=ordinal, last=last, tally=tally, measured=jnp.bool_(True)),
            s._replace(
                high=jnp.where(on_ties, s.high, ordinal),
                too_early=jnp.where(on_ties, last, s.too_early),
                short_tally=tally,
            ),
        )
        tight = s.tally.tokens <= s.short_tally.tokens + 1
        closed = (s.low + 1 >= s.high) & (s.too_early + 1 >= s.last)
        done = s.measured & (tight | closed | ends_at_floor)
        return s._replace(probes=s.probes + 1, unfinished=~done)

    start = _State(
        low=-(-goal.floor >> shift),
        last=jnp.int32(size - 1),
        high=(top >> shift) + 1,
        too_early=jnp.int32(-1),
        tally=Tally.empty(),
        short_tally=Tally.empty(),
        measured=jnp.bool_(False),
        probes=jnp.int32(0),
        unfinished=~jnp.asarray(skip),
    )
    end = while_loop(lambda s: s.unfinished, probe, start)
    return Cut(end.low << shift, end.last), end.tally
