"""Exact filtering and sampling without a sort, written once for every backend.

Every filter keeps a prefix of the ranking, so together they are one cut. A row's settings, never
its backend, decide how its token is drawn:

- Greedy takes the first best token of the first best group.
- With top-k up to `MAX_RACE`, the cut is found and its survivors run an exponential race: each
  weight is divided by an Exp(1) variate, and the largest wins. This is the Gumbel-max trick.
- Otherwise a group is drawn by its mass, and a token within it. If top-p renormalises over what
  top-k or min-p left, the cut is found first, and the draw is made within it.
- In all other cases the cut is rarely worth finding, and this is rejection sampling. The token is
  accepted if the tokens ranked above it number under k and weigh under p, which the summary alone
  usually shows. Otherwise the next draw is among those tokens. Every proposal is in proportion to
  probability over a superset of the survivors, so the accepted token is distributed exactly.

A setting that is None adds no code.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.sampling import noise
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.ranking import (
    ABSENT,
    GROUP,
    INF_ORDINAL,
    INT_MAX,
    MIN_ORDINAL,
    Cut,
    Goal,
    Tally,
    from_ordinal,
    select,
)
from jaxdecode.sampling.row import Groups, Row
from jaxdecode.sampling.settings import Settings

MAX_RACE = 256  # Each shard of a vocabulary sends the others this many candidates.
# Each rejection discards half of the remaining mass on average. After this many draws, finding the
# cut outright is the better bet, and it bounds the work.
MAX_ROUNDS = 4
# Sums of the same weights in different orders agree far more closely than this. A token within
# it of the top-p boundary is judged by the exact cut, so that `sample` and `cutoff` never differ.
_MARGIN = 2.0**-14


class Cutoff(NamedTuple):
    """All that it takes to tell a row's survivors and their probabilities."""

    top: jax.Array  # The best logit. NaN for a bad row, whose cut keeps nothing.
    cut: Cut
    mass: jax.Array  # The survivors' total weight.

    @classmethod
    def of_bad_row(cls) -> "Cutoff":
        return cls(jnp.float32(jnp.nan), Cut.at(INT_MAX), jnp.float32(1))


class Draw(NamedTuple):
    """A token, and the distribution that it came from."""

    token: jax.Array
    cutoff: Cutoff
    survivors: jax.Array  # How many, if they were counted.

    def listed(self, room: int) -> jax.Array:
        """How many survivors go in a list with so much `room`: all of them, or none."""
        return jnp.where(self.survivors <= room, self.survivors, 0)


def sample(row: Row, settings: Settings, key: noise.Key) -> jax.Array:
    """One token from the filtered distribution, or -1 for a bad row."""
    return _dispatch(
        row, settings, lambda best: best, lambda rule: _draw(rule, key), bad=jnp.int32(-1)
    )


def cutoff(row: Row, settings: Settings) -> Cutoff:
    """The exact cut that `sample` draws from."""
    return sample_with_cutoff(row, settings, None, counted=False).cutoff


def sample_with_cutoff(
    row: Row, settings: Settings, key: noise.Key | None, *, counted: bool
) -> Draw:
    """`sample` and `cutoff` from one search. With no key, nothing is drawn."""
    top, no_token = from_ordinal(row.top), jnp.int32(-1)

    def greedy(best: jax.Array) -> Draw:
        return Draw(best, Cutoff(top, Cut(row.top, best), jnp.float32(1)), jnp.int32(1))

    def filtered(rule: _Rule) -> Draw:
        cuts = (rule.k < INT_MAX) | (rule.budget < jnp.inf) | (rule.floor > MIN_ORDINAL)
        lowest, found = Cut.at(rule.floor), None
        cut, tally = lowest, Tally(jnp.int32(0), rule.groups.whole)
        if rule.searches:
            searching, found = rule.wanted & cuts, row.nothing_found()
            if rule.races_at_once:
                found = row.when(searching & rule.races, rule.listed_cut, found)
                searching &= ~rule.races
            found = row.when(searching, lambda: rule.exact_cut(searching), found)
            cut, tally = select(cuts, (found.cut, found.tally), (cut, tally))
        # With no search, it takes a pass to weigh what min-p leaves, or to count finite logits.
        if counted or (settings.min_p is not None and not rule.searches):
            unknown = ~cuts if rule.searches else cuts | counted
            tally = row.when(rule.wanted & unknown, lambda: row.within(lowest)[0], tally)
        token = no_token if key is None else _draw(rule, key, found)
        return Draw(token, Cutoff(top, cut, tally.mass), tally.tokens)

    bad = Draw(no_token, Cutoff.of_bad_row(), jnp.int32(0))
    return _dispatch(row, settings, greedy, filtered, bad)


def renormalises(settings: Settings, size: int) -> jax.Array | bool:
    """Whether top-p is a share of what another filter leaves, and not of the whole row."""
    earlier = []
    if settings.top_k is not None and not settings.top_p_first:
        earlier.append(settings.limit(size) < INT_MAX)
    if settings.min_p is not None and settings.min_p_first:
        earlier.append(settings.min_p > 0)
    if settings.top_p is None or not earlier:
        return False
    return (settings.top_p < 1) & functools.reduce(jnp.logical_or, earlier)


def _dispatch(row: Row, settings: Settings, greedy: Any, otherwise: Any, bad: Any) -> Any:
    """`greedy(best token)`, `otherwise(rule)` or `bad`, as suits the row."""
    good = (row.top > -INF_ORDINAL) & (row.top < INF_ORDINAL) & in_range(settings)
    if settings.greedy:
        return select(good, greedy(_best(row)), bad)
    result, k = bad, settings.limit(row.size)
    if settings.temperature is not None or settings.top_k is not None:
        result = row.when(good & (k == 1), lambda: greedy(_best(row)), bad)
    wanted = good & (k > 1)
    return row.when(wanted, lambda: otherwise(_Rule(row, settings, k, wanted)), result)


def _best(row: Row) -> jax.Array:
    group = row.first(row.maxima == row.top)
    return group * GROUP + row.first(row.load(group) == row.top)


class _Rule:
    """Which tokens of one row survive its filters.

    Attributes:
      k: The most that do.
      floor: The lowest ordinal that does.
      budget: Unless top-p renormalises, less than this mass ranks ahead of any that does.
      races: Whether k is small enough for a race.
      races_at_once: Whether a race's list is ready, and holds all that the filters need. Static.
      searches: Whether there is a filter whose cut takes a search. Static.
    """

    def __init__(self, row: Row, settings: Settings, k: jax.Array, wanted: jax.Array) -> None:
        self.row, self.settings, self.k, self.wanted = row, settings, k, wanted
        self.floor = settings.floor(row.top)
        self.races, self.renormalises = k <= MAX_RACE, renormalises(settings, row.size)
        self.races_at_once = row.listed and settings.top_k is not None and not settings.top_p_first
        self.searches = settings.top_k is not None or settings.top_p is not None
        # A race needs no masses, unless its top-p is a share of the whole row.
        skips_masses = (self.races & (not settings.top_p_first)) | self.renormalises
        self.groups: Groups = row.groups(wanted & ~skips_masses)
        self.budget = self._share_of(self.groups.whole)

    def exact_cut(self, wanted: jax.Array) -> Any:
        row, goal = self.row, Goal(self.k, self.budget, self.floor)
        if self.renormalises is False:
            return row.find(goal, row.nothing_found(), wanted)

        # First what top-p renormalises over, then top-p. In a loop, the search is compiled once.
        def step(state: tuple[jax.Array, Goal, Any]) -> tuple[jax.Array, Goal, Any]:
            left, goal, found = state
            found = row.find(goal, found, left > 0)
            return left - 1, self._nucleus_of(found), found

        first = select(self.renormalises, self._before_top_p(), goal)
        searches = jnp.where(wanted, 1 + jnp.int32(self.renormalises), 0)
        return row.while_loop(lambda s: s[0] > 0, step, (searches, first, row.nothing_found()))[2]

    def listed_cut(self) -> Any:
        """`exact_cut` with no branch, for a row that races and whose list is ready."""
        found = self.row.find_listed(self._before_top_p())
        return self.row.find_listed(self._nucleus_of(found))

    def leaves_room(self, ahead: Tally, margin: float) -> jax.Array:
        """Whether a token survives top-k and top-p, given what ranks `ahead` of it."""
        return ~Goal(self.k, self.budget * (1 + margin), self.floor).is_met(ahead)

    def _before_top_p(self) -> Goal:
        floor = self.floor if self.settings.min_p_first else jnp.int32(MIN_ORDINAL)
        k = jnp.int32(INT_MAX) if self.settings.top_p_first else self.k
        return Goal(k, jnp.float32(jnp.inf), floor)

    def _nucleus_of(self, found: Any) -> Goal:
        floor = jnp.maximum(self.floor, found.cut.ordinal)
        return Goal(self.k, self._share_of(found.tally.mass), floor)

    def _share_of(self, mass: jax.Array) -> jax.Array:
        p = self.settings.top_p
        return jnp.float32(jnp.inf) if p is None else jnp.where(p < 1, p * mass, jnp.inf)


class _Proposal(NamedTuple):
    token: jax.Array
    ordinal: jax.Array
    accepted: jax.Array


class _Round(NamedTuple):
    number: jax.Array
    exact: jax.Array  # Whether it works from the exact cut.
    proposal: _Proposal  # The last round's.


def _draw(rule: _Rule, key: noise.Key, known: Any = None) -> jax.Array:
    """`known` is `rule.exact_cut`, if it has been found. The token is the same either way."""
    row, settings = rule.row, rule.settings
    everything, lowest = Cut.at(MIN_ORDINAL), Cut.at(rule.floor)
    if not rule.searches and settings.min_p is None:
        return _propose(row, key, jnp.int32(0), rule.groups.masses, everything)[0]

    def race(found: Any) -> _Proposal:
        def score(ordinals: jax.Array, ids: jax.Array) -> jax.Array:
            weights = jnp.where(found.cut.keeps(ordinals, ids), row.weight(ordinals), 0.0)
            return weights * noise.speeds(key, jnp.int32(0), ids)

        return _Proposal(row.best_listed(found, score), jnp.int32(ABSENT), jnp.bool_(True))

    def judge_exactly(proposal: _Proposal, wanted: jax.Array) -> tuple[Cut, _Proposal]:
        found = known or rule.exact_cut(wanted)
        proposal = proposal._replace(accepted=found.cut.keeps(proposal.ordinal, proposal.token))
        if settings.top_k is not None and not rule.races_at_once:
            proposal = row.when(wanted & rule.races, lambda: race(found), proposal)
        return found.cut, proposal

    def one_round(s: _Round) -> _Round:
        """Judges the last proposal, and if that is rejected makes another."""
        last, running = s.proposal, ~s.proposal.accepted
        # Only a token that reaches the floor needs judging. The next comes from above it.
        pending = ~s.exact & (last.ordinal >= rule.floor)
        cut = select(pending, Cut(last.ordinal, last.token - 1), lowest)
        if rule.searches:
            exact = running & s.exact
            cut, last = row.when(exact, lambda: judge_exactly(last, exact), (cut, last))

        # The first draw is from the whole of each group that reaches the floor, as the summary
        # has those masses already.
        rough = (s.number == 0) & ~s.exact
        unweighed = Tally.empty(), jnp.where(row.maxima >= rule.floor, rule.groups.masses, 0.0)
        ahead, masses = row.when(~last.accepted & ~rough, lambda: row.within(cut), unweighed)
        last = last._replace(accepted=last.accepted | (pending & rule.leaves_room(ahead, -_MARGIN)))
        borderline = pending & rule.leaves_room(ahead, _MARGIN)

        def propose() -> _Proposal:
            token, own = _propose(row, key, s.number, masses, select(rough, everything, cut))
            return _Proposal(token, own, s.exact | _surely_survives(rule, own))

        last = row.when(~last.accepted & ~borderline, propose, last)
        return _Round(s.number + 1, borderline | (s.number + 1 >= MAX_ROUNDS), last)

    first = _Proposal(jnp.int32(-1), jnp.int32(ABSENT), ~rule.wanted)
    if rule.races_at_once:
        first = row.when(rule.wanted & rule.races, lambda: race(known or rule.listed_cut()), first)
    start = _Round(jnp.int32(0), rule.races | rule.renormalises, first)
    return row.while_loop(lambda s: ~s.proposal.accepted, one_round, start).proposal.token


def _propose(
    row: Row, key: noise.Key, number: jax.Array, masses: jax.Array, cut: Cut
) -> tuple[jax.Array, jax.Array]:
    """Draws a group by its mass, then a token of it that `cut` keeps: its id and ordinal."""
    speeds = noise.speeds(key, number + 1, row.positions(2 - (-len(masses) // GROUP)))
    # A column of the groups, and then a group of the column, takes a tenth of the random bits.
    column = row.argmax(masses.sum(0) * speeds[:1].sum(0))
    group = row.argmax(row.column(masses, column) * speeds[2:]) * GROUP + column
    ordinals, ids = row.load(group), group * GROUP + row.lanes()
    weights = jnp.where(cut.keeps(ordinals, ids), row.weight(ordinals), 0.0)
    lane = row.argmax(weights * speeds[1:2].sum(0))
    return group * GROUP + lane, row.pick(ordinals, lane)


def _surely_survives(rule: _Rule, ordinal: jax.Array) -> jax.Array:
    """Judges a token by the summary: all that ranks above it is in the groups that reach it."""
    if not rule.searches:
        return ordinal >= rule.floor
    row = rule.row
    reach = row.maxima >= ordinal
    groups, mass = row.tally(reach, rule.groups.masses)
    ahead = Tally(groups * GROUP - 1, mass - row.weight(ordinal))
    return (ordinal >= rule.floor) & rule.leaves_room(ahead, -_MARGIN)
