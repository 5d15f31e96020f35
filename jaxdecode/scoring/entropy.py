"""The entropy of the distribution that `sample` draws from."""

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import AxisName
from jaxdecode.scoring.replay import check_kept
from jaxdecode.scoring.sums import distribution


@suggests_keywords
def entropy(
    logits: ArrayLike,
    *,
    kept: ArrayLike | None = None,
    where: ArrayLike = True,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> jax.Array:
    """The entropy, in nats, of the distribution that `sample` draws from.

    It is differentiable in the logits and the temperature, with the set of tokens that pass the
    filters held fixed. Tokens that are banned or filtered out have zero gradient.

    Args:
      logits: `[..., V]`.
      kept: int `[..., K]`, the tokens that an earlier draw kept, as in `logprobs`.
      where: bool `[...]`. A row where it is False gets 0. With `kept`, pass `tokens >= 0`, or the
        padding of a rollout stands for the whole vocabulary and costs a pass over the logits.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`. With `kept`, only `temperature`.

    Returns:
      float32 `[...]`. A row that `sample` would give -1 gets NaN, with zero gradient.

    Example:
      >>> import jax.numpy as jnp, jaxdecode
      >>> round(float(jnp.exp(jaxdecode.entropy([0.0, 3.0, 3.0], top_k=2))), 3)
      2.0
    """
    check = OpChecks("entropy")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    size = vocabulary_size(backend, logits)
    settings = check_sampling(check, size, sampling)
    where = check.array("where", where, "...")
    if where.dtype != bool:
        raise check.type_error("where", f"dtype {where.dtype}", "bool, such as tokens >= 0")
    return _entropy(logits, check_kept(check, kept, settings), where, settings, backend=backend)


def _entropy_rows(
    logits: jax.Array,
    kept: jax.Array | None,
    where: jax.Array,
    settings: SamplingSettings,
    *,
    backend: Backend,
) -> jax.Array:
    found = distribution(logits, None, settings, backend, kept=kept, wanted=where, entropy=True)
    return jnp.where(where, found.entropy(), 0.0)


_entropy = Op(
    "entropy",
    "logits[V] kept[K] where[] settings[]",
    _entropy_rows,
    sharded=_entropy_rows,
    shares=True,
)
