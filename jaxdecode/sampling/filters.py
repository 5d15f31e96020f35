"""Which tokens of a row survive top-k, top-p and min-p.

Tokens rank by logit, and each filter keeps a prefix of that ranking. So together they are one cut,
which ends at k tokens, at a budget of mass, or at a floor on the logit, whichever comes first.

Top-p is that of Holtzman et al. (2020), arXiv:1904.09751, and min-p that of Nguyen et al. (2024),
arXiv:2407.01082.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.sampling.ranking import INT_MAX, MIN_ORDINAL, Goal, Tally, select
from jaxdecode.sampling.row import Prefix, Row
from jaxdecode.sampling.settings import MAX_RACE, SamplingSettings


class Filters:
    """One row's filters. Those that are None in `settings` add no code.

    Attributes:
      wanted: False for a row whose result is not used, but which runs beside others under `vmap`.
      k: The most tokens that survive.
      floor: The lowest ordinal that does.
      budget: A token survives if the mass ahead of it is below this, unless top-p renormalises.
      renormalises: Whether top-p is a share of what another filter leaves, and not of the row.
      races: Whether k is small enough for a race, as in `draws.py`.
      groups: The masses of the row's groups, unless it needs none.
      has_floor: Whether any filter sets a floor. Static.
      searches: Whether any filter's cut takes a search, as top-k's and top-p's do. Static.
      races_at_once: Whether a race's list is ready, and holds all that the filters need. Static.
    """

    def __init__(
        self, row: Row, settings: SamplingSettings, k: jax.Array, wanted: jax.Array
    ) -> None:
        self.row, self.settings, self.k, self.wanted = row, settings, k, wanted
        floor = settings.floor(row.top)
        self.has_floor = floor is not None
        self.floor = jnp.int32(MIN_ORDINAL) if floor is None else floor
        self.races, self.renormalises = k <= MAX_RACE, _renormalises(settings, row.size)
        self.races_at_once = row.listed and settings.top_k is not None and not settings.top_p_first
        self.searches = settings.top_k is not None or settings.top_p is not None
        # A race needs no masses, unless its top-p is a share of the whole row.
        skips_masses = (self.races & (not settings.top_p_first)) | self.renormalises
        if settings.only_races and not settings.top_p_first:
            self.groups, self.budget = row.unweighed(), jnp.float32(jnp.inf)
        else:
            self.groups = row.groups(wanted & ~skips_masses)
            self.budget = self._share_of(self.groups.whole)

    def exact_cut(self, wanted: jax.Array) -> Prefix:
        """Searches the row for the survivors: twice, if top-p renormalises."""
        row, goal = self.row, Goal(self.k, self.budget, self.floor)
        if self.renormalises is False:  # A Python bool, so it is off in every row.
            return row.find(goal, row.nothing_found(), wanted)

        # First what top-p renormalises over, then top-p. In a loop, the search is compiled once.
        def search(state: _Searches) -> _Searches:
            found = row.find(state.goal, state.found, state.left > 0)
            return _Searches(state.left - 1, self._nucleus_of(found), found)

        first_goal = select(self.renormalises, self._before_top_p(), goal)
        count = jnp.where(wanted, 1 + jnp.int32(self.renormalises), 0)
        start = _Searches(count, first_goal, row.nothing_found())
        return row.while_loop(lambda state: state.left > 0, search, start).found

    def racing_cut(self) -> Prefix:
        """`exact_cut` where every row is known to race, with no branch if its list is ready."""
        if not self.row.listed:
            return self.exact_cut(self.wanted)
        if self.renormalises is False:
            return self.row.find_listed(Goal(self.k, self.budget, self.floor))
        return self.listed_cut()

    def listed_cut(self) -> Prefix:
        """`exact_cut` with no branch, for a row that races and whose list is ready."""
        found = self.row.find_listed(self._before_top_p())
        return self.row.find_listed(self._nucleus_of(found))

    def leaves_room(self, ahead: Tally, margin: float) -> jax.Array:
        """Whether a token survives top-k and top-p, given what ranks `ahead` of it.

        A positive `margin` is lenient about top-p's budget, and a negative one strict.
        """
        return ~Goal(self.k, self.budget * (1 + margin), self.floor).is_met(ahead)

    def _before_top_p(self) -> Goal:
        floor = self.floor if self.settings.min_p_first else jnp.int32(MIN_ORDINAL)
        k = jnp.int32(INT_MAX) if self.settings.top_p_first else self.k
        return Goal(k, jnp.float32(jnp.inf), floor)

    def _nucleus_of(self, found: Prefix) -> Goal:
        floor = jnp.maximum(self.floor, found.cut.ordinal)
        return Goal(self.k, self._share_of(found.tally.mass), floor)

    def _share_of(self, mass: jax.Array) -> jax.Array:
        p = self.settings.top_p
        return jnp.float32(jnp.inf) if p is None else jnp.where(p < 1, p * mass, jnp.inf)


class _Searches(NamedTuple):
    left: jax.Array
    goal: Goal  # Of the next one.
    found: Prefix  # By the last one.


def _renormalises(settings: SamplingSettings, size: int) -> jax.Array | bool:
    earlier = []
    if settings.top_k is not None and not settings.top_p_first:
        earlier.append(settings.limit(size) < INT_MAX)
    if settings.min_p is not None and settings.min_p_first:
        earlier.append(settings.min_p > 0)
    if settings.top_p is None or not earlier:
        return False
    return (settings.top_p < 1) & functools.reduce(jnp.logical_or, earlier)
