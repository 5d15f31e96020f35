"""Bans that depend on a row's history: repeated n-grams, and bad words.

Each is found as a list of ids, so its cost follows the history's length and not the vocabulary's.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.op import Op
from jaxdecode.ops.penalties import edit_rows, needed_edits
from jaxdecode.sampling.edits import Edits, Penalties

MAX_NGRAM = 128  # Each token of an n-gram may take a pass over the history.


def apply_no_repeat_ngram(logits: ArrayLike, tokens: ArrayLike, n: ArrayLike) -> jax.Array:
    """Bans each token that would complete an n-gram that `tokens` already holds.

    Args:
        logits: float[..., V].
        tokens: int[..., N], the prompt and the output so far. -1 is skipped wherever it stands.
        n: The length of an n-gram, for each row, up to 128. 0 is off, and 1 bans every id in
            `tokens`. A row with a traced `n` out of range is NaN.

    Returns:
        The logits, in their own dtype, with -inf for the banned tokens. NaN or +inf gives NaN.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.apply_no_repeat_ngram([0.0, 0.0, 0.0], [1, 2, 0, 1, -1], 2).tolist()
        [0.0, 0.0, -inf]
    """
    check = Checks("apply_no_repeat_ngram")
    logits, tokens = check.logits("logits", logits), check.ints("tokens", tokens, "... N")
    n = check.ints("n", n, low=0, high=MAX_NGRAM)
    return _spoil_rows(_ban(logits, _ngram_ends(tokens, n)), (n < 0) | (n > MAX_NGRAM))


def apply_bad_words(logits: ArrayLike, tokens: ArrayLike, words: ArrayLike) -> jax.Array:
    """Bans the last token of each word, if `tokens` ends in the rest of that word.

    Args:
        logits: float[..., V].
        tokens: int[..., N], the prompt and the output so far. -1 is skipped wherever it stands.
        words: int[..., W, L], ragged or padded with -1. A word of one token is always banned.

    Returns:
        The logits, in their own dtype, with -inf for the banned tokens. NaN or +inf gives NaN.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.apply_bad_words([0.0, 0.0, 0.0], [2, 1], [[0], [1, 2], [2, 1]]).tolist()
        [-inf, 0.0, -inf]
    """
    check = Checks("apply_bad_words")
    logits, tokens = check.logits("logits", logits), check.ints("tokens", tokens, "... N")
    return _ban(logits, _bad_word_ends(tokens, check.sequences("words", words, "... W L")))


def _ban(logits: jax.Array, ids: jax.Array) -> jax.Array:
    return edit_rows(logits, needed_edits(Edits(banned_ids=ids), Penalties()), Penalties())


def _as_nan(logits: jax.Array, bad: jax.Array, **_: object) -> jax.Array:
    return jnp.where(bad[:, None], jnp.nan, logits)


def newest_first(tokens: jax.Array) -> jax.Array:
    """Each row's tokens from its last to its first, without the padding, and then -1."""

    def one_row(row: jax.Array) -> jax.Array:
        places = jnp.where(row >= 0, jnp.cumsum(row >= 0, dtype=jnp.int32) - 1, len(row))
        return jnp.full_like(row, -1).at[places].set(row, mode="drop")

    # The padding gives an empty history something to index.
    return jax.vmap(one_row)(jnp.pad(tokens[:, ::-1], ((0, 0), (0, 1)), constant_values=-1))


def ngram_ends(history: jax.Array, n: jax.Array, newest: jax.Array | None = None) -> jax.Array:
    """The ids in `history[rows, H]` that came after what are now the newest `n - 1`, and else -1.

    Here and below, `history` is from `newest_first`, and other operands may have one row for all.
    `newest` has those tokens, if `history` is only an earlier part.
    """
    newest = history if newest is None else newest
    n = jnp.where(n <= MAX_NGRAM, n, 0)
    size = history.shape[1]
    padded = jnp.pad(history, ((0, 0), (0, size)), constant_values=-1)

    def undecided(distance: jax.Array, ids: jax.Array) -> jax.Array:
        return (ids >= 0) & (distance < n[:, None])

    def compare(distance: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        earlier = lax.dynamic_slice_in_dim(padded, distance, size, axis=1)
        wanted = lax.dynamic_slice_in_dim(newest, distance - 1, 1, axis=1)
        return distance + 1, jnp.where(undecided(distance, ids) & (earlier != wanted), -1, ids)

    # Only an id with `n - 1` before it can end an n-gram. The loop ends when none is left in doubt.
    room = (history >= 0).sum(1, jnp.int32)[:, None] - jnp.arange(size, dtype=jnp.int32)[None]
    start = jnp.int32(1), jnp.where((n[:, None] > 0) & (n[:, None] <= room), history, -1)
    return lax.while_loop(lambda c: undecided(*c).any(), lambda c: compare(*c), start)[1]


def bad_word_ends(history: jax.Array, words: jax.Array) -> jax.Array:
    """For each of `words[rows, W, L]`, its last id if the history ends in the rest, and else -1."""
    used = words >= 0
    ids_after = used.sum(-1, jnp.int32, keepdims=True) - used.cumsum(-1, jnp.int32)
    last = jnp.where(used & (ids_after == 0), words, -1).max(-1, initial=-1)
    # A word longer than the history meets the -1 at its end.
    places = jnp.broadcast_to(ids_after - 1, (len(history), *words.shape[1:]))
    said = jax.vmap(lambda row, places: row.at[places].get(mode="clip"))(history, places)
    return jnp.where(((said == words) | ~used | (ids_after == 0)).all(-1), last, -1)


_ngram_ends = Op(
    "no_repeat_ngram", (1, 0), lambda tokens, n: ngram_ends(newest_first(tokens), n), shares=True
)
_spoil_rows = Op("spoil_rows", (1, 0), _as_nan, sharded=_as_nan, keeps_vocabulary=True)
_bad_word_ends = Op(
    "bad_words", (1, 2), lambda tokens, w: bad_word_ends(newest_first(tokens), w), shares=True
)
