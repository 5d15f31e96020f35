"""The distribution that `sample` draws from: its logits, and its log-probabilities."""

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.ops.cutoff import find_cutoff, normalised, scaled_logits
from jaxdecode.ops.replay import check_kept
from jaxdecode.ops.sums import sums
from jaxdecode.ops.top_k import largest
from jaxdecode.sampling.settings import Sampling, Settings
from jaxdecode.sampling.vocabulary import AxisName


class TopLogprobs(NamedTuple):
    """The likeliest survivors, best first. Past the last one, entries are `(-inf, -1)`."""

    logprobs: jax.Array
    tokens: jax.Array


@suggests_keywords
def filter_logits(
    logits: ArrayLike,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[Sampling],
) -> jax.Array:
    """The logits that `sample` draws from: `(logits - max) / temperature`, and -inf where cut.

    Args:
      logits: `[..., V]`.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does. The result is
        split in the same way.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`.

    Returns:
      float32 `[..., V]`. A row that `sample` would give -1 is all NaN.

    Example:
      >>> import jaxdecode
      >>> jaxdecode.filter_logits([1.0, 4.0, 2.0], temperature=0.5, top_k=2).tolist()
      [-inf, 0.0, -4.0]
    """
    check = Checks("filter_logits")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    settings = check_sampling(check, vocabulary_size(backend, logits), sampling)
    return filter_rows(logits, settings, backend=backend)


@suggests_keywords
def logprobs(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    kept: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[Sampling],
) -> jax.Array:
    """The log-probability of each token under the distribution that `sample` draws from.

    It is differentiable in the logits and the temperature, with the survivors held fixed.

    Args:
      logits: `[..., V]`.
      tokens: `[...]`, one id per row. For N ids a row at the cost of one, pass
        `logits[..., None, :]` and `tokens[..., N]`.
      kept: int `[..., K]`, the survivors of an earlier draw, to replay in place of the filters.
        The scored token joins them, and each id counts once. Ids outside `[0, V)`, like the padding
        -1, are ignored. A row that overflowed replays as that many best tokens, less its bans. A
        row of all -1 stands for the whole vocabulary.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`. With `kept`, only `temperature`.

    Returns:
      float32 `[...]`. It is 0 for the padding token -1 and -inf for a token that was cut. It is
      NaN for any other id outside the vocabulary, for a bad row, and for a row that overflowed
      with more bans than it could list, unless `logits` are masked too. All have zero gradient.

    Example:
      >>> import jax.numpy as jnp, jaxdecode
      >>> logits = jnp.array([[0.0, 3.0, 3.0]] * 3)
      >>> jnp.exp(jaxdecode.logprobs(logits, [1, 0, -1], top_k=2)).tolist()
      [0.5, 0.0, 1.0]
      >>> jnp.exp(jaxdecode.logprobs(logits[0], 1, kept=[1, 2, -1])).tolist()
      0.5
    """
    check = Checks("logprobs")
    logits, tokens = check.logits("logits", logits), check_tokens(check, tokens)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    settings = check_sampling(check, vocabulary_size(backend, logits), sampling)
    kept = check_kept(check, kept, settings, tokens)
    return as_given(_logprobs(logits, tokens, kept, settings, backend=backend))


@suggests_keywords
def top_logprobs(
    logits: ArrayLike,
    n: int,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[Sampling],
) -> TopLogprobs:
    """The `n` likeliest tokens under the distribution that `sample` draws from.

    Args:
      logits: `[..., V]`.
      n: How many, from 0 to V. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`.

    Returns:
      float32 `logprobs[..., n]` and int32 `tokens[..., n]`. A bad row gets NaN and -1.

    Example:
      >>> import jaxdecode
      >>> jaxdecode.top_logprobs([1.0, 4.0, 2.0], 3, top_k=2).tokens.tolist()
      [1, 2, -1]
    """
    check = Checks("top_logprobs")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    settings = check_sampling(check, vocabulary_size(backend, logits), sampling)
    n = check.static_int("n", n, high=vocabulary_size(backend, logits))
    return top_rows(logits, settings, k=n, backend=backend)


def check_tokens(check: Checks, tokens: ArrayLike) -> jax.Array:
    """The ids to score, with a last axis for those of one row."""
    ids = Checks(check.op).ints("tokens", tokens)
    if check.batch[-1:] == (1,) and ids.ndim == len(check.batch):
        Checks(check.op, check.batch[:-1]).ints("tokens", ids, "... N")
        return ids[..., None, :]
    if ids.ndim == len(check.batch) + 1 > 1 and ids.shape[:-1] == check.batch:
        need = f"of shape {check.batch}. For several ids a row, index the rows with [..., None, :]"
        raise check.error("tokens", f"shape {ids.shape}", need)
    return check.ints("tokens", ids)[..., None]


def as_given(logprobs: jax.Array) -> jax.Array:
    """Drops the axis that `check_tokens` added."""
    return logprobs.squeeze(-1 if logprobs.shape[-1] == 1 else -2)


def raw_logprob(logits: jax.Array, token: jax.Array, backend: Backend) -> jax.Array:
    """`logprobs` with no settings, for arguments that are checked."""
    return _logprobs(logits, token[..., None], None, Settings(), backend=backend)[..., 0]


def _filter_rows(logits: jax.Array, settings: Settings, *, backend: Backend) -> jax.Array:
    cutoff = find_cutoff(logits, settings, backend=backend)
    return scaled_logits(cutoff, settings, logits, backend.vocabulary.ids(logits.shape[-1])[None])


def _logprob_rows(
    logits: jax.Array,
    tokens: jax.Array,
    kept: jax.Array | None,
    settings: Settings,
    *,
    backend: Backend,
) -> jax.Array:
    size = logits.shape[-1] * backend.vocabulary.shards
    wanted = ((tokens >= 0) & (tokens < size)).any(1)
    return sums(logits, tokens, kept, wanted, settings, backend).logprobs(tokens, size)


def _top_rows(logits: jax.Array, settings: Settings, *, k: int, backend: Backend) -> TopLogprobs:
    values, ids = largest(logits, k, backend, flush=True)
    cutoff = find_cutoff(logits, settings, backend=backend)
    result = normalised(scaled_logits(cutoff, settings, values, ids), cutoff.mass[:, None])
    return TopLogprobs(result, jnp.where(result > -jnp.inf, ids, -1))


filter_rows = Op(
    "filter_logits",
    "logits[V] settings[]",
    _filter_rows,
    sharded=_filter_rows,
    keeps_vocabulary=True,
    shares=True,
)
_logprobs = Op(
    "logprobs",
    "logits[V] tokens[N] kept[K] settings[]",
    _logprob_rows,
    sharded=_logprob_rows,
    shares=True,
)
top_rows = Op("top_logprobs", "logits[V] settings[]", _top_rows, sharded=_top_rows, shares=True)
