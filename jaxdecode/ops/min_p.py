"""Min-p filtering of probabilities."""

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from jaxdecode.ops.shard_summary import of_shard
from jaxdecode.sampling import min_p as rule
from jaxdecode.sampling.ranking import from_ordinal, to_ordinal
from jaxdecode.sampling.split import AxisName
from jaxdecode.xla import min_p as xla


def min_p_filter(
    probs: ArrayLike,
    min_p: ArrayLike,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Zeroes the probabilities below `min_p` times their row's largest. It does not renormalise.

    To filter and draw in one pass over the logits, use `sample`.

    Args:
      probs: `[..., V]`.
      min_p: From 0 to 1: a scalar, or one per row.
      axis_name: The `jax.shard_map` axis that splits the vocabulary, if one does. The result is
        split in the same way.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.

    Returns:
      An array like `probs`. A row becomes NaN if it holds NaN or +inf, has no finite entry, or
      has a traced `min_p` out of range.

    Example:
      >>> import jaxdecode
      >>> jaxdecode.min_p_filter([0.5, 0.25, 0.125, 0.125], 0.5).tolist()
      [0.5, 0.25, 0.0, 0.0]
    """
    check = OpChecks("min_p_filter")
    probs = check.logits("probs", probs)
    min_p = check.reals("min_p", min_p, low=0, high=1)
    return filter_rows(
        probs, min_p, backend=Backend.resolve(check, implementation, probs, axis_name)
    )


def _min_p_sharded(probs: jax.Array, min_p: jax.Array, *, backend: Backend) -> jax.Array:
    maxima, _ = of_shard(probs, backend=backend)
    top = from_ordinal(backend.vocabulary.max(to_ordinal(maxima.max(-1))))
    return rule.apply(probs, rule.threshold(top, min_p)[:, None])


def _differentiable(known: jax.Array, probs: jax.Array, min_p: jax.Array, **_: object) -> jax.Array:
    # A zero that min-p kept looks like one that it made; only `min_p = 0` keeps zeros.
    kept = (known == probs) & ((probs != 0) | (min_p == 0)[:, None])
    return jnp.where(kept, probs, 0)


filter_rows = Op(
    "min_p_filter",
    "probs[V] min_p[]",
    xla=xla.min_p_filter,
    kernel="pallas_kernels.min_p:min_p_filter",
    native="jaxdecode.native.ops:min_p_filter",
    limit=too_wide,
    differentiable=_differentiable,
    sharded=_min_p_sharded,
    keeps_vocabulary=True,
)
