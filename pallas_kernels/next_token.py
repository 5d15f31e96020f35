"""The whole step in at most three kernels, which store nothing as wide as the logits.

1. With biases or penalties, `patch.py` works out the logits that they change.
2. The summary reads the logits once, with the patch and the bitmask applied on the way. For a raw
   report it also summarises them as they are.
3. A block per row runs the sampler, which finds the cut that the logprobs need. For the top n or
   the kept ids it then selects the best survivors, which reads about that many groups again.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxdecode.sampling import noise
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.ranking import INF_ORDINAL
from jaxdecode.sampling.report import Entries, Report, Step, Writer, draw_and_report, report_raw
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from pallas_kernels import threads, tiles
from pallas_kernels.crew import Crew
from pallas_kernels.overlay import Overlay
from pallas_kernels.patch import make_patch
from pallas_kernels.row import KernelRow, own_key, own_scalars
from pallas_kernels.selector import Scratch, launch_selection
from pallas_kernels.summary import summarise_edited, summarise_for
from pallas_kernels.tiles import THREADS, Ref


def next_token(
    logits: jax.Array,
    keys: noise.Key,
    settings: SamplingSettings,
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

    def select_step(
        index: jax.Array, x: Ref, inputs: Any, out: Step, scratch: Scratch, crew: Crew
    ) -> None:
        overlay, summaries, keys, scalars = inputs
        settings, penalties = own_scalars(scalars, index)
        weighted = settings.top_p is not None or report.of == "filtered"
        overlay = overlay.of_row(index)
        row = KernelRow(x, summaries[0], index, scratch, crew, size, settings, weighted, overlay)
        row.top = jnp.where(in_range(penalties), row.top, INF_ORDINAL)  # Which marks a bad row.
        key = own_key(keys, index)
        token = draw_and_report(row, settings, key, report, _Stores(row, out, index))
        if report.of == "raw":
            row = KernelRow(
                x, summaries[-1], index, scratch, crew, size, SamplingSettings(), weighted=False
            )
            report_raw(row, token, report, _Stores(row, out, index))

    blocks = pl.cdiv(max(report.top_n, report.max_kept, 1), THREADS)
    out_type, groups = Step.types(report, len(x)), summaries[0][0].shape[1]
    kernel = launch_selection(select_step, out_type, {"row": len(x)}, groups, blocks=blocks)
    return kernel(x, (overlay, summaries, keys, (settings, penalties)))


class _Stores(Writer):
    """Writes to row `index` of `out`, whose arrays are refs."""

    def __init__(self, row: KernelRow, out: Step, index: jax.Array) -> None:
        self.row, self.refs, self.index = row, out._asdict(), index

    def write(self, **fields: jax.Array | Cutoff) -> None:
        for name, field in fields.items():
            for ref, value in zip(*map(jax.tree.leaves, (self.refs[name], field)), strict=True):
                ref[self.index] = value

    def write_ranked(self, count: jax.Array, room: int, cutoff: Cutoff, entries: Entries) -> None:
        def store(ranks: jax.Array, ordinals: jax.Array, ids: jax.Array, where: jax.Array) -> None:
            for name, values in entries(ranks, ordinals, ids).items():
                ref = self.refs[name].at[self.index]
                threads.scatter(ref, ranks, values, where & (ranks < ref.shape[0]))

        self.row.best(count, room, cutoff, store)


def _summaries(x: jax.Array, overlay: Overlay, settings: SamplingSettings, raw: bool) -> list[Any]:
    """The summary to draw from, and last the raw one, which may be the same."""
    if jax.tree.leaves(overlay) or (raw and settings.temperature is not None):
        return summarise_edited(x, overlay, settings.temperature, raw=raw)
    return [summarise_for(x, SamplingSettings() if raw else settings)]
