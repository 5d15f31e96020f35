"""The score of a beam's continuation, shared by the backends."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdecode.sampling.edits import WORD
from jaxdecode.sampling.ranking import INF_ORDINAL, from_ordinal, to_ordinal


def beam_offset(
    beam_score: jax.Array, top: jax.Array, log_mass: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    """What a beam adds to its shifted logits (-inf if it has nothing to offer), and if it is bad.

    `top` is the ordinal of its best logit. The logits of a beam scored -inf do not matter.
    """
    live = ~(beam_score == -jnp.inf)
    bad = live & ((top >= INF_ORDINAL) | ~(beam_score < jnp.inf))
    return jnp.where(live & ~bad & (top > -INF_ORDINAL), beam_score - log_mass, -jnp.inf), bad


def continuation(logits: jax.Array, shift: jax.Array, offset: jax.Array) -> jax.Array:
    """Never decreases with the logit, so a group's best logit also has its best score."""
    score = (logits.astype(jnp.float32) - shift) + offset
    return jnp.where(score == score, score, -jnp.inf)


def from_stored_scores(
    top_k: Callable[..., tuple[jax.Array, ...]],
    log_masses: Callable[[jax.Array, jax.Array], jax.Array],
    logits: jax.Array,
    beam_scores: jax.Array,
    bitmask: jax.Array | None,
    shifts: jax.Array | None,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, ...]:
    """`beam_top_k` for short beams: XLA stores every score, and a backend's `top_k` selects.

    `log_masses(logits, maxima)` is the logarithm of each beam's mass.
    """
    (requests, _, width), x = logits.shape, logits.astype(jnp.float32)
    top, log_mass = to_ordinal(x).max(-1), jnp.zeros_like(beam_scores)
    if normalize:
        shifts = from_ordinal(top)
        log_mass = log_masses(x, shifts)
    elif shifts is None:
        shifts = jnp.zeros_like(beam_scores)
    offsets, bad = beam_offset(beam_scores, top, log_mass)
    scores = continuation(x, shifts[..., None], offsets[..., None])
    if bitmask is not None:
        bits = bitmask[..., None] >> jnp.arange(WORD, dtype=bitmask.dtype)[None, None, None] & 1
        scores = jnp.where(bits.reshape(*x.shape[:2], -1)[..., :width] == 1, scores, -jnp.inf)
    scores = scores.reshape(requests, -1)
    scores = jnp.pad(scores, ((0, 0), (0, max(k - scores.shape[1], 0))), constant_values=-jnp.inf)
    scores, ids = top_k(scores, k=k, flush=False)
    bad = bad.any(1, keepdims=True)
    places = (jnp.where((scores > -jnp.inf) & ~bad, part, -1) for part in jnp.divmod(ids, width))
    return jnp.where(bad, jnp.nan, scores), *places
