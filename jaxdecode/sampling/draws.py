"""Draws a token from the survivors of a row's filters, in proportion to its weight.

Every draw is a race: each weight is divided by an Exp(1) variate, and the largest wins. That is the
Gumbel-max trick (Maddison et al., 2014, arXiv:1411.0030) without the logarithm. With k up to
`MAX_RACE`, the cut is found and its survivors race. Otherwise groups of tokens race by their mass,
then the tokens of the winner, and the cut is rarely worth finding. So this is rejection sampling:

    propose a token from the whole row
    while the tokens that outrank it number k or more, or weigh p or more, or it is under the floor:
        propose again, from among the tokens that outrank it and reach the floor

Each proposal is from a superset of the survivors, in proportion to weight, so the accepted token is
distributed exactly. The groups' maxima and masses usually show that the first one survives, and
then the row is not read again. It falls back on the exact cut if top-p renormalises, if a token is
too near top-p's boundary to call, or after `MAX_ROUNDS` proposals.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.sampling import noise
from jaxdecode.sampling.filters import Filters
from jaxdecode.sampling.ranking import ABSENT, GROUP, MIN_ORDINAL, Cut, Tally, cdiv, select
from jaxdecode.sampling.row import Prefix, Row

# Each rejection discards half of the remaining mass on average. After this many draws, finding the
# cut outright is the better bet, and it bounds the work.
MAX_ROUNDS = 4
# Sums of the same weights in different orders agree far more closely than this. A token within
# it of the top-p boundary is judged by the exact cut, so that `sample` and `cutoff` never differ.
_MARGIN = 2.0**-14
_RACE_STREAM = 0  # Of random numbers. The proposal of round n takes stream n + 1.


class _Proposal(NamedTuple):
    token: jax.Array
    ordinal: jax.Array
    accepted: jax.Array


class _Round(NamedTuple):
    number: jax.Array
    exact: jax.Array  # Whether it works from the exact cut.
    proposal: _Proposal  # The last round's. Before the first, it is a token under any floor.


class _Verdict(NamedTuple):
    """On a round's proposal, and if that is rejected, where the next one comes from."""

    proposal: _Proposal
    too_near: jax.Array  # To top-p's boundary. The next round judges it again, by the exact cut.
    cut: Cut
    masses: jax.Array  # [height, 128], what `cut` keeps of each group.


def draw(filters: Filters, key: noise.Key, known: Prefix | None = None) -> jax.Array:
    """`known` is `filters.exact_cut`, if it has been found. The token is the same either way."""
    row = filters.row
    if filters.settings.only_races:
        return _race(row, key, known or filters.racing_cut()).token
    if not filters.searches and not filters.has_floor:
        return _propose(row, key, jnp.int32(0), filters.groups.masses, Cut.at(MIN_ORDINAL))[0]

    def one_round(state: _Round) -> _Round:
        last, too_near, cut, masses = _judge(filters, key, state, known)

        def propose() -> _Proposal:
            token, ordinal = _propose(row, key, state.number, masses, cut)
            return _Proposal(token, ordinal, state.exact | _surely_survives(filters, ordinal))

        proposal = row.when(~last.accepted & ~too_near, propose, last)
        return _Round(state.number + 1, too_near | (state.number + 1 >= MAX_ROUNDS), proposal)

    first = _Proposal(token=jnp.int32(-1), ordinal=jnp.int32(ABSENT), accepted=~filters.wanted)
    if filters.races_at_once:
        races = filters.wanted & filters.races
        first = row.when(races, lambda: _race(row, key, known or filters.listed_cut()), first)
    start = _Round(jnp.int32(0), filters.races | filters.renormalises, first)
    return row.while_loop(lambda state: ~state.proposal.accepted, one_round, start).proposal.token


def _judge(filters: Filters, key: noise.Key, state: _Round, known: Prefix | None) -> _Verdict:
    """Accepts the last proposal, or finds the tokens to propose from next, in one pass at most."""
    row, last = filters.row, state.proposal
    # A token under the floor is rejected unseen. Any other is judged by the tokens that outrank it.
    by_rank = ~state.exact & (last.ordinal >= filters.floor)
    above_last = Cut(last.ordinal, last.token - 1)  # Ties rank by id.
    cut = select(by_rank, above_last, Cut.at(filters.floor))

    def by_exact_cut(exact: jax.Array) -> tuple[Cut, _Proposal]:
        found = known or filters.exact_cut(exact)
        judged = last._replace(accepted=found.cut.keeps(last.ordinal, last.token))
        # A row that races and had no list ready does so here, so that one search is compiled.
        if filters.settings.top_k is not None and not filters.races_at_once:
            judged = row.when(exact & filters.races, lambda: _race(row, key, found), judged)
        return found.cut, judged

    judged = last
    if filters.searches:
        exact = ~last.accepted & state.exact
        cut, judged = row.when(exact, lambda: by_exact_cut(exact), (cut, last))

    # The first proposal needs no pass. It is from whole groups, whose masses the summary has.
    from_summary = (state.number == 0) & ~state.exact
    whole_groups = jnp.where(row.maxima >= filters.floor, filters.groups.masses, 0.0)
    needs_pass = ~judged.accepted & ~from_summary
    ahead, masses = row.when(needs_pass, lambda: row.within(cut), (Tally.empty(), whole_groups))
    accepted = judged.accepted | (by_rank & filters.leaves_room(ahead, -_MARGIN))
    too_near = by_rank & filters.leaves_room(ahead, _MARGIN)  # It matters only if not accepted.
    cut = select(from_summary, Cut.at(MIN_ORDINAL), cut)
    return _Verdict(judged._replace(accepted=accepted), too_near, cut, masses)


def _race(row: Row, key: noise.Key, survivors: Prefix) -> _Proposal:
    """The survivor whose weight is largest once divided by an Exp(1) variate of its own."""

    def score(ordinals: jax.Array, ids: jax.Array) -> jax.Array:
        weights = jnp.where(survivors.cut.keeps(ordinals, ids), row.weight(ordinals), 0.0)
        return weights * noise.speeds(key, jnp.int32(_RACE_STREAM), ids)

    return _Proposal(row.best_listed(survivors, score), jnp.int32(ABSENT), jnp.bool_(True))


def _propose(
    row: Row, key: noise.Key, number: jax.Array, masses: jax.Array, cut: Cut
) -> tuple[jax.Array, jax.Array]:
    """Draws a group by its mass, then a token of it that `cut` keeps: its id and ordinal.

    `masses` is a table of 128 columns. To draw a column, and then a group of that column, takes a
    tenth of the random bits that a race of all the groups would.
    """
    speeds = noise.speeds(key, number + 1, row.positions(2 + cdiv(len(masses), GROUP)))
    # Mosaic GPU cannot index a row of registers, so a slice of one row is summed.
    column_noise, lane_noise, group_noise = speeds[:1].sum(0), speeds[1:2].sum(0), speeds[2:]
    column = row.argmax(masses.sum(0) * column_noise)
    group = row.argmax(row.column(masses, column) * group_noise) * GROUP + column
    ordinals, ids = row.load(group), group * GROUP + row.lanes()
    weights = jnp.where(cut.keeps(ordinals, ids), row.weight(ordinals), 0.0)
    lane = row.argmax(weights * lane_noise)
    return group * GROUP + lane, row.pick(ordinals, lane)


def _surely_survives(filters: Filters, ordinal: jax.Array) -> jax.Array:
    """Judges a token by the summary: all that outranks it is in the groups that reach it."""
    if not filters.searches:
        return ordinal >= filters.floor
    row = filters.row
    groups, mass = row.tally(row.maxima >= ordinal, filters.groups.masses)
    at_most_ahead = Tally(groups * GROUP - 1, mass - row.weight(ordinal))
    return (ordinal >= filters.floor) & filters.leaves_room(at_most_ahead, -_MARGIN)
