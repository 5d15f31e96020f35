"""The constraints of a beam search. A request's beams share its prompt, which may be long."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.op import Op
from jaxdecode.loops.beam.advance import BeamState
from jaxdecode.loops.beam.reorder import repeat_rows
from jaxdecode.loops.constraints import Constraints
from jaxdecode.loops.forcing import Forced
from jaxdecode.ops.bans import MAX_NGRAM, newest_first, ngram_ends
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.vocabulary import WHOLE, Vocabulary
from jaxdecode.xla.edits import edit

_CHUNK = 1024  # The most of a prompt that each beam holds at one time.


def constrain(
    logprobs: jax.Array, beams: BeamState, constraints: Constraints
) -> tuple[jax.Array, Forced | None]:
    """`logprobs[B * K, V]` after the biases, penalties and bans, and the tokens that are forced."""
    batch, num_beams, size = beams.tokens.shape
    constraints = constraints.for_each_row(batch)
    prompt = ending = constraints.prompt_tokens
    # Only the end of a prompt can start a bad word, or an n-gram that reaches into the output.
    reach = max(_CHUNK, 0 if constraints.bad_words is None else constraints.bad_words.shape[-1])
    if prompt is not None and prompt.shape[1] > reach:
        ending = _ending(prompt, size=reach)
    own, lengths, eos_ids, minimums = jax.tree.map(
        lambda x: repeat_rows(x, num_beams),
        (
            dataclasses.replace(constraints, prompt_tokens=ending),
            beams.length,
            beams.eos_ids,
            beams.min_new_tokens,
        ),
    )
    tokens = beams.tokens.reshape(len(logprobs), size)
    edits = own.edits(tokens, lengths, eos_ids, minimums)
    shared = Edits(prompt_tokens=None if edits.prompt_tokens is None else prompt)
    by_request = jax.tree.map(
        lambda x: x.reshape(batch, num_beams, x.shape[1]),
        (logprobs, dataclasses.replace(edits, prompt_tokens=None)),
    )
    edited = _edit_beams(*by_request, shared, constraints.penalties)
    if ending is not prompt and constraints.no_repeat_ngram is not None:
        edited = _ban_ngrams(edited, beams.tokens, prompt, constraints.no_repeat_ngram)
    return edited.reshape(logprobs.shape), own.forced(tokens, lengths)


def _edit_requests(
    logprobs: jax.Array,
    own: Edits,
    shared: Edits,
    penalties: Penalties,
    *,
    vocabulary: Vocabulary = WHOLE,
) -> jax.Array:
    def one_request(x: jax.Array, own: Edits, shared: Edits, penalties: Penalties) -> jax.Array:
        shared, penalties = jax.tree.map(lambda value: value[None], (shared, penalties))
        edits = dataclasses.replace(own, prompt_tokens=shared.prompt_tokens)
        return edit(x, edits, penalties, vocabulary)

    return jax.vmap(one_request)(logprobs, own, shared, penalties)


def _ban_prompts_ngrams(
    logprobs: jax.Array,
    tokens: jax.Array,
    prompts: jax.Array,
    n: jax.Array,
    *,
    vocabulary: Vocabulary = WHOLE,
) -> jax.Array:
    """Bans what would repeat an n-gram of the prompt, which it searches a chunk at a time."""
    batch, num_beams, _ = tokens.shape
    prompts = jnp.pad(newest_first(prompts), ((0, 0), (0, _CHUNK + MAX_NGRAM)), constant_values=-1)
    endings = repeat_rows(prompts[:, :MAX_NGRAM][:, ::-1], num_beams)
    newest = newest_first(jnp.hstack([endings, tokens.reshape(len(endings), -1)]))

    def search(chunk: jax.Array, rows: jax.Array) -> jax.Array:
        part = lax.dynamic_slice_in_dim(prompts, chunk * _CHUNK, _CHUNK + MAX_NGRAM, axis=1)
        ends = ngram_ends(repeat_rows(part, num_beams), repeat_rows(n, num_beams), newest)
        return edit(rows, Edits(banned_ids=ends), Penalties(), vocabulary)

    chunks = (prompts.shape[1] - MAX_NGRAM) // _CHUNK
    rows = logprobs.reshape(batch * num_beams, -1)
    return lax.fori_loop(0, chunks, search, rows).reshape(logprobs.shape)


_ending = Op("ending", (1,), lambda prompts, size: newest_first(prompts)[:, :size][:, ::-1])
_edit_beams = Op(
    "edit_beams", (2, 2, 1, 0), _edit_requests, sharded=_edit_requests, keeps_vocabulary=True
)
_ban_ngrams = Op(
    "prompt_ngrams",
    (2, 2, 1, 0),
    _ban_prompts_ngrams,
    sharded=_ban_prompts_ngrams,
    keeps_vocabulary=True,
)
