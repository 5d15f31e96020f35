"""The logprobs of prompts, from the hidden rows of the steps that prefill them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdecode.batcher.packing import PackedBatch
from jaxdecode.batcher.slots import Slots
from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import Checks
from jaxdecode.core.op import Op
from jaxdecode.loops.callbacks import Callback
from jaxdecode.sampling.ranking import cdiv
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.scoring.result import Score, map_fields
from jaxdecode.scoring.rows import Plan, Rows, from_all_logits

_CHUNK = 128  # Rows that have logits at one time: enough to hide the reading of the head.


class PromptRows(NamedTuple):
    hidden: jax.Array  # [T, D]
    following: jax.Array  # [T], the prompt's next token where that is to be scored, or else -1.

    @classmethod
    def of(
        cls, hidden: jax.Array, batch: PackedBatch, slots: Slots, placeholder_id: int
    ) -> "PromptRows":
        tokens = slots.prompt[batch.slots, batch.positions + 1]
        wanted = (batch.slots >= 0) & slots.scores_prompt[batch.slots] & (tokens != placeholder_id)
        wanted &= batch.positions + 1 < slots.prompt_len[batch.slots]
        return cls(hidden, jnp.where(wanted, tokens, -1))


def score_rows(
    vocab_size: int, top_n: int, backend: Backend, head_fn: Callback, params: Any, rows: PromptRows
) -> Score:
    """A `Score` of `[T]`, which is padding wherever there is no token to score."""
    count, check = len(rows.following), Checks("Batcher")
    chunks = cdiv(count, _CHUNK)
    size = check.sizes["rows"] = cdiv(count, chunks)

    def scored(rows: PromptRows) -> Score:
        logits = check.logits("the logits from head_fn", head_fn(params, rows.hidden), "rows V")
        tokens = rows.following[:, None]
        return _score(logits, tokens, backend=backend, size=vocab_size, top_n=top_n)

    def one_chunk(rows: PromptRows) -> Score:
        padding = jax.tree.map(jnp.asarray, blank(top_n, size))
        return lax.cond((rows.following >= 0).any(), scored, lambda _: padding, rows)

    def in_chunks(x: jax.Array) -> jax.Array:
        padding = [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding, constant_values=-1).reshape(chunks, size, *x.shape[1:])

    score = lax.map(one_chunk, jax.tree.map(in_chunks, rows))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], score)


def blank(top_n: int, *shape: int) -> Score:
    """Padding, in NumPy."""
    fields: dict[str, Any] = {
        name: np.zeros(shape, np.float32) for name in ("logprob", "entropy", "raw_logprob")
    }
    fields["rank"] = np.zeros(shape, np.int32)
    if top_n:
        fields["top_tokens"] = np.full((*shape, top_n), -1, np.int32)
        fields["top_logprobs"] = np.full((*shape, top_n), -np.inf, np.float32)
    return Score(**fields)


def whole(parts: Sequence[Score], top_n: int) -> Score:
    """Entry `i` is for token `i`, and so comes from the row before. The last row scores nothing."""
    return jax.tree.map(lambda *rows: np.concatenate(rows)[:-1], blank(top_n, 1), *parts)


def _score_logits(
    logits: jax.Array, tokens: jax.Array, *, backend: Backend, size: int, top_n: int
) -> Score:
    if logits.shape[1] * backend.vocabulary.shards > size:  # A padded head.
        logits = jnp.where(backend.vocabulary.ids(logits.shape[1])[None] < size, logits, -jnp.inf)
    plan = Plan(len(logits), backend, None, on_cpu=False, beta=0.0, raw=True, top_n=top_n)
    rows = Rows(logits, tokens, None, None, None, None, SamplingSettings())
    score = map_fields(from_all_logits(plan, rows, logits), lambda x: x[:, 0])

    def or_padding(x: jax.Array, padding: np.ndarray) -> jax.Array:
        return jnp.where((tokens if x.ndim > 1 else tokens[:, 0]) >= 0, x, padding)

    return jax.tree.map(or_padding, score, blank(top_n, len(tokens)))


_score = Op("prompt_logprobs", "logits[V] tokens[N]", _score_logits, sharded=_score_logits)
