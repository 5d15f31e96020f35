"""The whole step in one call: the edits, the draw, its logprob, the top n and the survivors."""

import dataclasses
from typing import Literal, TypeAlias, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.limits import too_many_edits, too_wide
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_penalties, check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.ops.cutoff import differentiable_cutoff, normalised, scaled_logits
from jaxdecode.ops.kept_bans import with_bans
from jaxdecode.ops.kept_logprobs import as_replayed
from jaxdecode.ops.penalties import check_bitmask, check_optional_bias, edit_rows, needed_edits
from jaxdecode.ops.sample import row_keys
from jaxdecode.ops.shard_summary import on_shards
from jaxdecode.ops.top_logprobs import raw_logprob, top_rows
from jaxdecode.sampling import noise
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import AxisName, VocabularySplit
from jaxdecode.xla import ops as xla
from jaxdecode.xla.edits import edit

Reported: TypeAlias = Literal["filtered", "raw"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NextToken:
    """The result of `next_token`. A field that was not asked for is None.

    Attributes:
      token: int32 `[...]`, or -1 for a bad row.
      logprob: float32 `[...]`, the token's under the reported distribution. It is 0 for -1.
      top_tokens: int32 `[..., top_n]`, that distribution's likeliest tokens, padded with -1.
      top_logprobs: float32 `[..., top_n]`, theirs, padded with -inf. NaN if it has a bad row.
      kept: int32 `[..., max_kept]`, the ids that survived the filters, best first, padded with -1.
        If they do not all fit, the row has only negative entries, which record their number and
        the bans among them. Either kind of row can be replayed.
      kept_count: int32 `[...]`, how many survived, whether or not they fit.
    """

    token: jax.Array
    logprob: jax.Array | None = None
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None
    kept: jax.Array | None = None
    kept_count: jax.Array | None = None


@suggests_keywords
def next_token(
    key: jax.Array,
    logits: ArrayLike,
    *,
    bitmask: ArrayLike | None = None,
    bias_ids: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    prompt_tokens: ArrayLike | None = None,
    output_tokens: ArrayLike | None = None,
    repetition: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    presence: ArrayLike | None = None,
    report: Reported = "filtered",
    top_n: int = 0,
    max_kept: int = 0,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> NextToken:
    """Edits the logits, draws a token from each row, and reports on the draw.

    The token is what `sample` gives for the same key after `apply_logit_bias`, `apply_penalties`
    and `apply_token_mask`, in that order. What is left out compiles to nothing.

    Args:
      key: One PRNG key, or one per row, as in `sample`.
      logits: `[..., V]`.
      bitmask: int32 or uint32 `[..., W]`, as in `apply_token_mask`.
      bias_ids: int `[..., M]`, as in `apply_logit_bias`.
      bias: float `[..., M]`, or a scalar for all.
      prompt_tokens: int `[..., P]`, as in `apply_penalties`.
      output_tokens: int `[..., N]`, likewise.
      repetition: As in `apply_penalties`.
      frequency: As in `apply_penalties`.
      presence: As in `apply_penalties`.
      report: The distribution that `logprob` and the top n describe. `"filtered"` is the one drawn
        from. `"raw"` is the softmax of `logits`, before any edit or temperature. None computes
        neither. Static.
      top_n: How many of the likeliest tokens to report, from 0 to V. Static.
      max_kept: Room for the survivors' ids, which `logprobs` and `entropy` can replay. A row
        with more survivors replays too, but reads all of its logits. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does. Ids and the
        bitmask cover the whole vocabulary, on every shard.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`.

    Returns:
      A `NextToken`.

    Example:
      >>> import jax, jaxdecode
      >>> result = jaxdecode.next_token(
      ...     jax.random.key(0), [9.0, 1.0, 2.0, 3.0], bitmask=[0b1110], bias_ids=[1], bias=99.0,
      ...     top_k=2, top_n=1, max_kept=3,
      ... )
      >>> result.token.tolist(), result.logprob.tolist(), result.kept.tolist()
      (1, 0.0, [1, 3, -1])
    """
    check = Checks("next_token")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    size = vocabulary_size(backend, logits)
    penalties = check_penalties(
        check, repetition=repetition, frequency=frequency, presence=presence
    )
    edits = Edits(
        None if bitmask is None else check_bitmask(check, bitmask, size),
        *check_optional_bias(check, bias_ids, bias),
        **{
            name: check.ints(name, ids, shape)
            for name, ids, shape in (
                ("prompt_tokens", prompt_tokens, "... P"),
                ("output_tokens", output_tokens, "... N"),
            )
            if ids is not None
        },
    )
    settings, edits = check_sampling(check, size, sampling), needed_edits(edits, penalties)
    keys = row_keys(check.keys("key", key), check.batch)
    asked = check_report(check, size, report, top_n, max_kept)
    drawn = draw(keys, logits, settings, edits, penalties, asked, backend)
    return with_bans_listed(drawn, logits, settings, edits, penalties, backend)


def with_bans_listed(
    drawn: NextToken,
    logits: jax.Array,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    backend: Backend,
    reranked: jax.Array | None = None,
) -> NextToken:
    """Completes the `kept` of a `draw`, for a replay on `logits` that lack the bans in `edits`."""
    if drawn.kept is None or drawn.kept_count is None:
        return drawn
    kept = with_bans(
        drawn.kept, drawn.kept_count, logits, edits, penalties, settings, backend, reranked
    )
    return dataclasses.replace(drawn, kept=kept)


def check_report(check: Checks, size: int, report: Reported, top_n: int, max_kept: int) -> Report:
    if report is not None and not (isinstance(report, str) and report in ("filtered", "raw")):
        raise check.error("report", repr(report), "'filtered', 'raw' or None")
    top_n = check.static_int("top_n", top_n, high=size)
    if top_n and report is None:
        raise check.error("top_n", str(top_n), "0 with report=None: report 'filtered' or 'raw'")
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
    if backend.runs_kernels and too_many_edits(logits, edits):
        edited = _edit_for(logits, edits, penalties, backend=backend)
        return draw_edited(keys, logits, edited, settings, report, backend)
    step = _step(logits, keys, settings, edits, penalties, report=report, backend=backend)
    return NextToken(*(as_replayed(step, settings) if report.replays else step)[:-2])


def draw_edited(
    keys: noise.Key,
    raw: jax.Array,
    edited: jax.Array,
    settings: SamplingSettings,
    report: Report,
    backend: Backend,
) -> NextToken:
    """`draw`, for logits whose edits have been made already."""
    if report.of != "raw":
        return draw(keys, edited, settings, Edits(), Penalties(), report, backend)
    result = draw_edited(keys, raw, edited, settings, Report(max_kept=report.max_kept), backend)
    top = (
        top_rows(raw, SamplingSettings(), k=report.top_n, backend=backend)
        if report.top_n
        else (None, None)
    )
    logprob = raw_logprob(raw, result.token, backend)
    return dataclasses.replace(result, logprob=logprob, top_logprobs=top[0], top_tokens=top[1])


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
    return known._replace(logprob=score(known.token[:, None])[:, 0], top_logprobs=top)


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
