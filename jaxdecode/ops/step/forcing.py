"""Tokens that a row must take, and what happens where they meet bans and bad logits.

A forced token overrides the bans of rules, but not a grammar: a bitmask or a processor.
One of `forced_tokens` that a grammar bans is an error, and the end of thinking waits until it is
allowed. Nor does a forced token hide a NaN.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.core.op import Op
from jaxdecode.core.rows import each_row
from jaxdecode.ops.step.fused import NextToken
from jaxdecode.ops.top_logprobs import raw_logprob
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.ranking import select
from jaxdecode.sampling.report import Report
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import WHOLE, VocabularySplit
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla.edits import edit, is_set


class Forced(NamedTuple):
    """A token for each row, or -1. No row has both kinds."""

    given: jax.Array  # [rows], from a rule's `forces`.
    overdue: jax.Array  # [rows], the end of thinking.

    def before_processor(self, logits: jax.Array) -> jax.Array:
        """Leaves only a given token. An overdue one is unbanned, to see whether it gets banned."""
        return _before_processor(logits, self)

    def after_processor(self, logits: jax.Array) -> jax.Array:
        """Leaves only an overdue token, unless it is banned."""
        return _after_processor(logits, self.overdue)

    def override(
        self,
        drawn: NextToken,
        raw: jax.Array,
        logits: jax.Array,
        settings: SamplingSettings,
        edits: Edits,
        penalties: Penalties,
        report: Report,
        backend: Backend,
    ) -> NextToken:
        """`drawn`, as if the forced tokens had been in `edits`. It stores no edited row."""
        operands = logits, self, drawn.token, settings, edits, penalties
        token, failed = _outcome(*operands, backend=backend)
        logprob = raw_logprob(raw, token, backend) if report.of == "raw" else None
        return each_row(_override, drawn, token, failed, logprob)


def _only(logits: jax.Array, tokens: jax.Array, vocabulary: VocabularySplit) -> jax.Array:
    is_forced = vocabulary.ids(logits.shape[1])[None] == tokens[:, None]
    certain = jnp.where(is_forced, 0.0, -jnp.inf).astype(logits.dtype)
    return jnp.where((tokens[:, None] >= 0) & (logits < jnp.inf), certain, logits)


def _rows_before(
    logits: jax.Array, forced: Forced, *, vocabulary: VocabularySplit = WHOLE
) -> jax.Array:
    is_overdue = vocabulary.ids(logits.shape[1])[None] == forced.overdue[:, None]
    return _only(jnp.where(is_overdue & (logits == -jnp.inf), 0, logits), forced.given, vocabulary)


def _rows_after(
    logits: jax.Array, overdue: jax.Array, *, vocabulary: VocabularySplit = WHOLE
) -> jax.Array:
    allowed = vocabulary.take(logits, overdue[:, None])[:, 0] > -jnp.inf
    return _only(logits, jnp.where(allowed, overdue, -1), vocabulary)


def _rows_outcome(
    logits: jax.Array,
    forced: Forced,
    drawn: jax.Array,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """The token that each row is forced to, or -1, and whether it fails instead."""
    token, vocabulary = jnp.broadcast_to(jnp.maximum(*forced), len(logits)), backend.vocabulary
    refused = token >= logits.shape[1] * vocabulary.shards
    if edits.bitmask is not None:
        bitmask = jnp.broadcast_to(edits.bitmask, (len(logits), edits.bitmask.shape[1]))
        allowed = jax.vmap(is_set)(bitmask, token)
        token, refused = jnp.where(allowed, token, -1), (forced.given >= 0) & ~allowed

    # A draw also fails when every token is banned, which a forced token overrides.
    def has_bad_values() -> jax.Array:
        bad = ~(edit(logits, edits, penalties, vocabulary) < jnp.inf)
        return vocabulary.sum(bad.sum(1, jnp.int32)) > 0

    suspect = (token >= 0) & (drawn < 0)
    bad = lax.cond(any_row(suspect.any()), lambda: suspect & has_bad_values(), lambda: suspect)
    failed = refused | bad | (suspect & jnp.logical_not(in_range(settings)))
    return jnp.where(failed, -1, token), failed


def _override(
    drawn: NextToken, token: jax.Array, failed: jax.Array, raw: jax.Array | None
) -> NextToken:
    """One row's draw, as from a row in which only `token` was allowed, or nothing if it failed."""

    def alone(like: jax.Array | None, first: jax.Array, rest: jax.Array | int) -> jax.Array | None:
        return None if like is None else jnp.full_like(like, rest).at[0].set(first)

    unless_failed = jnp.where(failed, jnp.float32(jnp.nan), 0.0)
    certain = NextToken(
        token,
        None if drawn.logprob is None else jnp.float32(0),
        alone(drawn.top_tokens, token, -1),
        alone(drawn.top_logprobs, unless_failed, unless_failed - jnp.inf),
        alone(drawn.kept, token, -1),
        None if drawn.kept_count is None else jnp.int32(~failed),
    )
    if raw is not None:
        certain = dataclasses.replace(
            certain,
            logprob=raw,
            top_tokens=drawn.top_tokens,
            top_logprobs=drawn.top_logprobs,
        )
    return select((token >= 0) | failed, certain, drawn)


_before_processor = Op(
    "force", "logits[V] forced[]", _rows_before, sharded=_rows_before, keeps_vocabulary=True
)
_after_processor = Op(
    "force", "logits[V] overdue[]", _rows_after, sharded=_rows_after, keeps_vocabulary=True
)
_outcome = Op(
    "forced",
    "logits[V] forced[] drawn[] settings[] edits[ids] penalties[]",
    _rows_outcome,
    sharded=_rows_outcome,
    shares=True,
)
