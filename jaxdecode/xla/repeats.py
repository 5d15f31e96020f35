"""Searches of one row's tokens. Their cost follows the history's length, not the vocabulary's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.transforms import any_row

LONGEST_REPEAT = 128  # Each token of a repeat may take a pass over the history.


class Repeats(NamedTuple):
    """Tokens of a history, each with how many of the tokens before it equal the newest ones."""

    ids: jax.Array  # [n], padded with -1. An id may come several times.
    lengths: jax.Array  # [n]

    def ending_ngrams(self, n: jax.Array) -> jax.Array:
        """The ids that would complete an n-gram for the second time, and else -1."""
        return jnp.where((n > 0) & (self.lengths >= n - 1), self.ids, -1)


def newest_first(tokens: jax.Array) -> jax.Array:
    """The tokens from the last to the first, without the padding, and then at least one -1."""
    tokens = jnp.pad(tokens[::-1], (0, 1), constant_values=-1)
    # A CPU scatters slowly, and an accelerator would wait for the host at the branch.
    return lax.platform_dependent(tokens, cpu=_shifted_or_gathered, default=_gathered)


def _shifted_or_gathered(tokens: jax.Array) -> jax.Array:
    """A history has padding at its ends alone, as a rule."""
    begins = (tokens >= 0) & (jnp.pad(tokens[:-1], (1, 0), constant_values=-1) < 0)

    def shifted(tokens: jax.Array) -> jax.Array:
        first = jnp.where(begins, jnp.arange(len(tokens), dtype=jnp.int32), 0).max()
        padded = jnp.pad(jnp.maximum(tokens, -1), (0, len(tokens)), constant_values=-1)
        return lax.dynamic_slice_in_dim(padded, first, len(tokens))

    return lax.cond(any_row(begins.sum(dtype=jnp.int32) > 1), _gathered, shifted, tokens)


def _gathered(tokens: jax.Array) -> jax.Array:
    places = jnp.where(tokens >= 0, jnp.cumsum(tokens >= 0, dtype=jnp.int32) - 1, len(tokens))
    return jnp.full_like(tokens, -1).at[places].set(tokens, mode="drop")


def repeats(history: jax.Array, newest: jax.Array, most: jax.Array) -> Repeats:
    """Counts up to `most`. Both arrays are newest first, and `history` may be an earlier part."""
    most = jnp.minimum(most, LONGEST_REPEAT)
    earlier = jnp.pad(history, (0, LONGEST_REPEAT + 1), constant_values=-1)
    newest = jnp.pad(newest[:LONGEST_REPEAT], (0, LONGEST_REPEAT), constant_values=-1)

    def compare(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        distance, lengths = state
        before = lax.dynamic_slice_in_dim(earlier, distance + 1, len(history))
        same = (before >= 0) & (before == lax.dynamic_index_in_dim(newest, distance))
        return distance + 1, lengths + (growing(distance, lengths) & same).astype(jnp.int32)

    def growing(distance: jax.Array, lengths: jax.Array) -> jax.Array:
        return (lengths == distance) & (distance < most)

    # Rows under `vmap` share the distance, so that each comparison reads a slice and not a gather.
    start = jnp.int32(0), jnp.where(history >= 0, 0 * most, -1)
    _, lengths = lax.while_loop(lambda state: any_row(growing(*state).any()), compare, start)
    return Repeats(history, lengths)


def bad_word_ends(newest: jax.Array, words: jax.Array) -> jax.Array:
    """For each of `words[W, L]`, its last id if the `newest` tokens are the rest, and else -1."""
    used = words >= 0
    ids_after = used.sum(-1, jnp.int32, keepdims=True) - used.cumsum(-1, jnp.int32)
    last = jnp.where(used & (ids_after == 0), words, -1).max(-1, initial=-1)
    # A word longer than the history meets the -1 at its end.
    said = newest.at[ids_after - 1].get(mode="clip")
    return jnp.where(((said == words) | ~used | (ids_after == 0)).all(-1), last, -1)
