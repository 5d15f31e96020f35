"""The step that `generate` and `Batcher` share: edit the logits, draw, and see which rows stop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.automata.guide import Guide
from jaxdecode.automata.vocabulary import Vocabulary
from jaxdecode.core.backend import Backend
from jaxdecode.core.history import History
from jaxdecode.core.rows import each_row
from jaxdecode.loops import text_stops
from jaxdecode.loops.callbacks import Callback, call_for_logits
from jaxdecode.loops.carry import replicated
from jaxdecode.loops.stopping import Finish, Stops
from jaxdecode.ops.sample import row_keys
from jaxdecode.ops.step.effects import Stacks, any_has, by_row, stops_by_rule
from jaxdecode.ops.step.fused import NextToken
from jaxdecode.ops.step.sequence import draw_under
from jaxdecode.rules.ruleset import RuleSet
from jaxdecode.sampling.automaton import DEAD, Place
from jaxdecode.sampling.report import Report
from jaxdecode.sampling.settings import SamplingSettings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DrawOptions:
    """How each row's token is drawn."""

    settings: SamplingSettings
    ruleset: RuleSet
    guide: Guide | None
    processor: Callback | None
    report: Report = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})


class Texts(NamedTuple):
    """The stops that are text. Each has the place of an empty sequence in `Stops.stop`."""

    table: jax.Array  # uint8[rows, S, LONGEST], or one for all.
    vocabulary: Vocabulary


class Output(NamedTuple):
    """Each row's new tokens. A row takes a step only if `finish` is `RUNNING`."""

    tokens: jax.Array  # [rows, N], padded with -1.
    lengths: jax.Array  # [rows]
    finish: jax.Array  # [rows]
    states: jax.Array | None = None  # [rows], in the automaton, if there is one.
    tails: jax.Array | None = None  # [rows, LONGEST], the last bytes, if any stop is a text.
    stop_index: jax.Array | None = None  # [rows], if it is wanted.


def step(
    key: jax.Array,
    logits: jax.Array,
    output: Output,
    options: DrawOptions,
    stops: Stops,
    processor_state: Any = None,
    *,
    bitmask: jax.Array | None = None,
    texts: Texts | None = None,
    replicate: bool = False,
) -> tuple[Output, NextToken, Any]:
    """The longer output, the draw, and the processor's state.

    They take on the sharding of the logits' rows, unless `replicate`. Logits past the rules'
    vocabulary are banned, and `bitmask` must not allow them. No forced token overrides that mask,
    or the automaton.
    """
    settings, ruleset, backend = options.settings, options.ruleset, options.backend
    running = output.finish == Finish.RUNNING.value
    if settings.temperature is not None:  # Rows whose token is thrown away take the cheapest path.
        temperature = jnp.where(running, settings.temperature, 0.0)
        settings = dataclasses.replace(settings, temperature=temperature)
    if (guide := options.guide) is not None:
        assert output.states is not None
        allowed = guide.allowed(output.states, stops.eos_ids)
        bitmask = allowed if bitmask is None else allowed & bitmask

    def process(logits: jax.Array) -> jax.Array:
        nonlocal processor_state
        assert options.processor is not None
        arguments = processor_state, logits, output.tokens, output.lengths
        logits, processor_state = call_for_logits(
            backend.caller, "processor", options.processor, logits.shape, *arguments
        )
        return logits

    rules, keys = by_row(ruleset.rules), row_keys(key, logits.shape[:1])
    private = {
        "_noise": jax.tree.map(jnp.atleast_2d, keys),
        "_allowed": bitmask,
        "_wanted": running,
    }
    history = ruleset.history(output.tokens, output.lengths, stops.eos_ids, **private)
    edits = ruleset.edits(output.tokens, bitmask), ruleset.penalties
    drawn = draw_under(
        rules,
        history,
        keys,
        logits,
        settings,
        *edits,
        options.report,
        backend,
        options.processor and process,
    )

    if replicate:
        drawn = jax.tree.map(replicated, drawn)
    place = None
    if guide is not None and output.states is not None:
        place = guide.follow(output.states, drawn.token)
    rules_that_stop = (rules, history) if any_has(rules, "stops", "_holds_stops") else None
    ends = None
    if texts is not None:
        ends = text_stops.match_ends(output.tails, drawn.token, *texts)
        output = output._replace(
            tails=text_stops.spell(output.tails, drawn.token, texts.vocabulary)
        )
    longer = each_row(_append, output, stops, rules_that_stop, drawn.token, place, ends)
    return longer, drawn, processor_state


def _append(
    row: Output,
    stops: Stops,
    rules: tuple[Stacks, History] | None,
    token: jax.Array,
    place: Place | None,
    text_ends: jax.Array | None,
) -> Output:
    """Adds a token to one row, unless it has finished."""
    running = row.finish == Finish.RUNNING.value
    drew = running & (token >= 0)
    tokens = row.tokens.at[jnp.where(drew, row.lengths, len(row.tokens))].set(token, mode="drop")
    by_rule, may_stop = jnp.bool_(False), jnp.bool_(True)
    if rules is not None:
        history = dataclasses.replace(rules[1], output=tokens, length=row.lengths + 1)
        by_rule, may_stop = stops_by_rule(rules[0], history)
    is_spelt = place is not None and place.ends(stops.eos_ids)
    must_stop = by_rule & may_stop | is_spelt
    reason, index = stops.reason(tokens, row.lengths + 1, may_stop, must_stop, text_ends)
    finish = jnp.where(running, reason, row.finish)
    # A finished row must not stay in a state that has many edges to set at each step.
    state = None if place is None else jnp.where(finish == Finish.RUNNING.value, place.state, DEAD)
    stop_index = None if row.stop_index is None else jnp.where(running, index, row.stop_index)
    return Output(tokens, row.lengths + jnp.int32(drew), finish, state, row.tails, stop_index)
