"""The two passes that `verify_draft` makes over a draft's probabilities.

On a CPU, XLA takes several times as long for each as for a whole `sample`, so both are native.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Path
from jaxdecode.core.op import Op
from jaxdecode.ops.cutoff import scaled_logits
from jaxdecode.ops.sample import sample_rows
from jaxdecode.sampling import noise
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings

# A logit this far under the logarithm of any float32 has no weight beside it. passes.cc has it too.
_NEGLIGIBLE = -200.0


def at(x: jax.Array, position: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, i: row[i])(x, position)


def draw_residual(*operands: Any, backend: Backend) -> jax.Array:
    """Each row's token at its `position`: from `max(p - q, 0)` if it was `rejected`, or from `p`.

    It takes the operands of `_draw_residual`.
    """
    draw = _draw_natively if backend.path is Path.NATIVE else _draw_residual
    return draw(*operands, backend=backend)


def _draw_residual(
    logits: jax.Array,
    draft_probs: jax.Array,
    position: jax.Array,
    rejected: jax.Array,
    keys: noise.Key,
    cutoff: Cutoff,
    settings: SamplingSettings,
    *,
    backend: Backend,
) -> jax.Array:
    ids = jnp.arange(logits.shape[2], dtype=jnp.int32)[None]
    scaled = scaled_logits(cutoff, settings, at(logits, position), ids)
    p = jnp.exp(scaled) / cutoff.mass[:, None]
    q = jnp.where(rejected[:, None], at(draft_probs, position).astype(jnp.float32), 0.0)
    # Rounding, or a q that sums to over 1, may leave no residual. Then p is all that has weight.
    residual = jnp.where(p > q, jnp.log(p - q), scaled + _NEGLIGIBLE)
    return sample_rows(residual, keys, SamplingSettings(), backend=backend)


_draw_natively = Op(
    "draw_residual",
    "logits[n+1 V] draft_probs[n V] position[] rejected[] keys[words] cutoff[] settings[]",
    functools.partial(_draw_residual, backend=Backend(Path.XLA)),
    native="jaxdecode.native.ops:draw_residual",
)
are_probabilities = Op(
    "are_probabilities",
    "probs[V]",
    lambda probs: ((probs >= 0) & (probs < jnp.inf)).all(1),
    native="jaxdecode.native.ops:are_probabilities",
)
