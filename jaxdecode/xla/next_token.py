"""The whole step in XLA. One summary and one short list serve the draw and its report."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.sampling import noise, sampler
from jaxdecode.sampling import report as reporting
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import Settings
from jaxdecode.sampling.vocabulary import WHOLE, Vocabulary
from jaxdecode.xla.edits import edit
from jaxdecode.xla.row import XlaRow, map_rows


def next_token(
    logits: jax.Array,
    keys: noise.Key,
    settings: Settings,
    edits: Edits,
    penalties: Penalties,
    *,
    report: Report,
    vocabulary: Vocabulary = WHOLE,
    **how: Any,
) -> Step:
    def describe(row: XlaRow, cutoff: Cutoff, result: Step) -> Step:
        logprob = reporting.logprob(row, cutoff, row.scale, result.token)
        result = result._replace(logprob=logprob, cutoff=cutoff)
        if not report.top_n:
            return result
        tokens, logprobs = reporting.top(cutoff, row.scale, *row.best(report.top_n))
        return result._replace(top_tokens=tokens, top_logprobs=logprobs)

    def draw(row: XlaRow, settings: Settings, key: noise.Key) -> Step:
        drawn = reporting.draw(row, settings, key, report)
        result = Step(drawn.token)
        if size := report.max_kept:
            kept = reporting.kept(drawn, size, jnp.arange(size, dtype=jnp.int32), row.best(size)[1])
            result = result._replace(kept=kept, kept_count=drawn.survivors)
        return describe(row, drawn.cutoff, result) if report.of == "filtered" else result

    def describe_raw(row: XlaRow, unfiltered: Settings, result: Step) -> Step:
        return describe(row, sampler.cutoff(row, unfiltered), result)

    how["vocabulary"] = vocabulary
    edited = edit(logits, edits, penalties, vocabulary)
    result = map_rows(draw, edited, settings, keys, best=report.survivors, **how)
    if report.of == "raw":
        result = map_rows(describe_raw, logits, Settings(), result, best=report.top_n, **how)
    return result
