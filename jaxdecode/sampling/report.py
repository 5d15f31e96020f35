"""What `next_token` is asked to report, and what each of its implementations returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.sampling import noise, sampler
from jaxdecode.sampling.kept import overflow_mark
from jaxdecode.sampling.ranking import GROUP, Cut, from_ordinal
from jaxdecode.sampling.row import Row
from jaxdecode.sampling.sampler import Cutoff, Draw
from jaxdecode.sampling.settings import Settings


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


class Step(NamedTuple):
    """The fields of `NextToken`, and the cutoff of the reported distribution, for gradients."""

    token: Any
    logprob: Any = None
    top_tokens: Any = None
    top_logprobs: Any = None
    kept: Any = None
    kept_count: Any = None
    cutoff: Any = None

    @classmethod
    def types(cls, report: Report, rows: int) -> "Step":
        def each_row(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *shape), dtype)

        integer, real = each_row(jnp.int32), each_row(jnp.float32)
        step = cls(integer)
        if report.of:
            step = step._replace(logprob=real, cutoff=Cutoff(real, Cut(integer, integer), real))  # type: ignore[arg-type]
        if n := report.top_n:
            step = step._replace(
                top_tokens=each_row(jnp.int32, n), top_logprobs=each_row(jnp.float32, n)
            )
        if report.max_kept:
            step = step._replace(kept=each_row(jnp.int32, report.max_kept), kept_count=integer)
        return step


def draw(row: Row, settings: Settings, key: noise.Key, report: Report) -> Draw:
    """Draws a token, and finds the exact cut only if the report needs it."""
    if report.of == "filtered" or report.max_kept:
        return sampler.sample_with_cutoff(row, settings, key, counted=report.max_kept > 0)
    return Draw(sampler.sample(row, settings, key), Cutoff.of_bad_row(), jnp.int32(0))


def logprob(row: Row, cutoff: Cutoff, scale: jax.Array | float, token: jax.Array) -> jax.Array:
    """Of one token of `row`. As in `logprobs`, it is 0 for the token -1."""
    known = jnp.maximum(token, 0)
    ordinal = row.pick(row.load(jax.lax.div(known, jnp.int32(GROUP))), known & (GROUP - 1))
    return jnp.where(token < 0, 0.0, _logprobs(cutoff, scale, ordinal, token))


def top(
    cutoff: Cutoff, scale: jax.Array | float, ordinals: jax.Array, ids: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`top_tokens` and `top_logprobs`, from the best tokens of a row."""
    logprobs = _logprobs(cutoff, scale, ordinals, ids)
    return jnp.where(logprobs > -jnp.inf, ids, -1), logprobs


def kept(drawn: Draw, max_kept: int, ranks: jax.Array, ids: jax.Array) -> jax.Array:
    """`kept`, from the best tokens of a row: all of the survivors, or else their number."""
    entries = jnp.where(ranks < drawn.listed(max_kept), ids, -1)
    fits = drawn.survivors <= max_kept
    return jnp.where((ranks > 0) | fits, entries, overflow_mark(drawn.survivors))


def _logprobs(
    cutoff: Cutoff, scale: jax.Array | float, ordinals: jax.Array, ids: jax.Array
) -> jax.Array:
    logprobs = (from_ordinal(ordinals) - cutoff.top) * scale - jnp.log(cutoff.mass)
    # For a token that was cut this is -inf, or NaN in a bad row.
    return jnp.where(cutoff.cut.keeps(ordinals, ids), logprobs, cutoff.top - jnp.inf)
