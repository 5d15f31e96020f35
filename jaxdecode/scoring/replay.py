"""Which tokens of a trainer's logits a row of `kept` stands for.

A row that lists ids stands for those. One that overflowed stands for as many of the best tokens as
survived, leaving out the bans that it lists. The scored token joins either.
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
from jaxdecode.sampling.ranking import INT_MAX, Cut, logit_ordinal
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import VocabularySplit, vary
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla import edits, summary

T = TypeVar("T")


class Members(NamedTuple):
    """A set of tokens for each row: what `cut` keeps, with `flipped` ids taken out or put in."""

    cut: Cut  # [rows]
    flipped: jax.Array  # [rows, K + 1], distinct and padded with -1.

    @classmethod
    def listed(cls, kept: jax.Array, tokens: jax.Array | None, size: int) -> "Members":
        nothing = jnp.full_like(kept, INT_MAX, shape=len(kept))
        return cls(Cut(nothing, nothing), distinct(_and_scored(kept, tokens), size))

    def only(self, logits: jax.Array, vocabulary: VocabularySplit) -> tuple[jax.Array, jax.Array]:
        """One row's logits with -inf for every other token, and their ids, as `[G, 128]`.

        It is a mask, since the gradient of a gather is a scatter, which needs a row of its own.
        """
        width = len(logits)
        local = jnp.where(self.flipped >= 0, self.flipped - vocabulary.offset(width), -1)
        logits, ids = summary.in_groups(logits), summary.in_groups(vocabulary.ids(width), blank=-1)
        in_cut = self.cut.keeps(logit_ordinal(lax.stop_gradient(logits)), ids)
        return jnp.where(in_cut ^ edits.marked(local, width), logits, -jnp.inf), ids


def check_kept(
    check: Checks,
    kept: ArrayLike | None,
    settings: SamplingSettings,
    tokens: jax.Array | None = None,
) -> jax.Array | None:
    if kept is None:
        return None
    if tokens is not None and tokens.shape[-1] != 1:
        need = "one id a row when kept is given, since each would join the survivors"
        raise check.error("tokens", f"{tokens.shape[-1]} ids a row", need)
    for name in declared(settings, "range"):
        if name != "temperature" and getattr(settings, name) is not None:
            need = "left out when kept is given, since kept already says which tokens survive"
            raise check.error(name, f"{name} and kept", need)
    return check.ints("kept", kept, "... K")


def count_ids(kept: jax.Array, size: int) -> jax.Array:
    """How many entries of each row are ids. A row with none overflowed."""
    return ((kept >= 0) & (kept < size)).sum(-1, jnp.int32)


def certain_if_alone(logits: jax.Array, members: jax.Array) -> jax.Array:
    """A lone survivor is certain, even a forced token whose logit is -inf."""
    return jnp.where((members[:, None] == 1) & (logits == -jnp.inf), 0.0, logits)


def replayed_logits(
    logits: jax.Array, kept: jax.Array, tokens: jax.Array, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """Copies of `logits` that are -inf outside what `kept` stands for: with the token, and without.

    It is for a chunk of rows, where the time of a second search matters more than the memory.
    """
    vocabulary, width = backend.vocabulary, logits.shape[1]
    size, fixed = width * vocabulary.shards, lax.stop_gradient(logits)
    overflowed, listed = count_ids(kept, size) == 0, Members.listed(kept, None, size)
    best, good = best_members(fixed, kept, None, overflowed, backend)

    def prepared(x: jax.Array, listed: Members) -> jax.Array:
        x = certain_if_alone(x, jnp.where(overflowed, 0, (listed.flipped >= 0).sum(1)))
        return jnp.where((good | ~overflowed)[:, None], x, jnp.nan)

    def survives(members: Members, x: jax.Array) -> jax.Array:
        return members.only(x, vocabulary)[0].ravel()[:width] != -jnp.inf

    is_kept = jax.vmap(survives)(select_rows(overflowed, best, listed), prepared(fixed, listed))
    is_kept = lax.optimization_barrier(is_kept)  # Or each reader would unpack it again, slowly.
    is_scored = vocabulary.ids(width)[None] == tokens
    with_token = prepared(logits, Members.listed(kept, tokens, size))
    return (
        jnp.where(is_kept | is_scored, with_token, -jnp.inf),
        jnp.where(is_kept, prepared(logits, listed), -jnp.inf),
    )


def best_members(
    logits: jax.Array,
    kept: jax.Array,
    tokens: jax.Array | None,
    overflowed: jax.Array,
    backend: Backend,
) -> tuple[Members, jax.Array]:
    """The members of rows that overflowed, and whether each row can be replayed."""
    vocabulary = backend.vocabulary
    size = logits.shape[1] * vocabulary.shards
    survivors, needs_mask, listed = Overflow.read(kept, size)
    survivors = jnp.where(overflowed, survivors, 1)  # The cheapest search, for a row not wanted.

    def ranked(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The ordinals of some ids, and whether each has a finite logit."""
        values = vocabulary.take(logits, ids)
        return logit_ordinal(values), (ids >= 0) & (values > -jnp.inf)

    def keeps(cut: Cut, ordinals: jax.Array, ids: jax.Array) -> jax.Array:
        return Cut(cut.ordinal[:, None], cut.last[:, None]).keeps(ordinals, ids)

    bans = distinct(listed, size)
    ban_ordinals, unmasked = ranked(bans)

    # Each ban inside the cut takes a place, so the cut is longer by as many. At first it has room
    # for them all, which on the rollout's own logits is right.
    def search(last: _Search) -> _Search:
        count = jnp.where(survivors > 0, survivors + last.room, 0)
        cutoff = find_cutoff(logits, SamplingSettings(top_k=count), backend=backend)
        inside = (unmasked & keeps(cutoff.cut, ban_ordinals, bans)).sum(1, jnp.int32)
        return vary(_Search(inside, inside < last.room, cutoff.cut, ~jnp.isnan(cutoff.top)), axes)

    axes, room = vocabulary.row_axes(logits), unmasked.sum(1, jnp.int32)
    start = vary(_Search(room, room >= 0, Cut(room, room), room >= 0), axes)
    found = lax.while_loop(lambda s: any_row(s.too_long.any()), search, start)

    ids = distinct(_and_scored(bans, tokens), size)
    is_scored = jnp.zeros_like(ids, bool) if tokens is None else ids == tokens
    flipped = jnp.where(keeps(found.cut, ranked(ids)[0], ids) ^ is_scored, ids, -1)
    masked = (listed >= 0).any(1) & ~unmasked.any(1)
    return Members(found.cut, flipped), found.good & (masked | ~needs_mask)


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


def _and_scored(ids: jax.Array, tokens: jax.Array | None) -> jax.Array:
    scored = jnp.full((len(ids), 1), -1, jnp.int32) if tokens is None else tokens
    return jnp.concatenate([ids, scored], axis=1)


def distinct(ids: jax.Array, size: int) -> jax.Array:
    """With -1 for a repeat, or an id outside the vocabulary."""
    ids = lax.sort(ids, is_stable=False)
    previous = jnp.pad(ids, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    return jnp.where((ids > previous) & (ids >= 0) & (ids < size), ids, -1)
