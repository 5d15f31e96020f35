"""The shapes that the selection kernels cover."""

from typing import Any

import jax

from pallas_kernels.portable.ranking import MAX_K

# A block keeps the summary of its row in registers, 64 to a thread at this width.
_MAX_WIDTH = 2**20


def too_wide(x: jax.Array, *_: jax.Array, k: int = 1, **__: Any) -> str | None:
    """Why a kernel cannot select `k` from the rows of `x`, if it cannot."""
    if x.shape[-1] > _MAX_WIDTH:
        return f"the kernel covers rows of up to {_MAX_WIDTH} entries, not {x.shape[-1]}"
    if k > MAX_K:
        return f"the kernel covers k up to {MAX_K}, not {k}"
    return None
