"""The constraints of a beam search. A request's beams share its prompt, which may be long."""

import dataclasses

import jax

from jaxdecode.core.op import Op
from jaxdecode.core.rows import each_row
from jaxdecode.loops.beam.advance import BeamState
from jaxdecode.rules.combined import Constraints, Effects
from jaxdecode.rules.forcing import Forced
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.split import WHOLE, VocabularySplit
from jaxdecode.xla.edits import edit


def constrain(
    logprobs: jax.Array, beams: BeamState, constraints: Constraints, bitmask: jax.Array | None
) -> tuple[jax.Array, Forced | None]:
    """`logprobs[B * K, V]` after the biases, penalties and bans, and the tokens that are forced.

    The constraints may read an automaton's `bitmask[B, K, W]`, but it is not applied here.
    """
    batch, num_beams, _ = beams.tokens.shape
    constraints = constraints.for_each_row(batch)
    effects = each_row(
        _effects_on_beams, constraints, beams.tokens, bitmask, beams.length, beams.eos_ids
    )
    edits = constraints.edits(effects, beams.tokens)
    # Each beam's own lists are [B, K, n], and those that the beams share are [B, n].
    own, shared = (jax.tree.map(lambda x, n=n: x if x.ndim == n else None, edits) for n in (3, 2))
    by_request = logprobs.reshape(batch, num_beams, logprobs.shape[1])
    edited = _edit_beams(by_request, own, shared, constraints.penalties)
    return edited.reshape(logprobs.shape), jax.tree.map(lambda x: x.reshape(-1), effects.forced)


def _effects_on_beams(
    constraints: Constraints,
    tokens: jax.Array,
    bitmask: jax.Array | None,
    length: jax.Array,
    eos_ids: jax.Array,
) -> Effects:
    def on_beam(output: jax.Array, bitmask: jax.Array | None) -> Effects:
        history = constraints.history(output, length, eos_ids, bitmask, shares_prompt=True)
        return constraints.effects(history)

    return jax.vmap(on_beam)(tokens, bitmask)


def _edit_requests(
    logprobs: jax.Array,
    own: Edits,
    shared: Edits,
    penalties: Penalties,
    *,
    vocabulary: VocabularySplit = WHOLE,
) -> jax.Array:
    def one_request(x: jax.Array, own: Edits, shared: Edits, penalties: Penalties) -> jax.Array:
        shared, penalties = jax.tree.map(lambda value: value[None], (shared, penalties))
        given = {name: lists for name, lists in vars(shared).items() if lists is not None}
        return edit(x, dataclasses.replace(own, **given), penalties, vocabulary)

    return jax.vmap(one_request)(logprobs, own, shared, penalties)


_edit_beams = Op(
    "edit_beams",
    "logprobs[K V] own[K ids] shared[ids] penalties[]",
    _edit_requests,
    sharded=_edit_requests,
    keeps_vocabulary=True,
)
