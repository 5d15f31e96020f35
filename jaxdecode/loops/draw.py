"""The step that `generate` and `Batcher` share: edit the logits, draw, and see which rows stop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.bitmask import first_ids
from jaxdecode.loops.callbacks import Callback, call_for_logits
from jaxdecode.loops.carry import replicated
from jaxdecode.loops.constraints import Constraints
from jaxdecode.loops.rows import each_row
from jaxdecode.loops.stopping import Finish, finish_reason
from jaxdecode.ops.kept_bans import bitmask_of
from jaxdecode.ops.next_token import NextToken, draw, draw_edited, with_bans_listed
from jaxdecode.ops.penalties import edit_rows
from jaxdecode.ops.sample import row_keys
from jaxdecode.sampling.report import Report
from jaxdecode.sampling.settings import Settings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """How each row's token is drawn."""

    settings: Settings
    constraints: Constraints
    processor: Callback | None
    report: Report = dataclasses.field(metadata={"static": True})
    implementation: Any = dataclasses.field(metadata={"static": True})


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
    vocab_size: int | None = None,
    replicate: bool = False,
) -> tuple[Output, NextToken, Any]:
    """The longer output, the draw, and the processor's state.

    They take on the sharding of the logits' rows, unless `replicate`. If the logits are wider than
    `vocab_size`, the ids from there on are banned, and `bitmask` must not allow them.
    """
    padded = logits
    if vocab_size is not None:  # A slice would spoil the width that the head was padded to.
        known = jnp.arange(logits.shape[1], dtype=jnp.int32)[None] < vocab_size
        logits = jnp.where(known, logits, -jnp.inf)
    settings = sampler.settings
    if settings.temperature is not None:  # Rows whose token is thrown away take the cheapest path.
        running = output.finish == Finish.RUNNING.value
        temperature = jnp.where(running, settings.temperature, 0.0)
        settings = dataclasses.replace(settings, temperature=temperature)

    constraints, report, penalties = (
        sampler.constraints,
        sampler.report,
        sampler.constraints.penalties,
    )
    edits = constraints.edits(output.tokens, output.lengths, rules.eos_ids, rules.min_new_tokens)
    edits = dataclasses.replace(edits, bitmask=bitmask)
    forced = constraints.forced(output.tokens, output.lengths)
    keys = row_keys(key, logits.shape[:1])
    how: Any = {"implementation": sampler.implementation}
    if sampler.processor is None:
        drawn = draw(keys, logits, settings, edits, penalties, report, **how)
        if forced is not None:
            raw = report.of == "raw"
            drawn = forced.override(drawn, logits, settings, edits, penalties, raw=raw, **how)
    else:  # It must see the edited logits, so they are stored.
        edited = (
            edit_rows(logits, edits, penalties) if jax.tree.leaves((edits, penalties)) else logits
        )
        edited = edited if forced is None else forced.before_processor(edited)
        arguments = processor_state, edited, output.tokens, output.lengths
        edited, processor_state = call_for_logits(
            "generate", "processor", sampler.processor, logits.shape, *arguments
        )
        edited = edited if forced is None else forced.after_processor(edited)
        drawn = draw_edited(keys, logits, edited, settings, report, **how)
        if report.max_kept:  # Whatever it has left at -inf is a ban.
            edits = dataclasses.replace(edits, bitmask=bitmask_of(edited), banned_ids=None)
    if vocab_size is not None and bitmask is None:
        edits = dataclasses.replace(edits, bitmask=jnp.asarray(first_ids(vocab_size)))
    drawn = with_bans_listed(drawn, padded, settings, edits, penalties, **how)

    if replicate:
        drawn = jax.tree.map(replicated, drawn)
    return each_row(_append, output, rules, drawn.token), drawn, processor_state


def _append(row: Output, rules: Rules, token: jax.Array) -> Output:
    """Adds a token to one row, unless it has finished."""
    running = row.finish == Finish.RUNNING.value
    drew = running & (token >= 0)
    tokens = row.tokens.at[jnp.where(drew, row.lengths, len(row.tokens))].set(token, mode="drop")
    reason = finish_reason(
        tokens[None],
        row.lengths[None] + 1,
        eos_ids=rules.eos_ids[None],
        stop=rules.stop[None],
        limits=rules.limits,
        min_new_tokens=0 if rules.min_new_tokens is None else rules.min_new_tokens,
    )
    return Output(tokens, row.lengths + jnp.int32(drew), jnp.where(running, reason[0], row.finish))
