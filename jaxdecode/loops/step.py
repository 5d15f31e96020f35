"""The step that `generate` and `Batcher` share: edit the logits, draw, and see which rows stop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.loops.callbacks import Callback, call_for_logits
from jaxdecode.loops.carry import replicated
from jaxdecode.loops.constraints import Constraints
from jaxdecode.loops.rows import each_row
from jaxdecode.loops.stopping import Finish, finish_reason
from jaxdecode.ops.logprobs import logprobs
from jaxdecode.ops.next_token import NextToken, draw, draw_edited
from jaxdecode.ops.sample import row_keys
from pallas_kernels.portable.ranking import select
from pallas_kernels.portable.settings import Settings
from pallas_kernels.portable.step import Report


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """How each row's token is drawn."""

    settings: Settings
    constraints: Constraints
    processor: Callback | None
    report: Report = dataclasses.field(metadata={"static": True})
    implementation: Any = dataclasses.field(metadata={"static": True})
    # Whether a processor gets float32. It does if a penalty was given, even one that is off.
    widens: bool = dataclasses.field(default=False, metadata={"static": True})


class Rules(NamedTuple):
    """When each row stops."""

    eos_ids: jax.Array
    stop: jax.Array
    limits: jax.Array
    min_new_tokens: jax.Array | None = None


class Output(NamedTuple):
    """Each row's new tokens, padded with -1. A row takes a step only if `finish` is `RUNNING`."""

    tokens: jax.Array
    lengths: jax.Array
    finish: jax.Array


def step(
    key: jax.Array,
    logits: jax.Array,
    output: Output,
    sampler: Sampler,
    rules: Rules,
    processor_state: Any = None,
    *,
    bitmask: jax.Array | None = None,
    replicate: bool = False,
) -> tuple[Output, NextToken, Any]:
    """The longer output, the draw, and the processor's state.

    They take on the sharding of the logits' rows, unless `replicate`.
    """
    settings = sampler.settings
    if settings.temperature is not None:  # Rows whose token is thrown away take the cheapest path.
        running = output.finish == Finish.RUNNING.value
        temperature = jnp.where(running, settings.temperature, 0.0)
        settings = dataclasses.replace(settings, temperature=temperature)

    constraints, report = sampler.constraints, sampler.report
    edits = constraints.edits(output.tokens, output.lengths, rules.eos_ids, rules.min_new_tokens)
    edits = dataclasses.replace(edits, bitmask=bitmask)
    forced = constraints.forced(output.tokens, output.lengths)
    keys = row_keys(key, logits.shape[:1])
    how: Any = {"implementation": sampler.implementation}
    if sampler.processor is None:
        drawn = draw(keys, logits, settings, edits, constraints.penalties, report, **how)
        if forced is not None:
            raw = logprobs(logits, forced, **how) if report.of == "raw" else None
            drawn = each_row(_override, drawn, forced, raw)
    else:  # It must see the edited logits, so they are stored.
        edited = constraints.apply(logits, edits, forced)
        edited = edited.astype(jnp.float32) if sampler.widens else edited
        arguments = processor_state, edited, output.tokens, output.lengths
        edited, processor_state = call_for_logits(
            "generate", "processor", sampler.processor, logits.shape, *arguments
        )
        drawn = draw_edited(keys, logits, edited, settings, report, **how)

    if replicate:
        drawn = jax.tree.map(replicated, drawn)
    return each_row(_append, output, rules, drawn.token), drawn, processor_state


def _override(drawn: NextToken, forced: jax.Array, raw_logprob: jax.Array | None) -> NextToken:
    """One row's draw, as it would have been from a row in which only `forced` was allowed."""

    def alone(like: jax.Array | None, first: Any, rest: float) -> jax.Array | None:
        return None if like is None else jnp.full_like(like, rest).at[0].set(first)

    certain = NextToken(
        forced,
        None if drawn.logprob is None else jnp.float32(0),
        alone(drawn.top_tokens, forced, -1),
        alone(drawn.top_logprobs, 0.0, -jnp.inf),
        alone(drawn.kept, forced, -1),
        None if drawn.kept_count is None else jnp.int32(1),
    )
    if raw_logprob is not None:
        top: Any = {"top_tokens": drawn.top_tokens, "top_logprobs": drawn.top_logprobs}
        certain = dataclasses.replace(certain, logprob=raw_logprob, **top)
    return select(forced >= 0, certain, drawn)


def _append(row: Output, rules: Rules, token: jax.Array) -> Output:
    """Adds a token to one row, unless it has finished."""
    running = row.finish == Finish.RUNNING.value
    drew = running & (token >= 0)
    here = drew & (jnp.arange(len(row.tokens), dtype=jnp.int32) == row.lengths)
    tokens = jnp.where(here, token, row.tokens)
    reason = finish_reason(
        tokens[None],
        row.lengths[None] + 1,
        eos_ids=rules.eos_ids[None],
        stop=rules.stop[None],
        limits=rules.limits,
        min_new_tokens=0 if rules.min_new_tokens is None else rules.min_new_tokens,
    )
    return Output(tokens, row.lengths + jnp.int32(drew), jnp.where(running, reason[0], row.finish))
