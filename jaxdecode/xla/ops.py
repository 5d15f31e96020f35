"""The sampler's ops in XLA. One summary and one short list serve a draw and its report."""

import jax
import jax.numpy as jnp

from jaxdecode.sampling import noise, sampler
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.report import Entries, Report, Step, Writer, draw_and_report, report_raw
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.xla.batch import UNSPLIT, Shard
from jaxdecode.xla.edits import edit
from jaxdecode.xla.row import XlaRow, map_rows


def sample(
    logits: jax.Array, keys: noise.Key, settings: SamplingSettings, *, shard: Shard = UNSPLIT
) -> jax.Array:
    return map_rows(sampler.sample, logits, settings, keys, shard=shard)


def cutoff(logits: jax.Array, settings: SamplingSettings, *, shard: Shard = UNSPLIT) -> Cutoff:
    return map_rows(sampler.cutoff, logits, settings, shard=shard)


def next_token(
    logits: jax.Array,
    keys: noise.Key,
    settings: SamplingSettings,
    edits: Edits,
    penalties: Penalties,
    *,
    report: Report,
    shard: Shard = UNSPLIT,
) -> Step:
    def draw(row: XlaRow, settings: SamplingSettings, key: noise.Key) -> Step:
        out = _Fields(row, report, Step(jnp.int32(-1)))
        draw_and_report(row, settings, key, report, out)
        return out.step

    def describe_raw(row: XlaRow, _: SamplingSettings, step: Step) -> Step:
        out = _Fields(row, report, step)
        report_raw(row, step.token, report, out)
        return out.step

    edited = edit(logits, edits, penalties, shard.vocabulary)
    step = map_rows(draw, edited, settings, keys, best=report.survivors, shard=shard)
    if report.of == "raw":
        step = map_rows(
            describe_raw, logits, SamplingSettings(), step, best=report.top_n, shard=shard
        )
    return step


class _Fields(Writer):
    def __init__(self, row: XlaRow, report: Report, step: Step) -> None:
        self.row, self.types, self.step = row, Step.types(report, 1)._asdict(), step

    def write(self, **fields: jax.Array | Cutoff) -> None:
        self.step = Step._make((self.step._asdict() | fields).values())

    def write_ranked(self, count: jax.Array, room: int, cutoff: Cutoff, entries: Entries) -> None:
        fields = entries(jnp.arange(room, dtype=jnp.int32), *self.row.best(room))
        self.write(**{name: x[: self.types[name].shape[1]] for name, x in fields.items()})
