"""Sampling in two kernels: the summary, then a block per row that runs `portable.sampler` on it.

The logits are read once, and the random bits are made in the block. With a small k it rereads
about k groups of 128. Otherwise it rereads the group that it draws, and only when the summary
cannot vouch for the token, the groups that reach it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.portable import sampler
from pallas_kernels.portable.ranking import (
    ABSENT,
    GROUP,
    INT_MAX,
    MAX_K,
    MIN_FINITE_KEY,
    Cut,
    Tally,
    largest,
    logit_key,
    smallest,
    total,
)
from pallas_kernels.portable.row import Filters, Groups, Row, Shortlist
from pallas_kernels.selector import Scratch, Selector, token_capacity
from pallas_kernels.summary import summarise
from pallas_kernels.tiles import SLAB, THREADS, Ref

_FILTER_DTYPES = jnp.float32, jnp.int32, jnp.float32, jnp.float32, jnp.int32
# Lets half a slab's sums cross between warps behind one pair of barriers.
_REDUCTION_BYTES = SLAB // 2 * THREADS * 4


def sample(logits: jax.Array, keys: jax.Array, *parameters: jax.Array) -> jax.Array:
    def draw(row: Row, filters: Filters, *words: jax.Array) -> jax.Array:
        first, second = (word.astype(jnp.uint32) for word in words)
        return sampler.sample(row, filters, (first, second))

    return _map_rows(draw, jnp.int32, logits, parameters, keys[:, 0], keys[:, 1])


def cutoff(logits: jax.Array, *parameters: jax.Array) -> sampler.Cutoff:
    dtypes: Any = jnp.float32, Cut(jnp.int32, jnp.int32), jnp.float32
    return _map_rows(sampler.cutoff, sampler.Cutoff(*dtypes), logits, parameters)


def _map_rows(
    function: Callable[..., Any],
    dtypes: Any,
    logits: jax.Array,
    parameters: tuple[jax.Array, ...],
    *others: jax.Array,
) -> Any:
    """Stores the scalars `function(row, filters, *others)` for each row."""
    rows, width = logits.shape
    x = tiles.at_least_a_block(logits, -jnp.inf)
    # One table, so that XLA prepares it in one launch however many of its columns are scalars.
    columns = [*Filters.of(width, *parameters), *others]
    table = jnp.stack([lax.bitcast_convert_type(column, jnp.int32) for column in columns], axis=1)
    maxima, masses = summarise(x, table, scale=lambda row, table: _read(table, row, 0, jnp.float32))
    groups = maxima.shape[1] * THREADS

    def select_token(
        i: jax.Array, x: Ref, maxima: Ref, masses: Ref, table: Ref, *refs: Ref
    ) -> None:
        *outputs, within, scratch = refs
        filters = Filters(*(_read(table, i, *column) for column in enumerate(_FILTER_DTYPES)))
        others = [table[i, column] for column in range(len(filters), len(columns))]
        row = _KernelRow(_LogitSelector(x, maxima, scratch, i), masses.at[i], within, filters.scale)
        results = jax.tree.leaves(function(row, filters, *others))
        for output, result in zip(outputs, results, strict=True):
            output[i] = result

    leaves, tree = jax.tree.flatten(dtypes)
    results = tiles.launch(
        select_token,
        tuple(jax.ShapeDtypeStruct((rows,), dtype) for dtype in leaves),
        {"row": rows},
        [plgpu.SMEM((groups,), jnp.float32), Scratch.of(MAX_K, groups)],
        reduction_scratch_bytes=_REDUCTION_BYTES,
    )(x, maxima, masses, table)
    return jax.tree.unflatten(tree, results)


def _read(table: Ref, row: jax.Array, column: int, dtype: Any) -> jax.Array:
    return lax.bitcast_convert_type(table[row, column], dtype)


class _LogitSelector(Selector):
    def key(self, scores: jax.Array) -> jax.Array:
        return logit_key(scores)


class _KernelRow(Row):
    def __init__(self, selector: Selector, masses: Ref, within: Ref, scale: jax.Array) -> None:
        self.selector, self.masses, self.within, self.scale = selector, masses, within, scale
        self.size, self.dtype = selector.width, selector.dtype
        self.top = largest(selector.heads(0)[0])

    def groups(self) -> Groups:
        keys, firsts = self.selector.heads(0)
        masses = tiles.load(self.masses, tiles.COLUMNS) * self.weight(keys)
        return Groups(keys, firsts, jnp.where(keys > ABSENT, masses, 0.0))

    def masses_within(self, cut: Cut) -> tuple[jax.Array, jax.Array]:
        def store(slot: jax.Array, keys: jax.Array, ids: jax.Array, _: None) -> None:
            weights = jnp.where(cut.keeps(keys, ids), self.weight(keys), 0.0)
            self.within[pl.ds(slot, SLAB)] = weights.sum(1)

        selector, height = self.selector, self.selector.height
        groups = selector.list_groups(cut)
        selector.fold(groups, store, None)
        listed = tiles.positions(height) < groups
        masses = jnp.where(listed, tiles.load_rows(self.within, height), 0.0)
        return masses, jnp.where(listed, tiles.load_rows(selector.scratch.groups, height), 0)

    def measure(self, cut: Cut) -> Tally:
        def add(_: jax.Array, keys: jax.Array, ids: jax.Array, sums: Tally) -> Tally:
            kept = cut.keeps(keys, ids)
            weights = jnp.where(kept, self.weight(keys), 0.0)
            return Tally(sums.tokens + kept.astype(jnp.int32).sum(0), sums.mass + weights.sum(0))

        zeros = Tally(tiles.fill(0), tiles.fill(0, jnp.float32))
        return Tally(*map(total, self.selector.fold(self.selector.list_groups(cut), add, zeros)))

    def load(self, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids = self.selector.window(first) + tiles.lanes()
        return jnp.where(ids >= first, logit_key(self.selector.load_group(first)), ABSENT), ids

    def shortlist(self, k: jax.Array) -> Shortlist:
        listed = self.selector.shortlist(k, self.top, MIN_FINITE_KEY, self.weight)
        s, rows = self.selector.scratch, token_capacity(MAX_K) // GROUP
        keys, *others = (tiles.load_rows(ref, rows) for ref in (s.keys, s.ids, s.rank, s.before))
        return Shortlist(jnp.where(tiles.positions(rows) < listed, keys, ABSENT), *others)

    def winner(self, scores: jax.Array, ids: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(scores, jnp.int32)  # None is negative.
        return smallest(jnp.where(bits == largest(bits), ids, INT_MAX))

    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        return lax.cond(condition, then, lambda: otherwise)

    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
        return lax.while_loop(condition, body, init)
