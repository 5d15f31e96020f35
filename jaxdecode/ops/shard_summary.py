"""The summary of a vocabulary's shard, which is the one part of a split op that has a kernel."""

import jax
import jax.numpy as jnp

from jaxdecode.core.limits import too_wide
from jaxdecode.core.op import Op
from jaxdecode.xla import summary


def of_shard(
    logits: jax.Array,
    implementation: str,
    scale: jax.Array | None = None,
    phase: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Maxima and masses. A shard does its one pass over the logits here, and finishes in XLA."""
    return _of_shard(
        logits,
        jnp.float32(1) if scale is None else scale,
        jnp.int32(0) if phase is None else phase,
        shifted=phase is not None,
        implementation=implementation,
    )


def _summarise(
    logits: jax.Array, scale: jax.Array, phase: jax.Array, *, shifted: bool
) -> tuple[jax.Array, jax.Array]:
    groups = jax.vmap(summary.grouped)(logits, phase if shifted else None)
    top = summary.maxima(groups)
    return top, summary.masses(groups, top, scale[:, None, None])


_of_shard = Op("summarise", (1, 0, 0), _summarise, "pallas_kernels.summary:of_shard", too_wide)
