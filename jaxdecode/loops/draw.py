"""The step that `generate` and `Batcher` share: edit the logits, draw, and see which rows stop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.constraints.combined import Constraints, Effects
from jaxdecode.core.backend import Backend
from jaxdecode.core.bitmask import first_ids
from jaxdecode.core.rows import each_row
from jaxdecode.loops.callbacks import Callback, call_for_logits
from jaxdecode.loops.carry import replicated
from jaxdecode.loops.stopping import Finish, StopRules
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
    backend: Backend = dataclasses.field(metadata={"static": True})


class Grammar(NamedTuple):
    """The tokens that each row may take on one step. No forced token overrides it."""

    bitmask: jax.Array  # [rows, words]
    must_end: jax.Array  # [rows], whether it allows only EOS ids.


class Output(NamedTuple):
    """Each row's new tokens. A row takes a step only if `finish` is `RUNNING`."""

    tokens: jax.Array  # [rows, N], padded with -1.
    lengths: jax.Array  # [rows]
    finish: jax.Array  # [rows]


def step(
    key: jax.Array,
    logits: jax.Array,
    output: Output,
    sampler: Sampler,
    stops: StopRules,
    processor_state: Any = None,
    *,
    grammar: Grammar | None = None,
    replicate: bool = False,
) -> tuple[Output, NextToken, Any]:
    """The longer output, the draw, and the processor's state.

    They take on the sharding of the logits' rows, unless `replicate`. Logits past the constraints'
    vocabulary are banned, and `grammar` must not allow them.
    """
    settings, constraints, report = sampler.settings, sampler.constraints, sampler.report
    penalties, backend = constraints.penalties, sampler.backend
    if settings.temperature is not None:  # Rows whose token is thrown away take the cheapest path.
        running = output.finish == Finish.RUNNING.value
        temperature = jnp.where(running, settings.temperature, 0.0)
        settings = dataclasses.replace(settings, temperature=temperature)

    of_rows = constraints.for_each_row(len(logits))
    effects = each_row(_effects, of_rows, output, stops.eos_ids, grammar and grammar.must_end)
    edits, forced = constraints.edits(effects, output.tokens), effects.forced
    edits = dataclasses.replace(edits, bitmask=grammar and grammar.bitmask)
    # A trainer has the model's logits. `bans` are the edits that a replay must be told of.
    model_logits, bans, reranked = logits, edits, None
    if logits.shape[1] > constraints.vocab_size:  # A slice would spoil the head's padded width.
        known = jnp.arange(logits.shape[1], dtype=jnp.int32)[None] < constraints.vocab_size
        logits = jnp.where(known, logits, -jnp.inf)
        if grammar is None:
            bans = dataclasses.replace(
                edits, bitmask=jnp.asarray(first_ids(constraints.vocab_size))
            )

    keys = row_keys(key, logits.shape[:1])
    if sampler.processor is None:
        drawn = draw(keys, logits, settings, edits, penalties, report, backend)
        if forced is not None:
            drawn = forced.override(drawn, logits, settings, edits, penalties, report, backend)
    else:  # It must see the edited logits, so they are stored.
        has_edits = jax.tree.leaves((edits, penalties))
        edited = edit_rows(logits, edits, penalties) if has_edits else logits
        edited = edited if forced is None else forced.before_processor(edited)
        arguments = processor_state, edited, output.tokens, output.lengths
        processed, processor_state = call_for_logits(
            "generate", "processor", sampler.processor, logits.shape, *arguments
        )
        processed = processed if forced is None else forced.after_processor(processed)
        drawn = draw_edited(keys, logits, processed, settings, report, backend)
        if report.max_kept:
            bans = dataclasses.replace(edits, bitmask=bitmask_of(processed), banned_ids=None)
            changed = jnp.float32(processed) != jnp.float32(edited)
            reranked = (changed & (processed > -jnp.inf)).any(1)
    drawn = with_bans_listed(drawn, model_logits, settings, bans, penalties, backend, reranked)

    if replicate:
        drawn = jax.tree.map(replicated, drawn)
    return each_row(_append, output, stops, of_rows, drawn.token), drawn, processor_state


def _effects(
    constraints: Constraints, row: Output, eos_ids: jax.Array, must_end: jax.Array | None
) -> Effects:
    running = row.finish == Finish.RUNNING.value
    history = constraints.history(row.tokens, row.lengths, eos_ids, must_end)
    return constraints.effects(dataclasses.replace(history, wanted=running))


def _append(row: Output, stops: StopRules, constraints: Constraints, token: jax.Array) -> Output:
    """Adds a token to one row, unless it has finished."""
    running = row.finish == Finish.RUNNING.value
    drew = running & (token >= 0)
    tokens = row.tokens.at[jnp.where(drew, row.lengths, len(row.tokens))].set(token, mode="drop")
    may_stop = constraints.may_stop(constraints.history(tokens, row.lengths + 1, stops.eos_ids))
    reason = stops.reason(tokens, row.lengths + 1, may_stop)
    return Output(tokens, row.lengths + jnp.int32(drew), jnp.where(running, reason, row.finish))
