"""Exact filtering and sampling without a sort, written once for every backend.

Every filter keeps a prefix of the ranking, so together they are one cut.

With top-k up to `MAX_K`, or greedy, the row's best tokens are listed and ranked. The filters are
then masks, and the survivors race.

Otherwise the cut is rarely worth finding. Draw a group by its mass and a token within it, and
accept the token if what ranks above it leaves it room. The summary alone usually shows that.
If not, draw again from above the rejected token. Every proposal is in proportion to probability
over a superset of the survivors, so the accepted token has exactly the filtered distribution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.portable import noise
from pallas_kernels.portable.ranking import (
    ABSENT,
    GROUP,
    INF_KEY,
    INT_MAX,
    MAX_K,
    MIN_FINITE_KEY,
    Cut,
    Tally,
    from_key,
    largest,
    search,
    select,
    smallest,
    to_key,
    total,
)
from pallas_kernels.portable.row import Filters, Groups, Row, Shortlist

# Each rejection discards half of the remaining mass on average. After this many, finding the
# cut outright is the better bet, and it bounds the work.
MAX_ROUNDS = 8
# Sums of the same weights in different orders agree far more closely than this. A token within
# it of the top-p boundary is judged by the exact cut, so that `sample` and `cutoff` never differ.
_MARGIN = 2.0**-14


class Cutoff(NamedTuple):
    """All that it takes to tell a row's survivors and their probabilities."""

    top: jax.Array  # The best logit. NaN for a bad row, whose cut keeps nothing.
    cut: Cut
    mass: jax.Array  # The survivors' total weight.


def sample(row: Row, filters: Filters, key: noise.Key) -> jax.Array:
    """One token from the filtered distribution, or -1 for a bad row."""
    rule = _Rule(row, filters)

    def from_shortlist(tokens: Shortlist, survive: jax.Array) -> jax.Array:
        weights = jnp.where(survive, row.weight(tokens.keys), 0.0)
        return row.winner(noise.race(key, jnp.int32(0), weights, tokens.ids), tokens.ids)

    return rule.dispatch(from_shortlist, lambda active: _reject(rule, key, active), jnp.int32(-1))


def cutoff(row: Row, filters: Filters) -> Cutoff:
    """The exact cut that `sample` draws from."""
    rule = _Rule(row, filters)
    top = from_key(row.top)

    def from_shortlist(tokens: Shortlist, survive: jax.Array) -> Cutoff:
        key = smallest(jnp.where(survive, tokens.keys, INT_MAX))
        last = largest(jnp.where(survive & (tokens.keys == key), tokens.ids, -1))
        return Cutoff(top, Cut(key, last), total(jnp.where(survive, row.weight(tokens.keys), 0.0)))

    def from_row(active: jax.Array) -> Cutoff:
        whole = total(row.groups().masses)
        filtered = active & ((filters.k < INT_MAX) | (filters.p < 1) | (filters.gap > -jnp.inf))

        def find() -> Cutoff:
            cut, tally = rule.exact_cut(rule.budget(whole, filtered), filtered)
            return Cutoff(top, cut, tally.mass)

        return row.when(filtered, find, Cutoff(top, Cut.at(MIN_FINITE_KEY), whole))

    bad = Cutoff(jnp.float32(jnp.nan), Cut.at(INT_MAX), jnp.float32(1))
    return rule.dispatch(from_shortlist, from_row, bad)


class _Rule:
    """Which tokens of one row survive its filters."""

    def __init__(self, row: Row, filters: Filters) -> None:
        self.row, self.filters = row, filters
        top = from_key(row.top)
        threshold = top + filters.gap
        rounded_down = (threshold - top < filters.gap).astype(jnp.int32)
        # The lowest key that min-p allows, and the lowest that top-p renormalises over.
        self.floor = jnp.maximum(to_key(threshold) + rounded_down, MIN_FINITE_KEY)
        self.base = jnp.where(filters.min_p_first > 0, self.floor, MIN_FINITE_KEY)

    def dispatch(
        self,
        from_shortlist: Callable[[Shortlist, jax.Array], Any],
        from_row: Callable[[jax.Array], Any],
        bad: Any,
    ) -> Any:
        """Takes the path that suits the row. It depends on the parameters, never the backend."""
        row, k = self.row, self.filters.k
        good = (row.top > -INF_KEY) & (row.top < INF_KEY)
        listed, unlisted = good & (k > 0) & (k <= MAX_K), good & (k > MAX_K)

        def rank() -> Any:
            tokens = row.shortlist(k)
            return from_shortlist(tokens, self.survivors(tokens))

        return row.when(unlisted, lambda: from_row(unlisted), row.when(listed, rank, bad))

    def survivors(self, tokens: Shortlist) -> jax.Array:
        k, p = self.filters.k, self.filters.p
        counted = (tokens.rank < k) & (tokens.keys >= self.base)
        mass = total(jnp.where(counted, self.row.weight(tokens.keys), 0.0))
        in_nucleus = (tokens.rank == 0) | (tokens.before < jnp.where(p < 1, p * mass, jnp.inf))
        return counted & in_nucleus & (tokens.keys >= self.floor)

    def budget(self, whole: jax.Array, active: jax.Array) -> jax.Array:
        """A token passes top-p if less than this mass ranks ahead of it."""
        k, p = self.filters.k, self.filters.p
        partial = active & (p < 1) & ((k < INT_MAX) | (self.base > MIN_FINITE_KEY))
        mass = self.row.when(
            partial,
            lambda: self._search(lambda t: t.tokens >= k, self.base, partial)[1].mass,
            whole,
        )
        return jnp.where(p < 1, p * mass, jnp.inf)

    def exact_cut(self, budget: jax.Array, active: jax.Array) -> tuple[Cut, Tally]:
        def enough(t: Tally) -> jax.Array:
            return (t.tokens >= self.filters.k) | ((t.tokens > 0) & (t.mass >= budget))

        return self._search(enough, self.floor, active)

    def _search(
        self, enough: Callable[[Tally], jax.Array], floor: jax.Array, active: jax.Array
    ) -> tuple[Cut, Tally]:
        row = self.row
        return search(
            row.measure,
            enough,
            floor=floor,
            top=row.top,
            size=row.size,
            dtype=row.dtype,
            skip=~active,
            while_loop=row.while_loop,
        )


class _Attempt(NamedTuple):
    rounds: jax.Array
    cut: Cut  # Keeps every survivor.
    exact: jax.Array  # Whether it keeps nothing else.
    token: jax.Array
    accepted: jax.Array


def _reject(rule: _Rule, key: noise.Key, active: jax.Array) -> jax.Array:
    row, k = rule.row, rule.filters.k
    groups = row.groups()
    budget = rule.budget(total(groups.masses), active)
    safe_budget = budget * (1 - _MARGIN)

    def attempt(s: _Attempt) -> _Attempt:
        running = ~s.accepted
        token, token_key = _propose(row, groups, key, s, running)
        in_cut = s.cut.keeps(token_key, token)

        # Only groups whose maximum reaches the token can hold anything that ranks above it.
        reach = groups.keys >= token_key
        mass_bound = total(jnp.where(reach, groups.masses, 0.0)) - row.weight(token_key)
        certain = s.exact | ((total(reach) * GROUP <= k) & (mass_bound < safe_budget))
        above = Cut(token_key, token - 1)
        nothing = Tally(jnp.int32(0), jnp.float32(0))
        ahead = row.when(running & in_cut & ~certain, lambda: row.measure(above), nothing)
        accepted = in_cut & (
            (ahead.tokens == 0) | ((ahead.tokens < k) & (ahead.mass < safe_budget))
        )

        borderline = in_cut & (ahead.tokens < k) & (ahead.mass < budget * (1 + _MARGIN))
        exact = running & ~accepted & (borderline | (s.rounds + 1 >= MAX_ROUNDS))
        cut = row.when(
            exact, lambda: rule.exact_cut(budget, exact)[0], select(in_cut, above, s.cut)
        )
        accepted |= s.exact | (exact & cut.keeps(token_key, token))
        return _Attempt(s.rounds + 1, cut, exact, token, accepted)

    start = _Attempt(jnp.int32(0), Cut.at(rule.floor), jnp.bool_(False), jnp.int32(-1), ~active)
    return row.while_loop(lambda s: ~s.accepted, attempt, start).token


def _propose(
    row: Row, groups: Groups, key: noise.Key, s: _Attempt, running: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draws a token and its key from within the cut.

    The first round draws from the whole of each group that reaches the cut, since the summary
    has those masses already.
    """
    first_round = s.rounds == 0
    whole = jnp.where(s.cut.keeps(groups.keys, groups.ids), groups.masses, 0.0), groups.ids
    masses, firsts = row.when(running & ~first_round, lambda: row.masses_within(s.cut), whole)
    keys, ids = row.load(row.winner(noise.race(key, 2 * s.rounds + 1, masses, firsts), firsts))
    allowed = select(first_round, Cut.at(MIN_FINITE_KEY), s.cut).keeps(keys, ids)
    weights = jnp.where(allowed, row.weight(keys), 0.0)
    token = row.winner(noise.race(key, 2 * s.rounds + 2, weights, ids), ids)
    return token, largest(jnp.where(ids == token, keys, ABSENT))
