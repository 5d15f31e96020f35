"""The checks that `generate` and beam search share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks


def check_prefill(check: Checks, logits: ArrayLike) -> jax.Array:
    """Checks `logits[B, V]`, and makes `B` the batch that row parameters broadcast to."""
    return check.logits("logits", check.logits("logits", logits, "B V"))


def check_eos_ids(check: Checks, eos_ids: ArrayLike) -> jax.Array:
    """One id, several, or several per row, as int32[..., E]."""
    last_id = check.sizes.get("V", np.inf) - 1
    ids = [eos_ids] if jnp.isscalar(eos_ids) else eos_ids
    return check.ints("eos_ids", ids, "... E", low=-1, high=last_id)
