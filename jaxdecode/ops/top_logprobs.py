"""The likeliest tokens of the distribution that `sample` draws from, and their logprobs."""

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.ops.cutoff import find_cutoff, normalised, scaled_logits
from jaxdecode.ops.top_k import largest
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import AxisName


class TopLogprobs(NamedTuple):
    """The likeliest tokens that pass the filters, best first, padded with `(-inf, -1)`."""

    logprobs: jax.Array
    tokens: jax.Array


@suggests_keywords
def top_logprobs(
    logits: ArrayLike,
    n: int,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> TopLogprobs:
    """The `n` likeliest tokens under the distribution that `sample` draws from.

    Args:
      logits: `[..., V]`.
      n: How many, from 0 to V. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`.

    Returns:
      float32 `logprobs[..., n]` and int32 `tokens[..., n]`. A row that `sample` would give -1 gets
      NaN and -1.

    Example:
      >>> import jaxdecode
      >>> jaxdecode.top_logprobs([1.0, 4.0, 2.0], 3, top_k=2).tokens.tolist()
      [1, 2, -1]
    """
    check = OpChecks("top_logprobs")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    settings = check_sampling(check, vocabulary_size(backend, logits), sampling)
    n = check.static_int("n", n, high=vocabulary_size(backend, logits))
    return top_rows(logits, settings, k=n, backend=backend)


def raw_logprob(logits: jax.Array, token: jax.Array, backend: Backend) -> jax.Array:
    """The logprob of each row's `token` with no settings, or 0 for -1."""
    return _raw(logits, token, backend=backend)


def _top_rows(
    logits: jax.Array, settings: SamplingSettings, *, k: int, backend: Backend
) -> TopLogprobs:
    values, ids = largest(logits, k, backend, flush=True)
    cutoff = find_cutoff(logits, settings, backend=backend)
    result = normalised(scaled_logits(cutoff, settings, values, ids), cutoff.mass[:, None])
    return TopLogprobs(result, jnp.where(result > -jnp.inf, ids, -1))


def _raw_rows(logits: jax.Array, token: jax.Array, *, backend: Backend) -> jax.Array:
    ids = jnp.broadcast_to(token, len(logits))[:, None]
    cutoff = find_cutoff(logits, SamplingSettings(), backend=backend)
    scaled = scaled_logits(cutoff, SamplingSettings(), backend.vocabulary.take(logits, ids), ids)
    return jnp.where(ids >= 0, normalised(scaled, cutoff.mass[:, None]), 0.0)[:, 0]


top_rows = Op("top_logprobs", "logits[V] settings[]", _top_rows, sharded=_top_rows, shares=True)
_raw = Op("raw_logprob", "logits[V] token[]", _raw_rows, sharded=_raw_rows, shares=True)
