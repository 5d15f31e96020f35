"""The logits that `sample` draws from."""

from typing import Unpack

import jax

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.core.sharding import vocabulary_size
from jaxdecode.ops.cutoff import find_cutoff, scaled_logits
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import AxisName


@suggests_keywords
def filter_logits(
    logits: ArrayLike,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> jax.Array:
    """The logits that `sample` draws from, with -inf for the tokens that are filtered out.

    The others become `(logits - max) / temperature`.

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
    check = OpChecks("filter_logits")
    logits = check.logits("logits", logits)
    backend = Backend.resolve(check, implementation, logits, axis_name)
    settings = check_sampling(check, vocabulary_size(backend, logits), sampling)
    return filter_rows(logits, settings, backend=backend)


def _filter_rows(logits: jax.Array, settings: SamplingSettings, *, backend: Backend) -> jax.Array:
    cutoff = find_cutoff(logits, settings, backend=backend)
    return scaled_logits(cutoff, settings, logits, backend.vocabulary.ids(logits.shape[-1])[None])


filter_rows = Op(
    "filter_logits",
    "logits[V] settings[]",
    _filter_rows,
    sharded=_filter_rows,
    keeps_vocabulary=True,
    shares=True,
)
