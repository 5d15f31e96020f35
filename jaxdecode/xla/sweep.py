"""The CPU's way to finish a search: sweep the row once for the tokens in doubt, and list them.

A probe of the list costs a small fraction of a pass over the row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.xla import bisection, summary
from pallas_kernels.portable.ranking import (
    ABSENT,
    GROUP,
    INT_MAX,
    Cut,
    Goal,
    Tally,
    logit_ordinal,
    select,
)

ROOM = 2048  # Tokens in a list.
NARROWEST_ROW = 4 * ROOM  # Under this, probing the row is as quick as listing it.
_WORD = 32  # Bits. It is also the stride of the sample that `_guess` takes.
# So about 1,500 tokens reach the guess. That is over k = 1,000, and under `ROOM`, each by more
# than two standard deviations.
_SAMPLE_RANK = 47


class Swept(NamedTuple):
    """The tokens that rank next after the cut `edge`, in order of id."""

    edge: Cut
    ahead: Tally  # What `edge` keeps.
    ordinals: jax.Array  # `ABSENT` past the end.
    ids: jax.Array

    @classmethod
    def empty(cls) -> "Swept":
        absent = jnp.full(ROOM, ABSENT, jnp.int32)
        return cls(Cut.at(INT_MAX), Tally.empty(), absent, absent)

    def starts_at_the_top(self) -> jax.Array:
        return (self.ahead.tokens == 0) & (self.ordinals[0] > ABSENT)

    def measure(self, weights: jax.Array, cut: Cut) -> Tally:
        """Tallies a cut as if the row ended with the list, whose tokens have these `weights`."""
        kept = cut.keeps(self.ordinals, self.ids)
        tiles = (x.reshape(-1, GROUP) for x in (kept, jnp.where(kept, weights, 0.0)))
        return jax.tree.map(jnp.add, self.ahead, summary.total(*tiles))

    def trimmed(self, cut: Cut) -> Cut:
        """`cut`, ended at the last listed token that it keeps, since it may reach past the list."""
        kept = cut.keeps(self.ordinals, self.ids)
        lowest = jnp.where(kept, self.ordinals, INT_MAX).min()
        last = jnp.where(kept & (self.ordinals == lowest), self.ids, -1).max()
        return select(last >= 0, Cut(lowest, last), self.edge)


def sweep(
    row: Callable[[], jax.Array],
    goal: Goal,
    narrow: Callable[..., bisection.Bracket],
    when: Callable[..., Any],
) -> Swept:
    """Lists tokens among which the prefix that meets `goal` ends.

    They are the row's best, if a guess shows those to be enough. Otherwise bisection first leaves
    few enough in doubt.

    Args:
      row: Reads the logits. Each branch calls it, so that XLA makes no copy.
      goal: Where the prefix ends.
      narrow: `bisection.narrow`, for this row and goal.
      when: `Row.when`.
    """
    guess = jnp.maximum(_guess(row()), goal.floor)
    words, counts = _mark(row(), lambda ordinals, _: ordinals >= guess)
    count = counts.sum(dtype=jnp.int32)

    def bisect() -> tuple[Any, ...]:
        bracket = narrow(room=ROOM, guess=guess)
        marks = _mark(row(), lambda *x: _keeps(bracket.enough, *x) & ~_keeps(bracket.short, *x))
        return bracket.short, bracket.short_tally, *marks

    suffices = (count <= ROOM) & ((count >= goal.tokens) | (guess == goal.floor))
    at_once = Cut.at(INT_MAX), Tally.empty(), words, counts
    edge, ahead, words, counts = when(~suffices, bisect, at_once)
    ids, filled = _set_bits(words, jnp.cumsum(counts))
    return Swept(edge, ahead, jnp.where(filled, logit_ordinal(_take(row(), ids)), ABSENT), ids)


def _guess(row: jax.Array) -> jax.Array:
    """An ordinal that nearly a listful of tokens reach. A bad guess costs only time."""
    sample = lax.slice(row, (0,), row.shape, (_WORD,)).astype(jnp.float32)
    # Not the last entry: XLA can merge that slice into `top_k`, which then sorts.
    return logit_ordinal(lax.top_k(sample, _SAMPLE_RANK)[0].min())


def _mark(row: jax.Array, wanted: Callable[..., jax.Array]) -> tuple[jax.Array, jax.Array]:
    """A bitmask of `wanted(ordinals, each word's first id)`, and the count in each word."""
    ordinals = logit_ordinal(summary.grouped(row).reshape(-1, _WORD))
    firsts = _WORD * jnp.arange(len(ordinals), dtype=jnp.int32)[:, None]
    bits = wanted(ordinals, firsts).astype(jnp.int32)
    return summary.sums(bits << _lanes(), bits)


def _keeps(cut: Cut, ordinals: jax.Array, firsts: jax.Array) -> jax.Array:
    return Cut(cut.ordinal, cut.last - firsts).keeps(ordinals, _lanes())


def _lanes() -> jax.Array:
    return jnp.arange(_WORD, dtype=jnp.int32)[None]


def _set_bits(words: jax.Array, ends: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The positions of the first `ROOM` set bits, given their count through each word."""
    slots = jnp.arange(ROOM, dtype=jnp.int32)
    passed = jnp.zeros_like(slots).at[ends].add(1, mode="drop", wrap_negative_indices=False)
    owners = jnp.minimum(jnp.cumsum(passed), len(words) - 1)
    # The barrier stops XLA from gathering again at each step below.
    word, later = lax.optimization_barrier((_take(words, owners), _take(ends, owners) - slots - 1))
    bit = jnp.zeros_like(slots)
    for step in (16, 8, 4, 2, 1):
        above = lax.population_count(lax.shift_right_logical(word, bit + step))
        bit = jnp.where(above > later, bit + step, bit)
    return owners * _WORD + bit, later >= 0


def _take(x: jax.Array, positions: jax.Array) -> jax.Array:
    return x.at[positions].get(mode="clip", wrap_negative_indices=False)
