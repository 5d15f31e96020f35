"""The rules of a beam search. A request's beams share its prompt, which may be long."""

import dataclasses
from typing import Any

import jax

from jaxdecode.core.op import Op
from jaxdecode.loops.beam.advance import BeamState
from jaxdecode.ops.step.effects import by_row, effects, new_logits
from jaxdecode.ops.step.forcing import Forced
from jaxdecode.rules.ruleset import RuleSet
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.split import WHOLE, VocabularySplit
from jaxdecode.xla.edits import edit


def constrain(
    logprobs: jax.Array, beams: BeamState, ruleset: RuleSet, bitmask: jax.Array | None
) -> tuple[jax.Array, Forced | None]:
    """`logprobs[B * K, V]` after the rules and `bitmask[B, K, W]`, and the forced tokens."""
    batch, num_beams, _ = beams.tokens.shape
    rules, private = by_row(ruleset.rules), {"_allowed": bitmask, "_is_beam": True}
    history = ruleset.history(beams.tokens, beams.length, beams.eos_ids, **private)
    edits, forced = effects(rules, history, ruleset.edits(beams.tokens, bitmask))
    # Each beam has lists of its own, [B, K, n], but for the prompt.
    own, prompt = dataclasses.replace(edits, prompt_tokens=None), edits.prompt_tokens
    by_request = logprobs.reshape(batch, num_beams, logprobs.shape[1])
    edited = new_logits(rules, history, _edit_beams(by_request, own, prompt, ruleset.penalties))
    return edited.reshape(logprobs.shape), jax.tree.map(lambda x: x.reshape(-1), forced)


def _edit_requests(
    logprobs: jax.Array,
    own: Edits,
    prompt: jax.Array | None,
    penalties: Penalties,
    *,
    vocabulary: VocabularySplit = WHOLE,
) -> jax.Array:
    def one_request(x: jax.Array, own: Edits, *shared: Any) -> jax.Array:
        prompt, penalties = jax.tree.map(lambda value: value[None], shared)
        return edit(x, dataclasses.replace(own, prompt_tokens=prompt), penalties, vocabulary)

    return jax.vmap(one_request)(logprobs, own, prompt, penalties)


_edit_beams = Op(
    "edit_beams",
    "logprobs[K V] own[K ids] prompt[ids] penalties[]",
    _edit_requests,
    sharded=_edit_requests,
    keeps_vocabulary=True,
)
