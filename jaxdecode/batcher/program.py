"""A batcher's compiled step: schedule, run the model, draw, and advance the slots."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxdecode.automata.guide import Guide
from jaxdecode.automata.vocabulary import Vocabulary
from jaxdecode.batcher import drafts
from jaxdecode.batcher.bitmasks import Bitmasks
from jaxdecode.batcher.packing import PackedBatch, pack
from jaxdecode.batcher.prompts import PromptRows
from jaxdecode.batcher.slots import Array, SlotProgress, SlotRules, Slots
from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import Checks
from jaxdecode.loops.callbacks import Callback, checked_pair
from jaxdecode.loops.step import DrawOptions, Output, Texts, step
from jaxdecode.loops.stopping import Finish, Stops
from jaxdecode.loops.text_stops import spell
from jaxdecode.ops.padding import last_rows
from jaxdecode.ops.schedule import StepPlan, schedule_step
from jaxdecode.ops.step.fused import NextToken
from jaxdecode.rules.ruleset import RuleSet
from jaxdecode.sampling.report import Report
from jaxdecode.scoring.result import Score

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


class Constrained(NamedTuple):
    """What limits the slots' tokens on a step."""

    rules: SlotRules
    masks: Bitmasks
    guide: Guide | None = None
    vocabulary: Vocabulary | None = None


class StepOutput(NamedTuple):
    """What the host reads after a step. A slot's new tokens are `counts` draws from `first` on."""

    seq_lens: Array  # [slots]
    counts: Array  # [slots]
    finish: Array  # [slots], after the last of them.
    stop_index: Array  # [slots], likewise.
    drawn: NextToken
    first: Array = None  # None if draw `i` is that of slot `i`.
    trusted: Array = None  # Whether each slot's next draft is worth a wider step.
    prompts: Score | None = None  # [T], if a prompt is being scored.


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

    logits: jax.Array
    cache: Any
    plan: StepPlan
    seq_lens: jax.Array  # With the drafts.
    progress: SlotProgress  # With the caller's drafts.
    draws: drafts.Draws | None
    prompt_rows: PromptRows | None  # Of a step that may prefill.


def forward(
    config: StepConfig,
    shape: Shape,
    model: Model,
    cache: Any,
    slots: Slots,
    progress: SlotProgress,
    item_rows: jax.Array | None,
    limited: Constrained | None,
    given: drafts.GivenDrafts | None,
) -> Forward:
    plan = plan_step(config, slots, progress)
    if given is not None and progress.draft is not None:
        progress = progress._replace(draft=given.over(progress.draft))
    rows = config.rows(shape)
    seq_lens, draws = plan.seq_lens, None
    if progress.draft is not None and rows is not None:
        free = plan.samples if limited is None else plan.samples & ~limited.masks.given
        wanted = jnp.where(free, drafts.wanted(slots, progress), 0)
        spare = rows - seq_lens.sum(dtype=jnp.int32)
        drafted = drafts.share(wanted, spare, progress.draft.tokens.shape[1])
        seq_lens += drafted
        draws = drafts.Draws.of(jnp.int32(plan.samples) + drafted, progress, config.max_draws)

    batch = pack(slots, progress, seq_lens, rows, config.placeholder_id, item_rows)
    if draws is not None:
        batch = drafts.move_items(batch, drafted)
    picks = seq_lens if draws is None else draws.gaps(seq_lens)
    logits, cache, hidden = run_model(
        config, model, cache, batch, picks if shape is Shape.BUDGET else None
    )
    prompt_rows = None
    if shape is Shape.BUDGET:
        prompt_rows = PromptRows.of(hidden, batch, slots, config.placeholder_id)
    return Forward(logits, cache, plan, seq_lens, progress, draws, prompt_rows)


def run_step(
    config: StepConfig,
    shape: Shape,
    model: Model,
    cache: Any,
    slots: Slots,
    progress: SlotProgress,
    item_rows: jax.Array | None,
    limited: Constrained | None,
    given: drafts.GivenDrafts | None,
) -> tuple[Any, SlotProgress, StepOutput, PromptRows | None]:
    """With `limited` as None, it is the program for steps that have no constraint or mask."""
    own_draft = progress.draft
    logits, cache, plan, seq_lens, progress, draws, prompt_rows = forward(
        config, shape, model, cache, slots, progress, item_rows, limited, given
    )
    guide, vocabulary = (limited.guide, limited.vocabulary) if limited else (None, None)
    states = None if guide is None else progress.state
    tails = None if vocabulary is None else progress.tail
    if draws is None:
        before = Output(progress.output, progress.output_len, _finish(plan.samples), states, tails)
        output, drawn = _draw(config, logits, slots, limited, before)
        first, firsts, counts = None, drawn.token, jnp.int32(plan.samples)
    else:
        assert progress.draft is not None
        owners, theirs = draws.of_owners(slots), None
        if limited is not None:
            theirs = Constrained(*draws.of_owners(limited[:2]), guide, vocabulary)
        if guide is not None:
            states = draws.walked(progress, lambda *x: guide.follow(*x).state, progress.state)
        if vocabulary is not None:
            tails = draws.walked(progress, lambda *x: spell(*x, vocabulary), progress.tail)
        finish = _finish(draws.slots >= 0)
        before = Output(draws.outputs(progress), draws.lengths, finish, states, tails)
        output, drawn = _draw(config, logits, owners, theirs, before)
        first, counts = draws.first, draws.kept(progress.draft, drawn.token, output.finish)
        output, firsts = jax.tree.map(lambda x: x[first + counts - 1], output), drawn.token[first]

    progress = _advance(config, progress._replace(draft=own_draft), plan, output, counts)
    result = StepOutput(seq_lens, counts, output.finish, output.stop_index, drawn, first)
    if progress.draft is not None:
        firsts = jnp.where(plan.samples, firsts, -1)
        draft = drafts.propose(slots, progress, firsts, config.vocab_size)
        progress = progress._replace(draft=draft)
        result = result._replace(trusted=drafts.trusted(slots, progress))
    return cache, progress, result, prompt_rows


def try_rules(
    config: StepConfig, slots: Slots, progress: SlotProgress, limited: Constrained
) -> None:
    """A draw, only to be traced, so that a faulty rule is refused before any request needs it."""
    logits = jnp.zeros((len(slots.limit), config.vocab_size), jnp.float32)
    before = Output(progress.output, progress.output_len, _finish(progress.running))
    _draw(config, logits, slots, limited, before)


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


def _finish(draws: jax.Array) -> jax.Array:
    """A row that does not draw sits the step out, as a finished row does."""
    return jnp.where(draws, jnp.int32(Finish.RUNNING.value), Finish.LENGTH.value)


def _draw(
    config: StepConfig, logits: jax.Array, slots: Slots, limited: Constrained | None, before: Output
) -> tuple[Output, NextToken]:
    """Draws the token that follows `before`. Every argument has a row for each row of `logits`."""
    sampling = slots.sampling
    if logits.shape[1] > config.vocab_size:
        assert sampling.top_k is not None
        top_k = jnp.where(sampling.top_k < config.vocab_size, sampling.top_k, 0)
        sampling = dataclasses.replace(sampling, top_k=top_k)
    rules, masks, guide, vocabulary = limited or ((), None, None, None)
    # A request that only scores its prompt ends with no draw.
    finish = jnp.where(slots.limit > 0, before.finish, Finish.LENGTH.value)
    before = before._replace(finish=finish, stop_index=jnp.full_like(finish, -1))
    ruleset = RuleSet(rules, slots.penalties, slots.prompt, config.vocab_size)
    output, drawn, _ = step(
        jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.key_data), before.lengths),
        logits,
        before,
        DrawOptions(sampling, ruleset, guide, None, config.report, config.backend),
        Stops(slots.eos_ids, slots.stop, slots.limit),
        bitmask=masks and masks.words,
        texts=None if vocabulary is None else Texts(slots.texts, vocabulary),
        replicate=True,  # The slots are whole on every device, however the head splits its rows.
    )
    return output, drawn


def _advance(
    config: StepConfig, progress: SlotProgress, plan: StepPlan, output: Output, counts: jax.Array
) -> SlotProgress:
    """Records `counts` new tokens for each slot, and frees the slots that they finish."""
    running = progress.running & ~(plan.samples & (output.finish != Finish.RUNNING.value))
    # The cache past a rejected draft is written again.
    past_len = progress.past_len + plan.seq_lens + jnp.maximum(counts - 1, 0)
    state = progress.state if output.states is None else output.states
    if output.tails is not None:
        progress = progress._replace(
            tail=jnp.where(plan.samples[:, None], output.tails, progress.tail)
        )
    return progress._replace(
        running=running,
        state=jnp.where(plan.samples, state, progress.state),
        output=jnp.where(plan.samples[:, None], output.tokens, progress.output),
        output_len=jnp.where(plan.samples, output.lengths, progress.output_len),
        past_len=jnp.where(running | config.keeps_prefixes, past_len, 0),
        waited=plan.waited,
    )
