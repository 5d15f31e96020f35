"""The whole step in at most three kernels, which store nothing as wide as the logits.

1. With biases or penalties, `patch.py` works out the logits that they change.
2. The summary reads the logits once, with the patch and the bitmask applied on the way. For a raw
   report it also summarises them as they are.
3. A block per row runs the sampler, which finds the cut that the logprobs need. For the top n or
   the kept ids it then selects the best survivors, which reads about that many groups again.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdecode.sampling import noise, sampler
from jaxdecode.sampling import report as reporting
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.ranking import INF_ORDINAL
from jaxdecode.sampling.report import Report, Step
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import Settings
from pallas_kernels import threads, tiles
from pallas_kernels.overlay import Overlay
from pallas_kernels.patch import make_patch
from pallas_kernels.row import KernelRow, own_key, own_scalars
from pallas_kernels.selector import Scratch
from pallas_kernels.summary import summarise_edited, summarise_for
from pallas_kernels.tiles import THREADS, Ref


def next_token(
    logits: jax.Array,
    keys: noise.Key,
    settings: Settings,
    edits: Edits,
    penalties: Penalties,
    *,
    report: Report,
) -> Step:
    size, x = logits.shape[1], tiles.at_least_a_block(logits, -jnp.inf)
    overlay = Overlay(bitmask=edits.bitmask)
    if edits.id_lists:
        patch = make_patch(x, size, dataclasses.replace(edits, bitmask=None), penalties)
        overlay = overlay._replace(patch=patch)
    summaries = _summaries(x, overlay, settings, raw=report.of == "raw")

    def select_step(index: jax.Array, x: Ref, inputs: Any, out: Step, scratch: Scratch) -> None:
        overlay, summaries, keys, scalars = inputs
        settings, penalties = own_scalars(scalars, index)
        weighted = settings.top_p is not None or report.of == "filtered"
        scale, overlay = settings.scale(), overlay.of_row(index)
        row = KernelRow(x, summaries[0], index, scratch, size, scale, weighted, overlay)
        row.top = jnp.where(in_range(penalties), row.top, INF_ORDINAL)  # Which marks a bad row.
        drawn = reporting.draw(row, settings, own_key(keys, index), report)
        out.token[index] = drawn.token

        def describe(row: KernelRow, cutoff: Cutoff, scale: jax.Array | float) -> None:
            out.logprob[index] = reporting.logprob(row, cutoff, scale, drawn.token)
            for ref, value in zip(*map(jax.tree.leaves, (out.cutoff, cutoff)), strict=True):
                ref[index] = value

        def write_top(cutoff: Cutoff, scale: Any, ranks: jax.Array, *entries: jax.Array) -> None:
            ordinals, ids, where = entries
            columns = reporting.top(cutoff, scale, ordinals, ids)
            for ref, column in zip((out.top_tokens, out.top_logprobs), columns, strict=True):
                threads.scatter(ref.at[index], ranks, column, where & (ranks < report.top_n))

        def write_survivors(ranks: jax.Array, *entries: jax.Array) -> None:
            if report.top_survivors:
                write_top(drawn.cutoff, scale, ranks, *entries)
            if report.max_kept:
                _, ids, where = entries
                kept = reporting.kept(drawn, report.max_kept, ranks, ids)
                threads.scatter(out.kept.at[index], ranks, kept, where & (ranks < report.max_kept))

        if report.of == "filtered":
            describe(row, drawn.cutoff, scale)
        if report.max_kept:
            out.kept_count[index] = drawn.survivors
        if report.survivors:
            wanted = jnp.maximum(report.top_survivors, drawn.listed(report.max_kept))
            row.best(wanted, report.survivors, drawn.cutoff, write_survivors)
        if report.of == "raw":
            row = KernelRow(x, summaries[-1], index, scratch, size, 1.0, weighted=False)
            cutoff = sampler.cutoff(row, Settings())
            describe(row, cutoff, 1.0)
            if n := report.top_n:
                row.best(jnp.int32(n), n, cutoff, functools.partial(write_top, cutoff, 1.0))

    blocks = pl.cdiv(max(report.top_n, report.max_kept, 1), THREADS)
    scratch = Scratch.of(summaries[0][0].shape[1], blocks=blocks)
    kernel = tiles.launch(select_step, Step.types(report, len(x)), {"row": len(x)}, [scratch])
    return kernel(x, (overlay, summaries, keys, (settings, penalties)))


def _summaries(x: jax.Array, overlay: Overlay, settings: Settings, raw: bool) -> list[Any]:
    """The summary to draw from, and last the raw one, which may be the same."""
    if jax.tree.leaves(overlay) or (raw and settings.temperature is not None):
        return summarise_edited(x, overlay, settings.temperature, raw=raw)
    return [summarise_for(x, Settings() if raw else settings)]
