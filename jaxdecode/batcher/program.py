"""The first of a step's two programs: it schedules the step, and runs the model and its head.

The second is in `draw.py`. It has a form for each width and level, which do not compile the model
again.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxdecode.batcher import drafts
from jaxdecode.batcher.packing import PackedBatch, pack
from jaxdecode.batcher.prompts import PromptRows
from jaxdecode.batcher.slots import Array, Draft, SlotProgress, Slots, whole
from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import Checks
from jaxdecode.loops.callbacks import Callback, checked_pair
from jaxdecode.ops.padding import last_rows
from jaxdecode.ops.schedule import StepPlan, schedule_step
from jaxdecode.sampling.report import Report

ModelFn: TypeAlias = Callable[[Any, Any, PackedBatch], tuple[jax.Array, Any]]
HeadFn: TypeAlias = Callable[[Any, jax.Array], jax.Array]
CopyFn: TypeAlias = Callable[[Any, jax.Array, jax.Array, jax.Array], Any]


class Shape(enum.Enum):
    """How many rows a step runs. Each is a program of its own."""

    BUDGET = enum.auto()  # The token budget, which serves any step.
    DRAFTS = enum.auto()  # A token and a whole draft for each slot.
    DECODE = enum.auto()  # A token for each slot.


class StepConfig(NamedTuple):
    """Everything static about a step, so batchers that agree on it share compiled programs."""

    token_budget: int
    item_budget: int | None
    max_draws: int  # The rows of a head that has drafts to check.
    vocab_size: int
    placeholder_id: int
    keeps_prefixes: bool  # Whether a slot keeps its past when its request ends.
    report: Report
    backend: Backend

    def rows(self, shape: Shape) -> int | None:
        """None gives each slot its own row."""
        return {Shape.BUDGET: self.token_budget, Shape.DRAFTS: self.max_draws}.get(shape)


class Model(NamedTuple):
    model_fn: Callback
    head_fn: Callback
    params: Any


def plan_step(config: StepConfig, slots: Slots, progress: SlotProgress) -> StepPlan:
    return schedule_step(
        jnp.where(progress.running, slots.prompt_len, 0),
        progress.past_len,
        slots.arrival,
        progress.waited,
        slots.item_starts,
        slots.item_lens,
        token_budget=config.token_budget,
        item_budget=config.item_budget,
    )


class Forward(NamedTuple):
    """A step, as far as the logits."""

    logits: Array
    plan: Array  # [3, slots]: the `seq_lens` and `waited` of its plan, and each slot's draws.
    draft: Draft | None  # With the caller's. It is None if each slot has one row of the logits.


def forward(
    config: StepConfig,
    shape: Shape,
    model: Model,
    cache: Any,
    slots: Slots,
    progress: SlotProgress,
    item_rows: jax.Array | None,
    given: drafts.GivenDrafts | None,
) -> tuple[Any, Forward, PromptRows | None]:
    """The cache, the logits, and the rows of a step that may prefill."""
    if shape is Shape.BUDGET:
        plan = plan_step(config, slots, progress)
        planned, waited, samples = plan.seq_lens, plan.waited, plan.samples
    else:  # Every request decodes, and the budget has room for all.
        samples = progress.running
        planned, waited = jnp.int32(samples), jnp.zeros_like(progress.waited)
    rows, draft = config.rows(shape), None
    seq_lens, picks, counts = planned, planned, jnp.int32(samples)
    if progress.draft is not None and rows is not None:
        assert given is not None
        progress = progress._replace(draft=(draft := given.over(progress.draft)))
        wanted = jnp.where(samples, drafts.wanted(slots, progress), 0)
        drafted = drafts.share(wanted, rows - planned.sum(dtype=jnp.int32), draft.tokens.shape[1])
        seq_lens, counts = planned + drafted, counts + drafted
        picks = drafts.Draws.of(counts, progress, config.max_draws).gaps(seq_lens)

    batch = pack(slots, progress, seq_lens, rows, config.placeholder_id, item_rows)
    if draft is not None:
        batch = drafts.move_items(batch, drafted)
    logits, cache, hidden = run_model(
        config, model, cache, batch, picks if shape is Shape.BUDGET else None
    )
    prompt_rows = None
    if shape is Shape.BUDGET:
        prompt_rows = PromptRows.of(hidden, batch, slots, config.placeholder_id)
    rest = whole((jnp.stack([planned, waited, counts]), draft), slots.limit)
    return cache, Forward(logits, *rest), prompt_rows


def copy_prefix(
    copy_fn: Callback, cache: Any, source: jax.Array, target: jax.Array, length: jax.Array
) -> Any:
    copied = copy_fn(cache, source, target, length)
    Checks("Batcher").like("copy_fn's result", copied, cache, "the cache")
    return copied


def run_model(
    config: StepConfig, model: Model, cache: Any, batch: PackedBatch, picks: jax.Array | None
) -> tuple[jax.Array, Any, jax.Array]:
    """The logits of the rows that `rebuild_padding` takes for `picks`, or else of every row.

    With them come the cache, and all the hidden rows.
    """
    check = Checks("Batcher")
    check.sizes["T"] = batch.tokens.size
    result = model.model_fn(model.params, cache, batch)
    hidden, cache = checked_pair(check, "model_fn", result, "T D", "hidden", "cache")
    picked = hidden if picks is None else last_rows(hidden, picks, config.backend)
    check.sizes["rows"] = len(picked)
    logits = check.logits("the logits from head_fn", model.head_fn(model.params, picked), "rows V")
    check.static_int("top_n", config.report.top_n, high=logits.shape[1])
    return logits, cache, hidden
