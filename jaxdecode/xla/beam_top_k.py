"""`beam_top_k` in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.beams import beam_offset, continuation
from jaxdecode.sampling.edits import WORD
from jaxdecode.sampling.ranking import ABSENT, GROUP, INF_ORDINAL, from_ordinal, to_ordinal
from jaxdecode.xla import selector, summary
from jaxdecode.xla.edits import group_bits


def beam_top_k(
    logits: jax.Array,
    beam_scores: jax.Array,
    bitmask: jax.Array | None = None,
    shifts: jax.Array | None = None,
    *,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, ...]:
    source = summary.in_groups(logits)
    groups = source.astype(jnp.float32)
    maxima = summary.maxima(groups)
    top, log_mass = maxima.max(-1), jnp.zeros_like(beam_scores)
    if normalize:
        shifts, log_mass = top, jnp.log(merge_masses(maxima, summary.masses(groups, maxima, 1.0)))
    elif shifts is None:
        shifts = jnp.zeros_like(beam_scores)
    offsets, bad = beam_offset(beam_scores, to_ordinal(top), log_mass)
    words = None
    if bitmask is not None:
        spare = (0, 0), (0, 0), (0, -bitmask.shape[2] % (GROUP // WORD))
        words = jnp.pad(bitmask, spare).view(jnp.int32).reshape(*maxima.shape, GROUP // WORD)
        allowed = group_bits(words.reshape(-1, GROUP // WORD)).reshape(source.shape)
        maxima = summary.maxima(jnp.where(allowed, source, -jnp.inf))

    def one(
        x: jax.Array,
        words: jax.Array | None,
        maxima: jax.Array,
        shifts: jax.Array,
        offsets: jax.Array,
    ) -> tuple[jax.Array, ...]:
        def to_ordinals(values: jax.Array, beams: jax.Array) -> jax.Array:
            return to_ordinal(continuation(values, shifts[beams], offsets[beams]))

        group_maxima = to_ordinal(continuation(maxima, shifts[:, None], offsets[:, None]))
        return selector.best_tokens(x, group_maxima, k, to_ordinals, words=words)

    ordinals, parents, tokens = jax.vmap(one)(source, words, maxima, shifts, offsets)
    return finish(ordinals, parents, tokens, bad.any(-1), k)


def merge_masses(maxima: jax.Array, masses: jax.Array) -> jax.Array:
    """Sums the masses of parts, each relative to its own maximum, relative to the best of them."""
    top = maxima.max(-1, keepdims=True)
    return (masses * jnp.exp(maxima - jnp.where(top == -jnp.inf, 0.0, top))).sum(-1)


def finish(
    ordinals: jax.Array, parents: jax.Array, tokens: jax.Array, bad: jax.Array, k: int
) -> tuple[jax.Array, ...]:
    """Cuts or pads ranked candidates to `k`, and marks the unfilled and the bad."""
    ordinals, parents, tokens = (
        lax.pad(x, jnp.int32(ABSENT), [(0, 0, 0), (0, k - x.shape[1], 0)])
        for x in (ordinals, parents, tokens)
    )
    filled = (ordinals > -INF_ORDINAL) & ~bad[:, None]
    scores = jnp.where(bad[:, None], jnp.nan, jnp.where(filled, from_ordinal(ordinals), -jnp.inf))
    return scores, jnp.where(filled, parents, -1), jnp.where(filled, tokens, -1)
