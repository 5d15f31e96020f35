"""The sampler's view of a row in XLA, whole or as one shard of a vocabulary."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.ops import summary
from jaxdecode.ops.implementation import target
from jaxdecode.ops.selection import best, best_tokens
from jaxdecode.ops.vocabulary import WHOLE, Vocabulary, vary
from pallas_kernels.portable.ranking import (
    ABSENT,
    GROUP,
    MAX_K,
    Cut,
    Tally,
    from_key,
    logit_key,
    select,
    total,
)
from pallas_kernels.portable.row import Filters, Groups, Row, Shortlist

# Shapes are static, so a batch whose every k is this small gets a cheaper shortlist.
_SMALL_K = 64


class Digest(NamedTuple):
    """What is worked out for all the rows of a batch together."""

    maxima: jax.Array  # Of this device's groups.
    masses: jax.Array | None  # Likewise. A whole row weighs its groups only if it must.
    heads: jax.Array  # The best key in each group of the whole vocabulary.
    listed: tuple[jax.Array, jax.Array]  # The keys and ids of the best tokens, in order.


def map_rows(
    function: Callable[..., Any],
    logits: jax.Array,
    parameters: tuple[jax.Array, ...],
    *others: jax.Array,
    vocabulary: Vocabulary = WHOLE,
    implementation: str = "xla",
) -> Any:
    """Calls `function(row, filters, *others)` on each row of `logits[rows, V]`."""
    filters = Filters.of(logits.shape[1] * vocabulary.shards, *parameters)
    rest = digest(logits, filters, vocabulary, implementation), filters, *others

    def one(batch: jax.Array, index: jax.Array | int, rest: Any) -> Any:
        row_digest, filters, *others = rest
        row = XlaRow(batch, index, row_digest, filters.scale, vocabulary)
        return function(row, filters, *others)

    # An accelerator needs the rows together, and so do collectives.
    if target(logits) != "cpu" or vocabulary != WHOLE or not len(logits):
        return jax.vmap(lambda x, rest: one(x[None], 0, rest))(logits, rest)
    # On the CPU each row takes only its own branches.
    rows = jnp.arange(len(logits), dtype=jnp.int32)
    return lax.map(lambda row: one(logits, *row), (rows, rest))


def digest(
    logits: jax.Array, filters: Filters, vocabulary: Vocabulary, implementation: str
) -> Digest:
    width = logits.shape[1]
    if vocabulary == WHOLE:
        maxima, masses = summary.maxima(summary.grouped(logits)), None
    else:
        phase = _phase(vocabulary, width)
        maxima, masses = summary.of_shard(logits, implementation, filters.scale, phase)
    heads = vocabulary.max(_place(logit_key(maxima), ABSENT, vocabulary, width))

    def shortlist(k: int) -> tuple[jax.Array, jax.Array]:
        def one(x: jax.Array, heads: jax.Array) -> Any:
            offset = vocabulary.offset(width)
            return best_tokens(x[None], heads[None], k, lambda x, _: logit_key(x), offset)

        keys = ids = jnp.zeros_like(heads[:, :0])
        if k:
            keys, _, ids = jax.vmap(one)(logits, heads)
        if k and vocabulary != WHOLE:
            keys, ids = vocabulary.concatenate(keys, ids)
            found = best(keys, k)
            keys, ids = (jnp.take_along_axis(x, found, axis=1) for x in (keys, ids))
        padding = (0, 0), (0, MAX_K - keys.shape[1])
        return jnp.pad(keys, padding, constant_values=ABSENT), jnp.pad(ids, padding)

    longest = filters.k.max(where=filters.k <= MAX_K, initial=0)
    branches = [functools.partial(shortlist, k) for k in (0, _SMALL_K, MAX_K)]
    listed = lax.switch(jnp.sign(longest) + (longest > _SMALL_K), branches)
    return Digest(maxima, masses, heads, listed)


class XlaRow(Row):
    """Row `index` of a batch, which is not copied out. On a shard, each step ends in a sum."""

    def __init__(
        self,
        batch: jax.Array,
        index: jax.Array | int,
        digest: Digest,
        scale: jax.Array,
        vocabulary: Vocabulary,
    ) -> None:
        self.batch, self.index, self.digest, self.vocabulary = batch, index, digest, vocabulary
        self.width = batch.shape[1]
        self.size, self.dtype = self.width * vocabulary.shards, batch.dtype
        self.top, self.scale = digest.heads.max(), scale
        self.firsts = GROUP * jnp.arange(len(digest.heads), dtype=jnp.int32)
        self.axes = vocabulary.row_axes(batch)

    def groups(self) -> Groups:
        maxima, masses, heads, _ = self.digest
        if masses is None:
            masses = summary.masses(self._grouped(), maxima, self.scale)
        return Groups(heads, self.firsts, self._merge(masses * self.weight(logit_key(maxima))))

    def masses_within(self, cut: Cut) -> tuple[jax.Array, jax.Array]:
        tokens, masses = self._within(cut)
        # Using the count changes no mass, but keeps the fast two-result reduction of `tally`.
        return self._merge(jnp.where(tokens > 0, masses, 0.0)), self.firsts

    def measure(self, cut: Cut) -> Tally:
        return self.vocabulary.sum(Tally(*map(total, self._within(cut))))

    def load(self, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids = first + jnp.arange(GROUP, dtype=jnp.int32)
        keys = logit_key(self.vocabulary.take(self.batch, ids, row=self.index))
        return jnp.where(ids < self.size, keys, ABSENT), ids

    def shortlist(self, k: jax.Array) -> Shortlist:
        keys, ids = self.digest.listed
        weights = jnp.where(keys > ABSENT, self.weight(keys), 0.0)
        before = jnp.pad(jnp.cumsum(weights)[:-1], (1, 0))
        return Shortlist(keys, ids, jnp.arange(MAX_K, dtype=jnp.int32), before)

    def winner(self, scores: jax.Array, ids: jax.Array) -> jax.Array:
        return ids[lax.argmax(scores, 0, jnp.int32)]

    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        otherwise = vary(otherwise, self.axes)
        result = lax.cond(_any_row(condition), lambda: vary(then(), self.axes), lambda: otherwise)
        return select(condition, result, otherwise)

    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
        return lax.while_loop(condition, lambda s: vary(body(s), self.axes), vary(init, self.axes))

    def _grouped(self) -> jax.Array:
        return summary.grouped(self.batch[self.index], _phase(self.vocabulary, self.width))

    def _within(self, cut: Cut) -> Tally:
        """What `cut` keeps of each of this device's groups."""
        values = self._grouped()
        group, lane = (lax.broadcasted_iota(jnp.int32, values.shape, axis) for axis in (0, 1))
        ids = (self.vocabulary.offset(self.width) // GROUP + group) * GROUP + lane
        weights = jnp.exp((values - from_key(self.top)) * self.scale)
        return summary.tally(cut.keeps(logit_key(values), ids), weights)

    def _merge(self, masses: jax.Array) -> jax.Array:
        """A group that straddles two shards gets a part from each."""
        return self.vocabulary.sum(_place(masses, 0.0, self.vocabulary, self.width))


def _phase(vocabulary: Vocabulary, width: int) -> jax.Array | None:
    """How far into a group this shard starts, unless every shard starts on one."""
    if vocabulary == WHOLE or width % GROUP == 0:
        return None
    return jnp.asarray(vocabulary.offset(width) % GROUP)


def _place(entries: jax.Array, blank: float, vocabulary: Vocabulary, width: int) -> jax.Array:
    """This device's groups among those of the whole vocabulary."""
    if vocabulary == WHOLE:
        return entries
    groups = -(-width * vocabulary.shards // GROUP)
    # One spare, since the last shard's last group may lie wholly past the end.
    whole = jnp.full_like(entries, blank, shape=(*entries.shape[:-1], groups + 1))
    first = vocabulary.offset(width) // GROUP
    return lax.dynamic_update_slice_in_dim(whole, entries, first, axis=-1)[..., :groups]


@jax.custom_batching.custom_vmap
def _any_row(condition: jax.Array) -> jax.Array:
    """Under `vmap`, one answer for all rows, so that a `cond` on it stays a branch."""
    return condition


@_any_row.def_vmap
def _any_row_vmap(size: int, mapped: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return _any_row(condition.any(0)), False
