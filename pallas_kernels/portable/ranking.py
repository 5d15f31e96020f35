"""The order of tokens (by value, descending, then by id) and cuts through that order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

GROUP = 128  # Tokens per entry of a row's summary: one for each thread of a block.
MAX_K = 256  # The longest list that is ranked outright, at a cost quadratic in its length.
INT_MAX = 0x7FFFFFFF

INF_KEY = 0x7F800000
NAN_KEY = 0x7F810000  # Above infinity, and a value that bfloat16 can hold.
MIN_FINITE_KEY = 1 - INF_KEY
ABSENT = -INT_MAX  # The key of a lane that holds no token: below -inf.

# Probes that a search places by value, before it falls back on halving the range of keys.
_PROBES_BY_VALUE = 20
_BFLOAT16_SHIFT = 16


def to_key(values: jax.Array) -> jax.Array:
    """int32s that order as the floats do, with -0 equal to +0 and every NaN first."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    magnitude = bits & INT_MAX
    # The constant goes last. Mosaic GPU makes `where(vector, scalar, ...)` unsigned, silently.
    return jnp.where(magnitude <= INF_KEY, jnp.where(bits < 0, -magnitude, magnitude), NAN_KEY)


def from_key(keys: jax.Array) -> jax.Array:
    bits = jnp.where(keys < 0, -keys | (-INT_MAX - 1), keys)
    return lax.bitcast_convert_type(bits, jnp.float32)


def logit_key(logits: jax.Array) -> jax.Array:
    """`to_key`, with subnormals as zero: a float maximum, on some backends, makes them so."""
    logits = logits.astype(jnp.float32)
    return to_key(jnp.where(jnp.abs(logits) < float(jnp.finfo(jnp.float32).tiny), 0.0, logits))


class Cut(NamedTuple):
    """A prefix of the order: keys above `key`, and its ties up to id `last`.

    A group reaches a cut if the cut keeps the group's maximum at the group's first id.
    """

    key: jax.Array
    last: jax.Array

    @classmethod
    def at(cls, key: jax.Array | int) -> "Cut":
        """The cut that keeps every tie."""
        return cls(jnp.asarray(key, jnp.int32), jnp.int32(INT_MAX))

    def keeps(self, keys: jax.Array, ids: jax.Array) -> jax.Array:
        return keys >= self.key + (ids > self.last).astype(jnp.int32)


class Tally(NamedTuple):
    """How many tokens a cut keeps, and their total weight."""

    tokens: jax.Array
    mass: jax.Array


class _Bracket(NamedTuple):
    """`Cut(low, last)` is enough. `Cut.at(high)` and `Cut(low, too_early)` are not."""

    low: jax.Array
    last: jax.Array
    high: jax.Array
    too_early: jax.Array
    tally: Tally  # Of the cut that is enough.
    too_few: jax.Array  # Tokens in the longest cut that is not.
    probes: jax.Array
    done: jax.Array


def search(
    measure: Callable[[Cut], Tally],
    enough: Callable[[Tally], jax.Array],
    *,
    floor: jax.Array | int,
    top: jax.Array,
    size: int,
    dtype: Any,
    settle_for: jax.Array | int = 0,
    skip: jax.Array | bool = False,
    while_loop: Callable[..., Any] = lax.while_loop,
) -> tuple[Cut, Tally]:
    """Bisects for the shortest prefix that is enough: first on keys, then on ids among the ties.

    Whatever the data, it takes under `_PROBES_BY_VALUE + 40 + log2(size)` probes.

    Args:
      measure: Tallies a cut.
      enough: Whether a tally suffices. It must hold for longer prefixes if it does for shorter.
      floor: The lowest key to consider, and the answer if nothing is enough.
      top: The highest key.
      size: A bound on the ids.
      dtype: What the values were rounded to. Keys between two of its values are not probed.
      settle_for: Stop at the first sufficient cut of at most this many tokens. If some such cut
        exists, the result is the last one measured.
      skip: True for a row that only keeps others company under `vmap`.
      while_loop: Stands in for `lax.while_loop`.
    """
    shift = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    grain = 1 << (_BFLOAT16_SHIFT - shift)
    best = from_key(top)

    def next_key(s: _Bracket) -> jax.Array:
        # Half of all keys lie within 1 of zero, where halving them wastes probes. So walk down
        # from the best value in doubling strides, which also keeps the prefixes short.
        low, high = from_key(s.low << shift), from_key(s.high << shift)
        by_value = to_key(jnp.maximum(0.5 * low + 0.5 * high, high - (best - high) - 1.0)) >> shift
        by_key = (s.low >> 1) + (s.high >> 1) + (s.low & s.high & 1)
        usable = (s.probes < _PROBES_BY_VALUE) & (s.low < by_value) & (by_value < s.high)
        key = jnp.where(s.probes == 1, s.high - 1, jnp.where(usable, by_value, by_key))
        # float32 logits are often widened bfloat16, with long ties. So try those values first,
        # and once two neighbours bracket the cut, see whether it falls on the lower.
        coarse = key & -grain
        on_grain = ((s.low & (grain - 1)) == 0) & (s.high - s.low <= grain)
        return jnp.where(coarse > s.low, coarse, jnp.where(on_grain, s.low + 1, key))

    def probe(s: _Bracket) -> _Bracket:
        first = s.probes == 0
        on_ties = s.low + 1 >= s.high
        key = jnp.where(first | on_ties, s.low, next_key(s))
        last = jnp.where(~first & on_ties, s.too_early + ((s.last - s.too_early) >> 1), s.last)
        tally = measure(Cut(key << shift, last))
        suffices = enough(tally)
        s = select(
            first | suffices,
            s._replace(low=key, last=last, tally=tally),
            s._replace(
                high=jnp.where(on_ties, s.high, key),
                too_early=jnp.where(on_ties, last, s.too_early),
                too_few=tally.tokens,
            ),
        )
        tight = s.tally.tokens <= jnp.maximum(settle_for, s.too_few + 1)
        closed = (s.low + 1 >= s.high) & (s.too_early + 1 >= s.last)
        return s._replace(probes=s.probes + 1, done=tight | closed | (first & ~suffices))

    zero = jnp.int32(0)
    start = _Bracket(
        low=-(-jnp.asarray(floor, jnp.int32) >> shift),
        last=jnp.int32(size - 1),
        high=(top >> shift) + 1,
        too_early=jnp.int32(-1),
        tally=Tally(zero, jnp.float32(0)),
        too_few=zero,
        probes=zero,
        done=jnp.asarray(skip),
    )
    end = while_loop(lambda s: ~s.done, probe, start)
    return Cut(end.low << shift, end.last), end.tally


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` on pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


# Mosaic GPU reduces one axis at a time. The first is the cheap one: it stays within a thread.


def total(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.int32) if x.dtype == jnp.bool_ else x
    return total(x.sum(0, dtype=x.dtype)) if x.ndim else x


def largest(x: jax.Array) -> jax.Array:
    return largest(x.max(0)) if x.ndim else x


def smallest(x: jax.Array) -> jax.Array:
    return smallest(x.min(0)) if x.ndim else x
