"""The edits, the draw and its report in one op, which stores no edited row."""

import dataclasses
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend
from jaxdecode.core.checks import Checks
from jaxdecode.core.limits import too_many_edits, too_wide
from jaxdecode.core.op import Op
from jaxdecode.ops.cutoff import differentiable_cutoff, normalised, scaled_logits
from jaxdecode.ops.kept_bans import with_bans
from jaxdecode.ops.kept_logprobs import as_replayed
from jaxdecode.ops.penalties import edit_rows
from jaxdecode.ops.shard_summary import on_shards
from jaxdecode.ops.top_logprobs import raw_logprob, top_rows
from jaxdecode.sampling import noise
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import VocabularySplit
from jaxdecode.xla import ops as xla
from jaxdecode.xla.edits import edit

Reported: TypeAlias = Literal["filtered", "raw"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NextToken:
    """The result of `next_token`. A field that was not asked for is None.

    Attributes:
      token: int32 `[...]`. It is -1 for a row with NaN, +inf or nothing finite, or with a traced
        setting out of range.
      logprob: float32 `[...]`, the token's under the reported distribution. It is 0 for -1.
      top_tokens: int32 `[..., top_n]`, that distribution's likeliest tokens, padded with -1.
      top_logprobs: float32 `[..., top_n]`, their logprobs, padded with -inf. They are NaN if the
        row's logits are bad.
      kept: int32 `[..., max_kept]`, the ids that passed the filters, best first, padded with -1. If
        they do not all fit, the row has only negative entries, which encode their number and the
        banned tokens that rank among them. `logprobs`, `score` and `token_loss` take either kind of
        row as `kept`.
      kept_count: int32 `[...]`, how many tokens passed the filters, whether or not they fit.
    """

    token: jax.Array
    logprob: jax.Array | None = None
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None
    kept: jax.Array | None = None
    kept_count: jax.Array | None = None


def check_report(check: Checks, size: int, report: Reported, top_n: int, max_kept: int) -> Report:
    if report is not None and not (isinstance(report, str) and report in ("filtered", "raw")):
        raise check.error("report", repr(report), "'filtered', 'raw' or None")
    top_n = check.static_int("top_n", top_n, high=size)
    if top_n and report is None:
        need = "0 with report=None. For top tokens, pass report='filtered' or 'raw'"
        raise check.error("top_n", str(top_n), need)
    return Report(report, top_n, check.static_int("max_kept", max_kept))


def draw(
    keys: noise.Key,
    logits: jax.Array,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    report: Report,
    backend: Backend,
) -> NextToken:
    """`next_token` of checked arguments."""
    if not (backend.runs_kernels and too_many_edits(logits, edits)):
        step = fused_step(keys, logits, settings, edits, penalties, report, backend)
        return as_result(step, settings, report)
    edited = _edit_for(logits, edits, penalties, backend=backend)
    drawn = draw(keys, edited, settings, Edits(), Penalties(), report.unless_raw, backend)
    return with_raw_report(drawn, logits, report, backend)


def fused_step(
    keys: noise.Key,
    logits: jax.Array,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    report: Report,
    backend: Backend,
) -> Step:
    return _step(logits, keys, settings, edits, penalties, report=report, backend=backend)


def as_result(step: Step, settings: SamplingSettings, report: Report) -> NextToken:
    return NextToken(*(as_replayed(step, settings) if report.replays else step)[:-2])


def with_raw_report(
    drawn: NextToken, raw: jax.Array, report: Report, backend: Backend
) -> NextToken:
    """Completes a draw from edited logits that was made with `report.unless_raw`."""
    if report.of != "raw":
        return drawn
    drawn = dataclasses.replace(drawn, logprob=raw_logprob(raw, drawn.token, backend))
    if not report.top_n:
        return drawn
    logprobs, tokens = top_rows(raw, SamplingSettings(), k=report.top_n, backend=backend)
    return dataclasses.replace(drawn, top_logprobs=logprobs, top_tokens=tokens)


def with_bans_listed(
    drawn: NextToken,
    logits: jax.Array,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    backend: Backend,
    reranked: jax.Array | None = None,
    grammar: jax.Array | None = None,
) -> NextToken:
    """Completes the `kept` of a `draw`, for a replay on `logits` that lack the bans in `edits`."""
    if drawn.kept is None or drawn.kept_count is None:
        return drawn
    kept = with_bans(
        drawn.kept, drawn.kept_count, logits, edits, penalties, settings, backend, reranked, grammar
    )
    return dataclasses.replace(drawn, kept=kept)


def _differentiable(
    known: Step,
    logits: jax.Array,
    keys: noise.Key,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    *,
    report: Report,
    vocabulary: VocabularySplit,
) -> Step:
    if known.cutoff is None:
        return known
    if report.of == "raw":
        settings, edits, penalties = SamplingSettings(), Edits(), Penalties()
    logits = edit(logits, edits, penalties, vocabulary)
    cutoff = differentiable_cutoff(known.cutoff, logits, settings, vocabulary=vocabulary)

    def score(ids: jax.Array) -> jax.Array:
        scaled = scaled_logits(cutoff, settings, vocabulary.take(logits, ids), ids)
        return jnp.where(ids >= 0, normalised(scaled, cutoff.mass[:, None]), 0.0)

    top = None if known.top_tokens is None else score(known.top_tokens)
    return known._replace(
        logprob=score(known.token[:, None])[:, 0], top_logprobs=top, cutoff=cutoff
    )


def _limit(logits: jax.Array, *_: object, report: Report) -> str | None:
    return too_wide(logits, k=max(report.top_n, report.max_kept))


def _edit(logits: jax.Array, edits: Edits, penalties: Penalties, *, backend: Backend) -> jax.Array:
    return edit(logits, edits, penalties, backend.vocabulary)


_edit_for = Op("edit", edit_rows.operands, _edit, sharded=_edit, keeps_vocabulary=True)
_step = Op(
    "next_token",
    "logits[V] keys[words] settings[] edits[ids] penalties[]",
    xla=xla.next_token,
    kernel="pallas_kernels.next_token:next_token",
    limit=_limit,
    differentiable=_differentiable,
    sharded=on_shards(xla.next_token),
    shares=True,
    native="jaxdecode.native.ops:next_token",
)
