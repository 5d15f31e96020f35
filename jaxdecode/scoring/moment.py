"""A row's cut together with its moment, which is the one more sum that an entropy needs.

The moment is the sum, over the survivors, of each weight times its logarithm. An accelerator finds
it in a second pass. On a CPU that pass takes several times as long as the cut, so the native call
finds both while the row is in the cache, and skips the groups that are cut.
"""

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Path
from jaxdecode.core.op import Op
from jaxdecode.ops.cutoff import find_cutoff, weigh
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.sampler import Cutoff
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import WHOLE
from jaxdecode.xla import summary
from jaxdecode.xla.edits import edit


def takes_one_pass(backend: Backend) -> bool:
    return backend.path is Path.NATIVE and backend.vocabulary == WHOLE


def in_two_passes(
    logits: jax.Array, settings: SamplingSettings, backend: Backend, *, stores: bool
) -> tuple[Cutoff, jax.Array]:
    """Of `logits[rows, V]`. XLA drops the second pass if nothing reads the moment."""
    cutoff, vocabulary = find_cutoff(logits, settings, backend=backend), backend.vocabulary
    ids = vocabulary.ids(logits.shape[-1])
    if stores:
        weights, scaled = weigh(cutoff, settings, logits, ids[None])
        return cutoff, vocabulary.sum((weights * scaled).sum(1))
    # Pad the logits to whole groups. To pad the terms of the sum is several times as slow on a CPU.
    logits, ids = (summary.in_groups(x, blank=b) for x, b in ((logits, -jnp.inf), (ids, -1)))
    weights, scaled = weigh(cutoff, settings, logits, ids[None])
    return cutoff, vocabulary.sum(summary.row_sum(weights * scaled))


def _exported(
    logits: jax.Array, settings: SamplingSettings, bans: jax.Array | None
) -> tuple[Cutoff, jax.Array]:
    logits = edit(logits, Edits(banned_ids=bans), Penalties())
    return in_two_passes(logits, settings, Backend(Path.XLA), stores=False)


in_one_pass = Op(
    "cutoff_and_moment",
    "logits[V] settings[] bans[K]",
    _exported,
    shares=True,
    native="jaxdecode.native.ops:cutoff_and_moment",
)
