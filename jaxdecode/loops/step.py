"""The step that `generate` and `Batcher` share: edit the logits, draw, and see which rows stop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.settings import as_keywords
from jaxdecode.loops.callbacks import Callback, call_for_logits
from jaxdecode.loops.carry import sharded_like
from jaxdecode.loops.rows import ban_eos, each_row
from jaxdecode.loops.stopping import Finish, finish_reason
from jaxdecode.ops.next_token import NextToken, draw, draw_edited
from jaxdecode.ops.penalties import apply_penalties, needed_edits
from jaxdecode.ops.sample import row_keys
from pallas_kernels.portable.edits import Edits, Penalties
from pallas_kernels.portable.settings import Settings
from pallas_kernels.portable.step import Report


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """How each row's token is drawn."""

    settings: Settings
    penalties: Penalties | None  # Even if all are off, they widen a processor's logits to float32.
    prompt_tokens: jax.Array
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
    keep_sharding: bool = False,
) -> tuple[Output, NextToken, Any]:
    """The longer output, the draw, and the processor's state.

    The output takes on the sharding of the logits' rows, unless `keep_sharding`.
    """
    settings = sampler.settings
    if settings.temperature is not None:  # Rows whose token is thrown away take the cheapest path.
        running = output.finish == Finish.RUNNING.value
        temperature = jnp.where(running, settings.temperature, 0.0)
        settings = dataclasses.replace(settings, temperature=temperature)
    too_short = None
    if rules.min_new_tokens is not None and rules.eos_ids.size:
        too_short = output.lengths < rules.min_new_tokens

    keys, how = row_keys(key, logits.shape[:1]), {"implementation": sampler.implementation}
    if sampler.processor is None:
        penalties = sampler.penalties or Penalties()
        edits = Edits(prompt_tokens=sampler.prompt_tokens, output_tokens=output.tokens)
        if too_short is not None:
            banned = jnp.where(too_short[:, None], rules.eos_ids, -1)
            edits = dataclasses.replace(edits, bias_ids=banned, bias=jnp.float32([-jnp.inf]))
        edits = needed_edits(edits, penalties)
        drawn = draw(keys, logits, settings, edits, penalties, sampler.report, **how)
    else:  # It must see the edited logits, so they are stored.
        edited = logits
        if sampler.penalties is not None:
            history = sampler.prompt_tokens, output.tokens
            edited = apply_penalties(edited, *history, **as_keywords(sampler.penalties))
        if too_short is not None:
            edited = ban_eos(edited, rules.eos_ids, too_short)
        arguments = processor_state, edited, output.tokens, output.lengths
        edited, processor_state = call_for_logits(
            "generate", "processor", sampler.processor, logits.shape, *arguments
        )
        drawn = draw_edited(keys, logits, edited, settings, sampler.report, **how)

    if keep_sharding:
        token = sharded_like(drawn.token, jax.typeof(output.lengths))
        drawn = dataclasses.replace(drawn, token=token)
    return each_row(_append, output, rules, drawn.token), drawn, processor_state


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
