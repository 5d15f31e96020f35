"""The order in which everything acts on a row, written once for `next_token` and all the loops.

    biases, penalties, amounts, bans, the bitmask  fused with the draw, if nothing comes between
    the rules' `logits`
    a forced token, the processor                  a beam search ends here
    the temperature, the filters, the rules' `keeps`, the draw

Where no processor has to see it, a forced token replaces the draw's result and edits no row.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend
from jaxdecode.core.history import History
from jaxdecode.ops.kept_bans import bitmask_of
from jaxdecode.ops.penalties import edit_rows, masked
from jaxdecode.ops.step.effects import Stacks, any_has, effects, new_logits
from jaxdecode.ops.step.forcing import Forced
from jaxdecode.ops.step.fused import NextToken, draw, with_bans_listed, with_raw_report
from jaxdecode.ops.step.keeps import draw_kept
from jaxdecode.sampling import noise
from jaxdecode.sampling.edits import Edits, Penalties, first_ids
from jaxdecode.sampling.report import Report
from jaxdecode.sampling.settings import SamplingSettings

NEED_THE_ROW = ("logits", "keeps")  # The methods for which the edited logits are stored.


def processed(
    logits: jax.Array,
    forced: Forced | None,
    bitmask: jax.Array | None,
    process: Callable[[jax.Array], jax.Array] | None,
) -> jax.Array:
    """Edited and masked `logits`, after the forced tokens and the processor."""
    if forced is not None:  # Forcing lifts every ban on its token, but the mask's must stay.
        logits = masked(forced.before_processor(logits), bitmask)
    if process is not None:
        logits = masked(process(logits), bitmask)
    return logits if forced is None else forced.after_processor(logits)


def draw_under(
    rules: Stacks,
    history: History,
    keys: noise.Key,
    model_logits: jax.Array,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    report: Report,
    backend: Backend,
    process: Callable[[jax.Array], jax.Array] | None = None,
) -> NextToken:
    """A draw from each row, after `edits` and the rules.

    Logits past the history's vocabulary are banned, and the bitmask must not allow them.
    """
    edits, forced = effects(rules, history, edits)
    # A trainer has the model's logits. `bans` are the edits that a replay must be told of.
    raw, bans, reranked, size = model_logits, edits, None, history.vocab_size
    if raw.shape[-1] > size:  # A slice would spoil the head's padded width.
        raw = jnp.where(jnp.arange(raw.shape[-1], dtype=jnp.int32)[None] < size, raw, -jnp.inf)
        if edits.bitmask is None:
            bans = dataclasses.replace(edits, bitmask=jnp.asarray(first_ids(size)))

    logits, unmade = raw, (edits, penalties)
    if process is None and not any_has(rules, *NEED_THE_ROW):
        drawn = draw(keys, logits, settings, *unmade, report, backend)
    else:
        edited = edit_rows(raw, *unmade) if jax.tree.leaves(unmade) else raw
        logits, unmade = new_logits(rules, history, edited), (Edits(edits.bitmask), Penalties())
        if process is not None:
            logits, forced = processed(logits, forced, edits.bitmask, process), None
        own, spared = report.unless_raw, None
        if any_has(rules, "keeps"):
            drawn, spared = draw_kept(rules, history, logits, settings, own, backend)
        else:
            drawn = draw(keys, logits, settings, Edits(), Penalties(), own, backend)
        drawn = with_raw_report(drawn, raw, report, backend)
        if report.max_kept and logits is not edited:
            bans = dataclasses.replace(edits, bitmask=bitmask_of(logits), banned_ids=None)
            reranked = ((jnp.float32(logits) != jnp.float32(edited)) & (logits > -jnp.inf)).any(-1)
        if spared is not None:
            bans = dataclasses.replace(bans, bitmask=_both(spared, bans.bitmask))
    if forced is not None:
        drawn = forced.override(drawn, raw, logits, settings, *unmade, report, backend)
    grammar = None if bans.bitmask is edits.bitmask else edits.bitmask
    return with_bans_listed(
        drawn, model_logits, settings, bans, penalties, backend, reranked, grammar
    )


def _both(bitmask: jax.Array, other: jax.Array | None) -> jax.Array:
    """Ids past the last word of either are banned."""
    if other is None:
        return bitmask
    words = min(bitmask.shape[-1], other.shape[-1])
    return bitmask[..., :words] & jnp.atleast_2d(other)[..., :words].astype(jnp.uint32)
