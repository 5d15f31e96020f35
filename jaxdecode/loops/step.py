"""The step that `generate` and `Batcher` share: edit the logits, draw, and see which rows stop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.automata.guide import Guide
from jaxdecode.core.backend import Backend
from jaxdecode.core.rows import each_row
from jaxdecode.loops.callbacks import Callback, call_for_logits
from jaxdecode.loops.carry import replicated
from jaxdecode.loops.stopping import Finish, StopRules
from jaxdecode.ops.kept_bans import bitmask_of
from jaxdecode.ops.next_token import NextToken, draw, draw_edited, with_bans_listed
from jaxdecode.ops.penalties import edit_rows, masked
from jaxdecode.ops.sample import row_keys
from jaxdecode.rules.combined import Constraints, Effects
from jaxdecode.sampling.automaton import DEAD, Place
from jaxdecode.sampling.edits import first_ids
from jaxdecode.sampling.report import Report
from jaxdecode.sampling.settings import SamplingSettings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DrawOptions:
    """How each row's token is drawn."""

    settings: SamplingSettings
    constraints: Constraints
    guide: Guide | None
    processor: Callback | None
    report: Report = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})


class Output(NamedTuple):
    """Each row's new tokens. A row takes a step only if `finish` is `RUNNING`."""

    tokens: jax.Array  # [rows, N], padded with -1.
    lengths: jax.Array  # [rows]
    finish: jax.Array  # [rows]
    states: jax.Array | None = None  # [rows], in the automaton, if there is one.


def step(
    key: jax.Array,
    logits: jax.Array,
    output: Output,
    sampler: DrawOptions,
    stops: StopRules,
    processor_state: Any = None,
    *,
    bitmask: jax.Array | None = None,
    replicate: bool = False,
) -> tuple[Output, NextToken, Any]:
    """The longer output, the draw, and the processor's state.

    They take on the sharding of the logits' rows, unless `replicate`. Logits past the constraints'
    vocabulary are banned, and `bitmask` must not allow them. No forced token overrides that mask,
    or the automaton.
    """
    settings, constraints, report = sampler.settings, sampler.constraints, sampler.report
    penalties, backend = constraints.penalties, sampler.backend
    running = output.finish == Finish.RUNNING.value
    if settings.temperature is not None:  # Rows whose token is thrown away take the cheapest path.
        temperature = jnp.where(running, settings.temperature, 0.0)
        settings = dataclasses.replace(settings, temperature=temperature)

    of_rows = constraints.for_each_row(len(logits))
    if (guide := sampler.guide) is not None:
        assert output.states is not None
        allowed = guide.allowed(output.states, stops.eos_ids)
        bitmask = allowed if bitmask is None else allowed & bitmask
    effects = each_row(_effects, of_rows, output, stops.eos_ids, bitmask)
    edits, forced = constraints.edits(effects, output.tokens), effects.forced
    edits = dataclasses.replace(edits, bitmask=bitmask)
    # A trainer has the model's logits. `bans` are the edits that a replay must be told of.
    model_logits, bans, reranked = logits, edits, None
    if logits.shape[1] > constraints.vocab_size:  # A slice would spoil the head's padded width.
        known = jnp.arange(logits.shape[1], dtype=jnp.int32)[None] < constraints.vocab_size
        logits = jnp.where(known, logits, -jnp.inf)
        if bitmask is None:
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
        if forced is not None:  # Forcing lifts every ban on its token, but the mask's must stay.
            edited = masked(forced.before_processor(edited), bitmask)
        arguments = processor_state, edited, output.tokens, output.lengths
        processed, processor_state = call_for_logits(
            backend.caller, "processor", sampler.processor, logits.shape, *arguments
        )
        processed = masked(processed, bitmask)
        processed = processed if forced is None else forced.after_processor(processed)
        drawn = draw_edited(keys, logits, processed, settings, report, backend)
        if report.max_kept:
            bans = dataclasses.replace(edits, bitmask=bitmask_of(processed), banned_ids=None)
            changed = jnp.float32(processed) != jnp.float32(edited)
            reranked = (changed & (processed > -jnp.inf)).any(1)
    drawn = with_bans_listed(drawn, model_logits, settings, bans, penalties, backend, reranked)

    if replicate:
        drawn = jax.tree.map(replicated, drawn)
    place = None
    if guide is not None and output.states is not None:
        place = guide.follow(output.states, drawn.token)
    return each_row(_append, output, stops, of_rows, drawn.token, place), drawn, processor_state


def _effects(
    constraints: Constraints, row: Output, eos_ids: jax.Array, bitmask: jax.Array | None
) -> Effects:
    running = row.finish == Finish.RUNNING.value
    history = constraints.history(row.tokens, row.lengths, eos_ids, bitmask)
    return constraints.effects(dataclasses.replace(history, wanted=running))


def _append(
    row: Output, stops: StopRules, constraints: Constraints, token: jax.Array, place: Place | None
) -> Output:
    """Adds a token to one row, unless it has finished."""
    running = row.finish == Finish.RUNNING.value
    drew = running & (token >= 0)
    tokens = row.tokens.at[jnp.where(drew, row.lengths, len(row.tokens))].set(token, mode="drop")
    may_stop = constraints.may_stop(constraints.history(tokens, row.lengths + 1, stops.eos_ids))
    is_spelt = place is not None and place.ends(stops.eos_ids)
    reason = stops.reason(tokens, row.lengths + 1, may_stop, is_spelt)
    finish = jnp.where(running, reason, row.finish)
    # A finished row must not stay in a state that has many edges to set at each step.
    state = None if place is None else jnp.where(finish == Finish.RUNNING.value, place.state, DEAD)
    return Output(tokens, row.lengths + jnp.int32(drew), finish, state)
