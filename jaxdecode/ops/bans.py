"""Bans that depend on a row's history: repeated n-grams, and bad words.

Each is found as a list of ids, so its cost follows the history's length and not the vocabulary's.
"""

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.op import Op, dispatch
from jaxdecode.ops.penalties import edit_rows, needed_edits
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.xla.repeats import LONGEST_REPEAT, bad_word_ends, newest_first, repeats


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
    check = OpChecks("apply_no_repeat_ngram")
    logits, tokens = check.logits("logits", logits), check.ints("tokens", tokens, "... N")
    return _ban_ngrams(logits, tokens, check.ints("n", n, low=0, high=LONGEST_REPEAT))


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
    check = OpChecks("apply_bad_words")
    logits, tokens = check.logits("logits", logits), check.ints("tokens", tokens, "... N")
    return _ban_words(logits, tokens, check.sequences("words", words, "... W L"))


@dispatch
def _ban_ngrams(logits: jax.Array, tokens: jax.Array, n: jax.Array) -> jax.Array:
    return _spoil_rows(_ban(logits, _ngram_ends(tokens, n)), (n < 0) | (n > LONGEST_REPEAT))


@dispatch
def _ban_words(logits: jax.Array, tokens: jax.Array, words: jax.Array) -> jax.Array:
    return _ban(logits, _bad_word_ends(tokens, words))


def _ban(logits: jax.Array, ids: jax.Array) -> jax.Array:
    return edit_rows(logits, needed_edits(Edits(banned_ids=ids), Penalties()), Penalties())


def _as_nan(logits: jax.Array, bad: jax.Array, **_: object) -> jax.Array:
    return jnp.where(bad[:, None], jnp.nan, logits)


def _ngram_ends_of_row(tokens: jax.Array, n: jax.Array) -> jax.Array:
    history = newest_first(tokens)
    return repeats(history, history, n - 1).ending_ngrams(n)


def _bad_word_ends_of_row(tokens: jax.Array, words: jax.Array) -> jax.Array:
    return bad_word_ends(newest_first(tokens), words)


_ngram_ends = Op("no_repeat_ngram", "tokens[N] n[]", jax.vmap(_ngram_ends_of_row))
_bad_word_ends = Op("bad_words", "tokens[N] words[W L]", jax.vmap(_bad_word_ends_of_row))
_spoil_rows = Op("spoil_rows", "logits[V] bad[]", _as_nan, sharded=_as_nan, keeps_vocabulary=True)
