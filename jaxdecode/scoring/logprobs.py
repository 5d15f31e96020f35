"""The log-probabilities of given tokens, under the distribution that `sample` draws from."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks, OpChecks
from jaxdecode.core.op import Op, dispatch
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import AxisName
from jaxdecode.scoring.replay import check_kept
from jaxdecode.scoring.sums import distribution

_IGNORE_INDEX = -100  # What transformers and PyTorch pad labels with.


@suggests_keywords
def logprobs(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    kept: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> jax.Array:
    """The log-probability of each token under the distribution that `sample` draws from.

    It is differentiable in the logits and the temperature, with the set of tokens that pass the
    filters held fixed. On the logits of a draw, it gives exactly the float that `next_token`
    reported, if that draw had no filter or if all the tokens that passed its filters fit in `kept`.

    Args:
      logits: `[..., V]`.
      tokens: `[...]`, one id per row. For N ids a row at the cost of one, pass
        `logits[..., None, :]` and `tokens[..., N]`.
      kept: int `[..., K]`, the tokens that passed the filters of an earlier draw, as `next_token`
        or `generate` returned them. The softmax is then over these, and no filter runs again. A
        scored token that is not among them is added to them, for its own logprob alone. Each id
        counts once, and those outside `[0, V)`, like the padding -1, are ignored. If the draw kept
        more than K tokens, the same number of the best tokens of `logits` stand in for them,
        without those that the draw had banned. A row of all -1 stands for all tokens.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`. With `kept`, only `temperature`.

    Returns:
      float32 `[...]`. It is 0 for padding, which is -1 or -100, and -inf for a token that is
      filtered out. It is NaN for any other id outside the vocabulary, and for a row that `sample`
      would give -1. It is also NaN if the draw kept more than K tokens and banned too many to list
      in `kept`, unless `logits` are masked in the same way. All of these have zero gradient.

    Example:
      >>> import jax.numpy as jnp, jaxdecode
      >>> logits = jnp.array([[0.0, 3.0, 3.0]] * 3)
      >>> jnp.exp(jaxdecode.logprobs(logits, [1, 0, -1], top_k=2)).tolist()
      [0.5, 0.0, 1.0]
      >>> jnp.exp(jaxdecode.logprobs(logits[0], 1, kept=[1, 2, -1])).tolist()
      0.5
    """
    check = OpChecks("logprobs")
    logits, tokens = check.logits("logits", logits), check_tokens(check, tokens)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    settings = check_sampling(check, vocabulary_size(backend, logits), sampling)
    kept = check_kept(check, kept, settings)
    return _logprobs(logits, tokens, kept, settings, backend=backend)


@dispatch
def _logprobs(
    logits: jax.Array,
    tokens: jax.Array,
    kept: jax.Array | None,
    settings: SamplingSettings,
    *,
    backend: Backend,
) -> jax.Array:
    ids = as_rows(tokens, logits.shape[:-1])
    return as_given(_of_rows(logits, ids, kept, settings, backend=backend))


def check_tokens(check: Checks, tokens: ArrayLike) -> jax.Array:
    """The ids to score: one for each row, or several along a batch axis of size 1."""
    ids = type(check)(check.op).ints("tokens", tokens)
    if ids.shape == check.batch:
        return ids
    if _has_several(ids, check.batch):
        return type(check)(check.op, check.batch[:-1]).ints("tokens", ids, "... N")
    if ids.ndim == len(check.batch) + 1 > 1 and ids.shape[:-1] == check.batch:
        need = f"of shape {check.batch}. For several ids a row, index the rows with [..., None, :]"
        raise check.error("tokens", f"shape {ids.shape}", need)
    return check.ints("tokens", ids)


def _has_several(ids: jax.Array, batch: tuple[int, ...]) -> bool:
    return batch[-1:] == (1,) and ids.ndim == len(batch)


@jax.jit(static_argnums=1)
def as_rows(ids: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """Checked ids, with a last axis for those of one row, and -1 for all padding."""
    ids = jnp.where(is_padding(ids), -1, ids)
    return ids[..., None, :] if _has_several(ids, batch) else ids[..., None]


def is_padding(ids: jax.Array) -> jax.Array:
    return (ids == -1) | (ids == _IGNORE_INDEX)


def as_given(logprobs: jax.Array) -> jax.Array:
    """Drops the axis that `as_rows` added."""
    return logprobs.squeeze(-1 if logprobs.shape[-1] == 1 else -2)


def _logprob_rows(
    logits: jax.Array,
    tokens: jax.Array,
    kept: jax.Array | None,
    settings: SamplingSettings,
    *,
    backend: Backend,
) -> jax.Array:
    size = logits.shape[-1] * backend.vocabulary.shards
    wanted = ((tokens >= 0) & (tokens < size)).any(1)
    found = distribution(logits, tokens, settings, backend, kept=kept, wanted=wanted)
    return found.logprobs(tokens, settings, size)


_of_rows = Op(
    "logprobs",
    "logits[V] tokens[N] kept[K] settings[]",
    _logprob_rows,
    sharded=_logprob_rows,
    shares=True,
)
