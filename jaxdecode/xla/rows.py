"""Runs the sampler on the rows of a batch: in turn on a CPU, and together on a TPU or a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.implementation import targets_cpu
from jaxdecode.core.rules import any_row
from jaxdecode.core.vocabulary import WHOLE, Vocabulary, vary
from jaxdecode.xla import accelerator, summary, sweep
from jaxdecode.xla.batch import BatchSummary, as_tiles, summarise_batch
from jaxdecode.xla.row import Found, XlaRow, at
from pallas_kernels.portable.ranking import ABSENT, GROUP, Cut, Goal, Tally, logit_ordinal, select
from pallas_kernels.portable.settings import Settings

_SPAN = 96  # Groups that a CPU weighs at a time. A language model's likely tokens fill a few spans.


def map_rows(
    function: Callable[..., Any],
    logits: jax.Array,
    settings: Settings,
    *others: Any,
    vocabulary: Vocabulary = WHOLE,
    implementation: str = "xla",
    cpu: bool = False,
    best: int = 0,
) -> Any:
    """Calls `function(row, settings, *others)` on each row of `logits[rows, V]`.

    `cpu` asks for the CPU's way with whole rows, whatever the target. It is also the quicker to
    trace. `best` is the most that `function` asks of `row.best`.
    """
    settings, others = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(logits), *x.shape[1:])), (settings, others)
    )
    # Collectives need the rows together, on any device.
    cpu = vocabulary == WHOLE and (cpu or targets_cpu(logits))
    shared = summarise_batch(logits, settings, vocabulary, implementation, least=best, cpu=cpu)

    def among_others(x: jax.Array, shared: BatchSummary, settings: Settings, others: Any) -> Any:
        row = (_CpuRow if cpu else _BatchedRow)(x, None, shared, settings.scale(), vocabulary)
        return function(row, settings, *others)

    def alone(index: jax.Array) -> Any:
        own, rest = jax.tree.map(lambda x: at(x, index), (settings, others))
        return function(_CpuRow(logits, index, shared, own.scale(), vocabulary), own, *rest)

    if not cpu or settings.greedy or not len(logits):
        return jax.vmap(among_others)(logits, shared, settings, others)
    return lax.map(alone, jnp.arange(len(logits), dtype=jnp.int32))


class _CpuRow(XlaRow):
    """A whole row, which is read in place and takes only its own branches."""

    def load(self, group: jax.Array) -> jax.Array:
        ids = group * GROUP + self.lanes()
        ordinals = logit_ordinal(WHOLE.take(self.batch, ids, row=self.index))
        return jnp.where(ids < self.size, ordinals, ABSENT)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        return as_tiles(masses[:, index], 0.0)

    def nothing_found(self) -> Found:
        swept = sweep.Swept.empty() if self.width >= sweep.NARROWEST_ROW else None
        return super().nothing_found()._replace(swept=swept)

    def _logits(self) -> jax.Array:
        return self._own(self.batch)

    def _grouped(self) -> jax.Array:
        return summary.grouped(self._logits())

    def _within_reach(self, cut: Cut) -> Tally:
        index, whole = self.index, self.width // GROUP
        if index is None or whole < 2 * _SPAN:
            return self._within(cut)
        numbers = jnp.arange(whole, dtype=jnp.int32)
        reach = self.maxima.ravel()[:whole] >= cut.ordinal

        def next_from(group: jax.Array | int) -> jax.Array:
            return jnp.where(reach & (numbers >= group), numbers, whole).min()

        def weigh_span(state: tuple[jax.Array, Tally]) -> tuple[jax.Array, Tally]:
            first = jnp.minimum(state[0], whole - _SPAN)
            # Or JAX 0.10 widens a whole bfloat16 batch ahead of the loop, once for each row.
            batch, first = lax.optimization_barrier((self.batch, first))
            values = lax.dynamic_slice(batch, (index, first * GROUP), (1, _SPAN * GROUP))
            span = self._within_groups(cut, summary.grouped(values[0]), first * GROUP)
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            return next_from(first + _SPAN), jax.tree.map(put, state[1], span)

        def weigh_spans() -> Tally:
            end = summary.grouped(self._logits()[whole * GROUP :])
            tally = self._within_groups(cut, end, whole * GROUP)
            tally = jax.tree.map(lambda x: jnp.pad(x, (whole, 0)), tally)
            return self.while_loop(lambda s: s[0] < whole, weigh_span, (next_from(0), tally))[1]

        # One pass is quicker than many spans.
        few = reach.sum(dtype=jnp.int32) <= 2 * _SPAN
        return lax.cond(few, weigh_spans, lambda: self._within(cut))

    def _search_row(self, goal: Goal, earlier: Found, wanted: jax.Array) -> Found:
        if earlier.swept is None:
            return super()._search_row(goal, earlier, wanted)
        narrow = functools.partial(self._narrow, self._measure, goal)
        anew = functools.partial(sweep.sweep, self._logits, goal, narrow, self.when)
        swept = self.when(~earlier.lists_prefix(), anew, earlier.swept)
        bracket = self._narrow(functools.partial(swept.measure, self.weight(swept.ordinals)), goal)
        return Found(swept.trimmed(bracket.enough), bracket.tally, swept)


class _BatchedRow(XlaRow):
    """A row under `vmap`, which reads whole groups, and takes each branch that any row needs."""

    def load(self, group: jax.Array) -> jax.Array:
        first = self.vocabulary.offset(self.width) // GROUP
        (values,), (here,) = accelerator.read(self._logits(), group[None] - first)
        # A group may straddle two shards, each of which has -inf for the other's tokens.
        ordinals = self.vocabulary.max(jnp.where(here, logit_ordinal(values), ABSENT))
        return jnp.where(group * GROUP + self.lanes() < self.size, ordinals, ABSENT)

    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        return as_tiles(jnp.where((self.lanes() == index)[None], masses, 0.0).sum(1), 0.0)

    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        result = super().when(any_row(condition), then, otherwise)
        return select(condition, result, vary(otherwise, self.axes))

    def _logits(self) -> jax.Array:
        groups = self.shared.groups
        return summary.in_groups(self.batch) if groups is None else groups

    def _grouped(self) -> jax.Array:
        return self._logits().astype(jnp.float32)
