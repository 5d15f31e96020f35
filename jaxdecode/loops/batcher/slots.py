"""The device side of the batching loop: the slots, and the compiled step that advances them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import Checks
from jaxdecode.core.implementation import Implementation
from jaxdecode.loops.constraints import Constraints
from jaxdecode.loops.step import Output, Rules, Sampler, step
from jaxdecode.loops.stopping import Finish
from jaxdecode.ops.padding import rebuild_padding
from jaxdecode.ops.schedule import StepPlan, schedule_step
from pallas_kernels.portable.edits import Penalties
from pallas_kernels.portable.settings import Settings
from pallas_kernels.portable.step import Report


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedBatch:
    """The tokens of one step of a `Batcher`, as its model function receives them.

    Rows are in slot order, and each slot's rows are contiguous and ascending. `S` is `max_slots`.

    Attributes:
        tokens: int32[T], the ids to run, or 0 in an unused row.
        slots: int32[T], each row's slot, or -1 in an unused row, which must not reach the cache.
        positions: int32[T], each row's position in its request, or 0 in an unused row.
        seq_lens: int32[S], each slot's rows in this step.
        offsets: int32[S], each slot's first row.
        past_lens: int32[S], the tokens already in each slot's cache. Whatever the cache holds
            beyond them belongs to an earlier request, and may be NaN.
        is_item: bool[T], the rows that belong to an item.
        item_rows: [T, width], the encoder's output in those rows. It is None without an encoder,
            and when `decode_only`.
        decode_only: Static. When False, `T` is the token budget. When True, `T` is `S` and row
            `i` belongs to slot `i` or is unused. A model need not tell the two apart.
    """

    tokens: jax.Array
    slots: jax.Array
    positions: jax.Array
    seq_lens: jax.Array
    offsets: jax.Array
    past_lens: jax.Array
    is_item: jax.Array
    item_rows: jax.Array | None
    decode_only: bool = dataclasses.field(metadata={"static": True})


ModelFn: TypeAlias = Callable[[Any, Any, PackedBatch], tuple[jax.Array, Any]]
HeadFn: TypeAlias = Callable[[Any, jax.Array], jax.Array]


class StepConfig(NamedTuple):
    """Everything static about a step, so batchers that agree on it share compiled programs."""

    model_fn: ModelFn
    head_fn: HeadFn
    token_budget: int
    item_budget: int | None
    placeholder_id: int
    implementation: Implementation


class Slots(NamedTuple):
    """All that the device knows about the requests: a row per slot, or one such row alone."""

    prompt: Any  # [max_len], padded with -1, as are output, eos_ids and stop.
    prompt_len: Any  # 0 in an idle slot.
    item_starts: Any
    item_lens: Any
    key_data: Any
    sampling: Settings  # Its flags are static, and the same for every slot.
    penalties: Penalties
    constraints: Constraints  # The others, which most requests do without.
    min_new_tokens: Any
    eos_ids: Any
    stop: Any
    limit: Any
    output: Any
    output_len: Any
    past_len: Any
    arrival: Any
    waited: Any


class StepOutput(NamedTuple):
    """What the host reads after a step. `tokens` and `finish` count only where `samples`."""

    seq_lens: jax.Array
    samples: jax.Array
    tokens: jax.Array
    finish: jax.Array


@functools.partial(jax.jit, donate_argnames="slots")
def put_row(slots: Slots, slot: jax.Array, row: Slots) -> Slots:
    """Overwrites every field of one slot, so nothing of its last request remains."""
    # The newest request has arrival 0 and the others count down, so no counter ever overflows.
    slots = slots._replace(arrival=jnp.where(slots.prompt_len > 0, slots.arrival - 1, 0))
    return jax.tree.map(lambda rows, value: rows.at[slot].set(value), slots, row)


@functools.partial(jax.jit, static_argnames="config")
def plan_step(config: StepConfig, slots: Slots) -> StepPlan:
    return schedule_step(
        slots.prompt_len,
        slots.past_len,
        slots.arrival,
        slots.waited,
        slots.item_starts,
        slots.item_lens,
        token_budget=config.token_budget,
        item_budget=config.item_budget,
    )


@functools.partial(
    jax.jit,
    static_argnames=("config", "decode_only", "constrained"),
    donate_argnames=("cache", "slots"),
)
def run_step(
    config: StepConfig,
    params: Any,
    cache: Any,
    slots: Slots,
    item_rows: jax.Array | None,
    decode_only: bool,
    constrained: bool,
) -> tuple[Any, Slots, StepOutput]:
    """Schedules, runs the model, samples and updates the slots.

    Unless `constrained`, it reads neither `slots.constraints` nor `slots.min_new_tokens`.
    """
    plan = plan_step(config, slots)
    batch = _pack(config, slots, plan, item_rows, decode_only)
    check = Checks("Batcher")
    check.sizes.update(T=batch.tokens.size, S=batch.seq_lens.size)

    hidden, cache = config.model_fn(params, cache, batch)
    hidden = check.floats("the hidden rows from model_fn", hidden, "T D")
    if not decode_only:
        hidden = rebuild_padding(hidden, plan.seq_lens, implementation=config.implementation)
    logits = check.logits("the logits from head_fn", config.head_fn(params, hidden), "S V")

    output, tokens = _draw(config, slots, plan.samples, logits, constrained)
    slots = _advance(slots, plan, output)
    return cache, slots, StepOutput(plan.seq_lens, plan.samples, tokens, output.finish)


def _pack(
    config: StepConfig,
    slots: Slots,
    plan: StepPlan,
    item_rows: jax.Array | None,
    decode_only: bool,
) -> PackedBatch:
    if decode_only:
        offsets = jnp.arange(plan.seq_lens.size, dtype=jnp.int32)
        owners = jnp.where(plan.samples, offsets, -1)
        positions = jnp.where(plan.samples, slots.past_len, 0)
    else:
        offsets = plan.seq_lens.cumsum(dtype=jnp.int32) - plan.seq_lens
        owners, positions = plan.slots, plan.positions
    used, owner = owners >= 0, jnp.maximum(owners, 0)
    in_prompt = positions < slots.prompt_len[owner]
    newest = slots.output[owner, jnp.maximum(slots.output_len[owner] - 1, 0)]
    tokens = jnp.where(in_prompt, slots.prompt[owner, positions], newest)
    return PackedBatch(
        tokens=jnp.where(used, tokens, 0),
        slots=owners,
        positions=positions,
        seq_lens=plan.seq_lens,
        offsets=offsets,
        past_lens=slots.past_len,
        # A placeholder that the model itself produced is ordinary text.
        is_item=used & in_prompt & (tokens == config.placeholder_id),
        item_rows=item_rows,
        decode_only=decode_only,
    )


def _draw(
    config: StepConfig, slots: Slots, samples: jax.Array, logits: jax.Array, constrained: bool
) -> tuple[Output, jax.Array]:
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.key_data), slots.output_len)
    # A slot that does not sample sits the step out, as a finished row does.
    finish = jnp.where(samples, jnp.int32(Finish.RUNNING.value), Finish.LENGTH.value)
    constraints = dataclasses.replace(
        slots.constraints if constrained else Constraints(),
        penalties=slots.penalties,
        prompt_tokens=slots.prompt,
    )
    if constraints.no_repeat_ngram is not None:  # Its cost must end with its request.
        sizes = jnp.where(samples, constraints.no_repeat_ngram, 0)
        constraints = dataclasses.replace(constraints, no_repeat_ngram=sizes)
    output, drawn, _ = step(
        keys,
        logits,
        Output(slots.output, slots.output_len, finish),
        Sampler(slots.sampling, constraints, None, Report(), config.implementation),
        Rules(
            slots.eos_ids, slots.stop, slots.limit, slots.min_new_tokens if constrained else None
        ),
        keep_sharding=True,  # The slots are whole on every device, however the head splits rows.
    )
    return output, drawn.token


def _advance(slots: Slots, plan: StepPlan, output: Output) -> Slots:
    """Records the step, and frees the slots that it finished."""
    ended = plan.samples & (output.finish != Finish.RUNNING.value)
    return slots._replace(
        prompt_len=jnp.where(ended, 0, slots.prompt_len),
        output=output.tokens,
        output_len=output.lengths,
        past_len=jnp.where(ended, 0, slots.past_len + plan.seq_lens),
        waited=plan.waited,
    )
