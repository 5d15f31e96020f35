"""The sampler's view of a row in XLA, whole or as one shard of a vocabulary."""

from collections.abc import Callable
from typing import Any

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


def map_rows(
    function: Callable[..., Any],
    logits: jax.Array,
    parameters: tuple[jax.Array, ...],
    *others: jax.Array,
    vocabulary: Vocabulary | None = None,
    implementation: str = "xla",
) -> Any:
    """Calls `function(row, filters, *others)` on each row of `logits[rows, V]`."""
    if vocabulary is not None:
        return _map_shards(function, logits, parameters, others, vocabulary, implementation)

    def one(batch: jax.Array, index: jax.Array | int, rest: Any) -> Any:
        maxima, filters, *others = rest
        return function(XlaRow(batch, index, maxima, filters.scale), filters, *others)

    filters = Filters.of(logits.shape[-1], *parameters)
    rest = summary.maxima(summary.grouped(logits)), filters, *others
    if target(logits) != "cpu" or not len(logits):  # An accelerator needs the rows together.
        return jax.vmap(lambda x, rest: one(x[None], 0, rest))(logits, rest)
    # On the CPU each row takes only its own branches.
    rows = jnp.arange(len(logits), dtype=jnp.int32)
    return lax.map(lambda row: one(logits, *row), (rows, rest))


def _map_shards(
    function: Callable[..., Any],
    logits: jax.Array,
    parameters: tuple[jax.Array, ...],
    others: tuple[jax.Array, ...],
    vocabulary: Vocabulary,
    implementation: str,
) -> Any:
    width = logits.shape[-1]
    filters = Filters.of(width * vocabulary.shards, *parameters)
    shifted = width % GROUP != 0
    phase = jnp.asarray(vocabulary.offset(width) % GROUP)
    parts = summary.summarise(
        logits, filters.scale, phase, shifted=shifted, implementation=implementation
    )

    def one(x: jax.Array, parts: Any, filters: Filters, *others: jax.Array) -> Any:
        maxima, masses = parts
        row = ShardRow(x, maxima, masses, filters.scale, vocabulary, phase if shifted else None)
        return function(row, filters, *others)

    return jax.vmap(one)(logits, parts, filters, *others)


class XlaRow(Row):
    """Row `index` of a batch. It is neither copied out nor weighed until the sampler asks."""

    # Shapes are static, so the common small k gets a cheaper list of its own.
    shortlist_sizes = (64, MAX_K)
    vocabulary = WHOLE
    phase: jax.Array | None = None

    def __init__(
        self, batch: jax.Array, index: jax.Array | int, maxima: jax.Array, scale: jax.Array
    ) -> None:
        self.batch, self.index, self.maxima, self.scale = batch, index, maxima, scale
        self.dtype = batch.dtype
        self.size = batch.shape[1] * self.vocabulary.shards
        self.offset = self.vocabulary.offset(batch.shape[1])
        self.axes = self.vocabulary.row_axes(batch)
        self.heads = self.vocabulary.max(self._place(logit_key(maxima), ABSENT))
        self.firsts = GROUP * jnp.arange(self.heads.shape[0], dtype=jnp.int32)
        self.top = self.heads.max()

    def groups(self) -> Groups:
        masses = self._own_masses() * self.weight(logit_key(self.maxima))
        return Groups(self.heads, self.firsts, self.vocabulary.sum(self._place(masses, 0.0)))

    def masses_within(self, cut: Cut) -> tuple[jax.Array, jax.Array]:
        tokens, masses = self._within(cut)
        masses = jnp.where(tokens > 0, masses, 0.0)
        return self.vocabulary.sum(self._place(masses, 0.0)), self.firsts

    def measure(self, cut: Cut) -> Tally:
        return self.vocabulary.sum(Tally(*map(total, self._within(cut))))

    def load(self, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids = first + jnp.arange(GROUP, dtype=jnp.int32)
        keys = logit_key(self.vocabulary.take(self.batch[self.index], ids))
        return jnp.where(ids < self.size, keys, ABSENT), ids

    def shortlist(self, k: jax.Array, capacity: int) -> Shortlist:
        del k
        keys, _, ids = best_tokens(
            self.batch,
            self.heads[None],
            capacity,
            lambda x, _: logit_key(x),
            self.offset,
            self.index,
        )
        keys, ids = self._merge(keys, ids, capacity)
        weights = jnp.where(keys > ABSENT, self.weight(keys), 0.0)
        before = jnp.pad(jnp.cumsum(weights)[:-1], (1, 0))
        return Shortlist(keys, ids, jnp.arange(keys.shape[0], dtype=jnp.int32), before)

    def winner(self, scores: jax.Array, ids: jax.Array) -> jax.Array:
        return ids[lax.argmax(scores, 0, jnp.int32)]

    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        otherwise = vary(otherwise, self.axes)
        result = lax.cond(_any_row(condition), lambda: vary(then(), self.axes), lambda: otherwise)
        return select(condition, result, otherwise)

    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
        return lax.while_loop(condition, lambda s: vary(body(s), self.axes), vary(init, self.axes))

    def _within(self, cut: Cut) -> Tally:
        """What `cut` keeps of each of this device's groups."""
        values = summary.grouped(self.batch[self.index], self.phase)
        group, lane = (lax.broadcasted_iota(jnp.int32, values.shape, axis) for axis in (0, 1))
        kept = cut.keeps(logit_key(values), (self.offset // GROUP + group) * GROUP + lane)
        return summary.tally(kept, jnp.exp((values - from_key(self.top)) * self.scale))

    def _own_masses(self) -> jax.Array:
        return summary.masses(summary.grouped(self.batch[self.index]), self.maxima, self.scale)

    def _place(self, entries: jax.Array, blank: float) -> jax.Array:
        """This device's groups among those of the whole vocabulary."""
        return entries

    def _merge(self, keys: jax.Array, ids: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
        """The best `k` of every device's candidates."""
        return keys, ids


class ShardRow(XlaRow):
    """One shard of a row. A group that straddles two shards gets a part from each."""

    def __init__(
        self,
        logits: jax.Array,
        maxima: jax.Array,
        masses: jax.Array,
        scale: jax.Array,
        vocabulary: Vocabulary,
        phase: jax.Array | None,
    ) -> None:
        self.masses, self.vocabulary, self.phase = masses, vocabulary, phase
        super().__init__(logits[None], 0, maxima, scale)

    def _own_masses(self) -> jax.Array:
        return self.masses

    def _place(self, entries: jax.Array, blank: float) -> jax.Array:
        groups = -(-self.size // GROUP)
        # One spare, since the last shard's last group may lie wholly past the end.
        whole = jnp.full_like(entries, blank, shape=(groups + 1,))
        return lax.dynamic_update_slice(whole, entries, (self.offset // GROUP,))[:groups]

    def _merge(self, keys: jax.Array, ids: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
        keys, ids = self.vocabulary.concatenate(keys, ids)
        found = best(keys, k)
        return keys[found], ids[found]


@jax.custom_batching.custom_vmap
def _any_row(condition: jax.Array) -> jax.Array:
    """Under `vmap`, one answer for all rows, so that a `cond` on it stays a branch."""
    return condition


@_any_row.def_vmap
def _any_row_vmap(size: int, mapped: Any, condition: jax.Array) -> tuple[jax.Array, bool]:
    return _any_row(condition.any(0)), False
