"""What `next_token` is asked to report, and how XLA and the kernels put that report together."""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.sampling import noise, sampler
from jaxdecode.sampling.kept import overflow_mark
from jaxdecode.sampling.ranking import GROUP, from_ordinal
from jaxdecode.sampling.row import Row
from jaxdecode.sampling.sampler import Cutoff, Draw
from jaxdecode.sampling.settings import SamplingSettings

# From the ranks, ordinals and ids of some of a row's best tokens, their entries in some fields.
Entries: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array], dict[str, jax.Array]]


class Report(NamedTuple):
    """The static arguments of `next_token`."""

    of: str | None = None  # "filtered", "raw" or None.
    top_n: int = 0
    max_kept: int = 0

    @property
    def top_survivors(self) -> int:
        """The part of `top_n` that comes from the filtered distribution."""
        return self.top_n if self.of == "filtered" else 0

    @property
    def survivors(self) -> int:
        """How many of the best survivors it needs in order."""
        return max(self.top_survivors, self.max_kept)

    @property
    def replays(self) -> bool:
        """Whether it has logprobs that a replay of `kept` must match."""
        return self.of == "filtered" and self.max_kept > 0

    @property
    def unless_raw(self) -> "Report":
        """The part that describes the edited logits."""
        return Report(max_kept=self.max_kept) if self.of == "raw" else self

    def blank(self, *, failed: bool = False) -> dict[str, np.ndarray]:
        """The fields that it asks for, in one row that has no token: padding, or a bad row."""
        fields: dict[str, np.ndarray] = {"token": np.array(-1, np.int32)}
        if self.of:
            fields["logprob"] = np.array(0, np.float32)
        if self.top_n:
            fields["top_tokens"] = np.full(self.top_n, -1, np.int32)
            fields["top_logprobs"] = np.full(self.top_n, np.nan if failed else -np.inf, np.float32)
        if self.max_kept:
            fields["kept"] = np.full(self.max_kept, -1, np.int32)
            fields["kept_count"] = np.array(0, np.int32)
        return fields


class Step(NamedTuple):
    """The fields of `NextToken`, and then two that its logprobs' last bits and gradients need."""

    token: jax.Array  # [rows]
    logprob: jax.Array | None = None  # [rows]
    top_tokens: jax.Array | None = None  # [rows, top_n]
    top_logprobs: jax.Array | None = None  # [rows, top_n]
    kept: jax.Array | None = None  # [rows, max_kept]
    kept_count: jax.Array | None = None  # [rows]
    kept_logits: jax.Array | None = None  # [rows, max_kept], edited. Any value where no id is.
    cutoff: Cutoff | None = None  # [rows], of the reported distribution.

    @classmethod
    def types(cls, report: Report, rows: int) -> "Step":
        """With a `ShapeDtypeStruct` for each array."""
        fields: dict[str, object] = {**report.blank()}
        if report.of:
            fields["cutoff"] = jax.eval_shape(Cutoff.of_bad_row)
        if report.replays:
            fields["kept_logits"] = np.zeros(report.max_kept, np.float32)
        row = cls._make(map(fields.get, cls._fields))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), row)


class Writer(abc.ABC):
    """Takes the fields of one row's `Step`. A kernel stores them, and XLA returns them."""

    @abc.abstractmethod
    def write(self, **fields: jax.Array | Cutoff) -> None:
        """Fields that have one value for the row."""

    @abc.abstractmethod
    def write_ranked(self, count: jax.Array, room: int, cutoff: Cutoff, entries: Entries) -> None:
        """Fields that have an entry for each of up to `room` ranks.

        At least the first `count` ranks must get the row's best tokens, if `cutoff` keeps them.
        """


def draw_and_report(
    row: Row, settings: SamplingSettings, key: noise.Key, report: Report, out: Writer
) -> jax.Array:
    """Writes all but a raw report, and returns the token. It finds the cut only if it must."""
    if report.of == "filtered" or report.max_kept:
        drawn = sampler.sample_with_cutoff(row, settings, key, counted=report.max_kept > 0)
    else:
        drawn = Draw(sampler.sample(row, settings, key), Cutoff.of_bad_row(), jnp.int32(0))
    scale = settings.scale()

    def entries(ranks: jax.Array, ordinals: jax.Array, ids: jax.Array) -> dict[str, jax.Array]:
        fields = _top(drawn.cutoff, scale, ordinals, ids) if report.top_survivors else {}
        if report.replays:
            fields["kept_logits"] = from_ordinal(ordinals)
        return fields | (_kept(drawn, report.max_kept, ranks, ids) if report.max_kept else {})

    out.write(token=drawn.token)
    if report.of == "filtered":
        out.write(logprob=_logprob(row, drawn.cutoff, scale, drawn.token), cutoff=drawn.cutoff)
    if report.max_kept:
        out.write(kept_count=drawn.survivors)
    if report.survivors:
        count = jnp.maximum(report.top_survivors, drawn.listed(report.max_kept))
        out.write_ranked(count, report.survivors, drawn.cutoff, entries)
    return drawn.token


def report_raw(row: Row, token: jax.Array, report: Report, out: Writer) -> None:
    """Describes a row that has had no edit, at a temperature of 1."""
    cutoff = sampler.cutoff(row, SamplingSettings())
    out.write(logprob=_logprob(row, cutoff, 1.0, token), cutoff=cutoff)
    if n := report.top_n:
        out.write_ranked(jnp.int32(n), n, cutoff, lambda _, *best: _top(cutoff, 1.0, *best))


def _logprob(row: Row, cutoff: Cutoff, scale: jax.Array | float, token: jax.Array) -> jax.Array:
    """Of one token of `row`. As in `logprobs`, it is 0 for the token -1."""
    known = jnp.maximum(token, 0)
    ordinal = row.pick(row.load(jax.lax.div(known, jnp.int32(GROUP))), known & (GROUP - 1))
    return jnp.where(token < 0, 0.0, _logprobs(cutoff, scale, ordinal, token))


def _top(
    cutoff: Cutoff, scale: jax.Array | float, ordinals: jax.Array, ids: jax.Array
) -> dict[str, jax.Array]:
    logprobs = _logprobs(cutoff, scale, ordinals, ids)
    return {"top_tokens": jnp.where(logprobs > -jnp.inf, ids, -1), "top_logprobs": logprobs}


def _kept(drawn: Draw, max_kept: int, ranks: jax.Array, ids: jax.Array) -> dict[str, jax.Array]:
    """All of the survivors, or else their number."""
    entries = jnp.where(ranks < drawn.listed(max_kept), ids, -1)
    fits = drawn.survivors <= max_kept
    return {"kept": jnp.where((ranks > 0) | fits, entries, overflow_mark(drawn.survivors))}


def _logprobs(
    cutoff: Cutoff, scale: jax.Array | float, ordinals: jax.Array, ids: jax.Array
) -> jax.Array:
    # For a token that was cut this is -inf, or NaN in a bad row. The choice comes between the
    # product and the difference, as in `logprobs`, so that no compiler rounds the two as one.
    scaled = (from_ordinal(ordinals) - cutoff.top) * scale
    scaled = jnp.where(cutoff.cut.keeps(ordinals, ids), scaled, cutoff.top - jnp.inf)
    return scaled - jnp.log(cutoff.mass)
