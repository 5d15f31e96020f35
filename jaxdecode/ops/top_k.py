"""The k largest entries of each row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.sampling.split import AxisName, VocabularySplit
from jaxdecode.xla import selector
from jaxdecode.xla import top_k as xla


class TopK(NamedTuple):
    """The largest entries of each row, best first."""

    values: jax.Array
    indices: jax.Array


def top_k(
    x: ArrayLike, k: int, *, axis_name: AxisName = None, implementation: Implementation = "auto"
) -> TopK:
    """The `k` largest entries along the last axis, in the same order on every backend.

    Ties go to the lower index. Unlike in `lax.top_k`, -0 ties with +0 and every NaN ranks first.

    Args:
      x: `[..., V]`.
      k: How many, from 0 to V. Static.
      axis_name: The `jax.shard_map` axis that splits the last axis, if one does. Indices are
        global.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`. The kernel
        covers k up to 1,024.

    Returns:
      `values[..., k]` in the dtype of `x`, and int32 `indices[..., k]`.

    Example:
      >>> import jaxdecode
      >>> values, indices = jaxdecode.top_k([1.0, 7.0, 3.0, 7.0], 3)
      >>> values.tolist(), indices.tolist()
      ([7.0, 7.0, 3.0], [1, 3, 2])
    """
    check = OpChecks("top_k")
    x = check.logits("x", x)
    backend = Backend.resolve(check, implementation, x, axis_name)
    return largest(x, check.static_int("k", k, high=vocabulary_size(backend, x)), backend)


def largest(x: jax.Array, k: int, backend: Backend, *, flush: bool = False) -> TopK:
    """`top_k` of checked arguments. With `flush`, subnormals count as zero, as in sampling."""
    result = _top_k(x, k=max(k, 1), flush=flush, backend=backend)
    return TopK(*(result if k else (part[..., :0] for part in result)))


def _top_k_sharded(
    x: jax.Array, *, k: int, flush: bool, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    width, vocabulary = x.shape[-1], backend.vocabulary
    values, ids = _top_k(x, k=min(k, width), flush=flush, backend=backend.local)
    values, ids = vocabulary.concatenate(values.astype(jnp.float32), ids + vocabulary.offset(width))
    _, found = jax.vmap(lambda row: selector.best_exactly(xla.ranked(row, flush), k))(values)
    values, ids = (jnp.take_along_axis(part, found, axis=-1) for part in (values, ids))
    return values.astype(x.dtype), ids


def _differentiable(
    known: tuple[jax.Array, jax.Array], x: jax.Array, *, vocabulary: VocabularySplit, **_: object
) -> tuple[jax.Array, jax.Array]:
    return vocabulary.take(x, known[1]), known[1]


_top_k = Op(
    "top_k",
    "x[V]",
    xla=xla.top_k,
    kernel="pallas_kernels.top_k:top_k",
    limit=too_wide,
    differentiable=_differentiable,
    sharded=_top_k_sharded,
    native="jaxdecode.native.ops:top_k",
)
