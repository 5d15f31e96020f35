"""Exact filtering and sampling of one row without a sort, written once for XLA and the kernels.

A row's settings, never its backend, decide how its token is drawn. A bad row gets -1, and a greedy
one its first best token. For any other, `filters.py` says which tokens survive, and `draws.py`
draws one of them. `ranking.py` defines ordinals, cuts and tallies, and `row.py` weights and groups.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxdecode.sampling import noise
from jaxdecode.sampling.draws import draw
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.filters import Filters
from jaxdecode.sampling.ranking import (
    GROUP,
    INF_ORDINAL,
    INT_MAX,
    MIN_ORDINAL,
    Cut,
    Tally,
    from_ordinal,
    select,
)
from jaxdecode.sampling.row import Row
from jaxdecode.sampling.settings import SamplingSettings

T = TypeVar("T")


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


def sample(row: Row, settings: SamplingSettings, key: noise.Key) -> jax.Array:
    """One token from the filtered distribution, or -1 for a bad row."""
    return _by_kind_of_row(
        row,
        settings,
        greedy=lambda best: best,
        filtered=lambda filters: draw(filters, key),
        bad=jnp.int32(-1),
    )


def cutoff(row: Row, settings: SamplingSettings) -> Cutoff:
    """The exact cut that `sample` draws from."""
    return sample_with_cutoff(row, settings, None, counted=False).cutoff


def sample_with_cutoff(
    row: Row, settings: SamplingSettings, key: noise.Key | None, *, counted: bool
) -> Draw:
    """`sample` and `cutoff` from one search. With no key, nothing is drawn."""
    top, no_token = from_ordinal(row.top), jnp.int32(-1)

    def greedy(best: jax.Array) -> Draw:
        return Draw(best, Cutoff(top, Cut(row.top, best), jnp.float32(1)), jnp.int32(1))

    def filtered(filters: Filters) -> Draw:
        if settings.only_races:
            survivors = filters.racing_cut()
            token = no_token if key is None else draw(filters, key, survivors)
            return Draw(
                token, Cutoff(top, survivors.cut, survivors.tally.mass), survivors.tally.tokens
            )
        is_filtered = (filters.k < INT_MAX) | (filters.budget < jnp.inf)
        is_filtered |= filters.floor > MIN_ORDINAL
        lowest, found = Cut.at(filters.floor), None
        cut, tally = lowest, Tally(jnp.int32(0), filters.groups.whole)
        if filters.searches:
            searching, found = filters.wanted & is_filtered, row.nothing_found()
            if filters.races_at_once:
                found = row.when(searching & filters.races, filters.listed_cut, found)
                searching &= ~filters.races
            found = row.when(searching, lambda: filters.exact_cut(searching), found)
            cut, tally = select(is_filtered, (found.cut, found.tally), (cut, tally))
        # With no search, it takes a pass to weigh what a floor leaves, or to count finite logits.
        if counted or (filters.has_floor and not filters.searches):
            unknown = ~is_filtered if filters.searches else is_filtered | counted
            tally = row.when(filters.wanted & unknown, lambda: row.within(lowest)[0], tally)
        if counted:  # The count must not change the last bit of an unfiltered row's logprobs.
            tally = Tally(tally.tokens, jnp.where(is_filtered, tally.mass, filters.groups.whole))
        token = no_token if key is None else draw(filters, key, found)
        return Draw(token, Cutoff(top, cut, tally.mass), tally.tokens)

    bad = Draw(no_token, Cutoff.of_bad_row(), jnp.int32(0))
    return _by_kind_of_row(row, settings, greedy=greedy, filtered=filtered, bad=bad)


def _by_kind_of_row(
    row: Row,
    settings: SamplingSettings,
    *,
    greedy: Callable[[jax.Array], T],
    filtered: Callable[[Filters], T],
    bad: T,
) -> T:
    """`greedy(best token)`, `filtered(filters)` or `bad`, as suits the row."""
    good = (row.top > -INF_ORDINAL) & (row.top < INF_ORDINAL) & in_range(settings)
    if settings.greedy:
        return select(good, greedy(_best(row)), bad)
    result, k = bad, settings.limit(row.size)
    if not row.branches:  # Then every row races, and a race of one gives the greedy token.
        return row.when(good, lambda: filtered(Filters(row, settings, k, good)), bad)
    if settings.temperature is not None or settings.top_k is not None:
        result = row.when(good & (k == 1), lambda: greedy(_best(row)), bad)
    wanted = good & (k > 1)
    return row.when(wanted, lambda: filtered(Filters(row, settings, k, wanted)), result)


def _best(row: Row) -> jax.Array:
    """The first best token of the first best group."""
    group = row.first(row.maxima == row.top)
    return group * GROUP + row.first(row.load(group) == row.top)
