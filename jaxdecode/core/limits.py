"""The shapes that the selection kernels cover."""

from typing import Any

import jax

from jaxdecode.sampling.edits import Edits
from jaxdecode.sampling.ranking import MAX_K, MAX_WIDTH

# The patch's bitmask and its prefix sums then fit in the least shared memory, an L4's.
_MAX_PATCHED_WIDTH = 9 * 2**15
_MAX_BIASES = 1024  # The patch compares them all with all.


def too_wide(x: jax.Array, *_: jax.Array, k: int = 1, **__: Any) -> str | None:
    """Why a kernel cannot select `k` from the rows of `x`, if it cannot."""
    if x.shape[-1] > MAX_WIDTH:
        return f"the kernel covers rows of up to {MAX_WIDTH} entries, not {x.shape[-1]}"
    if k > MAX_K:
        return f"the kernel covers k up to {MAX_K}, not {k}"
    return None


def too_many_edits(x: jax.Array, edits: Edits) -> bool:
    """Whether XLA must make the biases and penalties, before the kernels draw."""
    biases = 0 if edits.bias_ids is None else edits.bias_ids.shape[-1]
    return bool(edits.id_lists) and (x.shape[-1] > _MAX_PATCHED_WIDTH or biases > _MAX_BIASES)
