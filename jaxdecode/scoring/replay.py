"""Which tokens of a trainer's logits a row of `kept` stands for.

A row that lists ids stands for those. One that overflowed stands for as many of the best tokens as
survived, leaving out the bans that it lists.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.ops.cutoff import find_cutoff
from jaxdecode.sampling.fields import declared
from jaxdecode.sampling.kept import Overflow
from jaxdecode.sampling.ranking import INF_ORDINAL, INT_MAX, Cut, logit_ordinal
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import VocabularySplit, vary
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla import edits, summary

T = TypeVar("T")


class Members(NamedTuple):
    """A set of tokens for each row: what `cut` keeps, with `flipped` ids taken out or put in."""

    cut: Cut  # [rows]
    flipped: jax.Array  # [rows, K], distinct and padded with -1.

    @classmethod
    def listed(cls, ids: jax.Array) -> "Members":
        nothing = jnp.full_like(ids, INT_MAX, shape=len(ids))
        return cls(Cut(nothing, nothing), ids)

    def has(self, ids: jax.Array, logits: jax.Array) -> jax.Array:
        """Whether each of `ids[rows, N]` is a member, given their `logits`."""
        ordinals = jnp.minimum(logit_ordinal(logits), INF_ORDINAL)  # A NaN could reach any cut.
        return _keeps(self.cut, ordinals, ids) ^ (ids[:, :, None] == self.flipped[:, None]).any(2)

    def mask(self, logits: jax.Array, vocabulary: VocabularySplit) -> jax.Array:
        """`[rows, V]`, true at each member that is not banned."""

        def one_row(members: Members, x: jax.Array) -> jax.Array:
            return members.only(x, vocabulary)[0].ravel()[: len(x)] != -jnp.inf

        # Without the barrier each reader would unpack it again, slowly.
        return lax.optimization_barrier(jax.vmap(one_row)(self, logits))

    def only(self, logits: jax.Array, vocabulary: VocabularySplit) -> tuple[jax.Array, jax.Array]:
        """One row's logits with -inf for every other token, and their ids, as `[G, 128]`."""
        width = len(logits)
        local = jnp.where(self.flipped >= 0, self.flipped - vocabulary.offset(width), -1)
        logits, ids = summary.in_groups(logits), summary.in_groups(vocabulary.ids(width), blank=-1)
        in_cut = self.cut.keeps(logit_ordinal(lax.stop_gradient(logits)), ids)
        return jnp.where(in_cut ^ edits.marked(local, width), logits, -jnp.inf), ids


def check_kept(
    check: Checks, kept: ArrayLike | None, settings: SamplingSettings
) -> jax.Array | None:
    if kept is None:
        return None
    for name in declared(settings, "keyword"):
        if name != "temperature" and getattr(settings, name) is not None:
            need = "left out when kept is given, since kept already holds the result of the filters"
            raise check.error(name, f"{name} and kept", need)
    return check.ints("kept", kept, "... K")


def count_ids(kept: jax.Array, size: int) -> jax.Array:
    """How many entries of each row are ids. A row with none overflowed."""
    return ((kept >= 0) & (kept < size)).sum(-1, jnp.int32)


def best_members(
    logits: jax.Array, kept: jax.Array, overflowed: jax.Array, backend: Backend
) -> tuple[Members, jax.Array, jax.Array]:
    """The members of rows that overflowed, their number or 0 for all, and which rows are good."""
    vocabulary = backend.vocabulary
    size = logits.shape[1] * vocabulary.shards
    survivors, needs_mask, listed = Overflow.read(kept, size)
    survivors = jnp.where(overflowed, survivors, 1)  # The cheapest search, for a row not wanted.

    bans = distinct(listed, size)
    values = vocabulary.take(logits, bans)
    ordinals, unmasked = logit_ordinal(values), (bans >= 0) & (values > -jnp.inf)

    # Each ban inside the cut takes a place, so the cut is longer by as many. At first it has room
    # for them all, which on the rollout's own logits is right.
    def search(last: _Search) -> _Search:
        count = jnp.where(survivors > 0, survivors + last.room, 0)
        cutoff = find_cutoff(logits, SamplingSettings(top_k=count), backend=backend)
        inside = (unmasked & _keeps(cutoff.cut, ordinals, bans)).sum(1, jnp.int32)
        return vary(_Search(inside, inside < last.room, cutoff.cut, ~jnp.isnan(cutoff.top)), axes)

    axes, room = vocabulary.row_axes(logits), unmasked.sum(1, jnp.int32)
    start = vary(_Search(room, room >= 0, Cut(room, room), room >= 0), axes)
    found = lax.while_loop(lambda s: any_row(s.too_long.any()), search, start)

    flipped = jnp.where(_keeps(found.cut, ordinals, bans), bans, -1)
    masked = (listed >= 0).any(1) & ~unmasked.any(1)
    return Members(found.cut, flipped), survivors, found.good & (masked | ~needs_mask)


def select_rows(condition: jax.Array, if_true: T, if_false: T) -> T:
    # `jnp.where` fails here under a `vmap` over an Explicit mesh axis.
    return jax.tree.map(
        lambda a, b: lax.select(lax.broadcast_in_dim(condition, b.shape, [0]), a, b),
        if_true,
        if_false,
    )


class _Search(NamedTuple):
    room: jax.Array  # For bans, in the next cut.
    too_long: jax.Array  # Whether this one had room to spare.
    cut: Cut
    good: jax.Array


def _keeps(cut: Cut, ordinals: jax.Array, ids: jax.Array) -> jax.Array:
    return Cut(cut.ordinal[:, None], cut.last[:, None]).keeps(ordinals, ids)


def distinct(ids: jax.Array, size: int) -> jax.Array:
    """With -1 for a repeat, or an id outside the vocabulary."""
    ids = lax.sort(ids, is_stable=False)
    previous = jnp.pad(ids, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    return jnp.where((ids > previous) & (ids >= 0) & (ids < size), ids, -1)
