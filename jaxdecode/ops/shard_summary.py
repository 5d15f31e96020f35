"""The summary of a vocabulary's shard, which is the one part of a split op that has a kernel."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend
from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from jaxdecode.xla import summary
from jaxdecode.xla.batch import Shard

T = TypeVar("T")


def of_shard(
    logits: jax.Array,
    scale: jax.Array | None = None,
    phase: jax.Array | None = None,
    *,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """Maxima and masses. A shard does its one pass over the logits here, and finishes in XLA."""
    return _of_shard(
        logits,
        jnp.float32(1) if scale is None else scale,
        jnp.int32(0) if phase is None else phase,
        shifted=phase is not None,
        backend=backend.local,
    )


def on_shards(xla: Callable[..., T]) -> Callable[..., T]:
    """One of the sampler's ops in XLA, as an `Op`'s `sharded`."""

    def sharded(*operands: Any, backend: Backend, **static: Any) -> T:
        kernel = functools.partial(of_shard, backend=backend) if backend.runs_kernels else None
        return xla(*operands, shard=Shard(backend.vocabulary, kernel), **static)

    return sharded


_of_shard = Op(
    "summarise",
    "logits[V] scale[] phase[]",
    summary.summarise,
    kernel="pallas_kernels.summary:of_shard",
    limit=too_wide,
)
