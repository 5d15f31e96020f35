"""Prompt lookup: a draft for speculative decoding that needs no second model."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.op import Op
from jaxdecode.ops.bans import newest_first

_MAX_NGRAM = 3
_UNROLLED = 8  # So that a usual `max_ngram` is one fused pass, and not a loop of launches.


def propose_draft(tokens: ArrayLike, *, max_draft: int, max_ngram: int = _MAX_NGRAM) -> jax.Array:
    """Drafts a row's next tokens by n-gram lookup in its own prompt and output.

    It finds the longest suffix, of up to `max_ngram` tokens, that also occurs earlier, and returns
    what followed its first occurrence.

    Args:
        tokens: int[..., N], the prompt and the output so far. -1 is skipped wherever it stands.
        max_draft: The most tokens to propose. Static.
        max_ngram: The longest suffix to look for, at least 1. Static.

    Returns:
        int32[..., max_draft], padded with -1. It is all -1 if the last token is new to its row.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.propose_draft([2, 7, 1, 2, 3, 1, 2, -1], max_draft=4).tolist()
        [3, 1, 2, -1]
    """
    check = Checks("propose_draft")
    return _propose_draft(
        check.ints("tokens", tokens, "... N"),
        max_draft=check.static_int("max_draft", max_draft),
        max_ngram=check.static_int("max_ngram", max_ngram, low=1),
    )


def draft_after(history: jax.Array, max_draft: int, max_ngram: int = _MAX_NGRAM) -> jax.Array:
    """`history` is a row of `newest_first`, so an occurrence at `i` ended `i` tokens ago."""
    size = len(history)
    longest, places = min(max_ngram, size), jnp.arange(size, dtype=jnp.int32)
    padded = jnp.pad(history, (0, longest), constant_values=-1)

    def extend(matched: jax.Array, length: jax.Array) -> tuple[jax.Array, None]:
        earlier = lax.dynamic_slice_in_dim(padded, length, size)
        same = (earlier == history[length]) & (earlier >= 0) & (places > 0)
        return matched + jnp.int32(same & (matched == length)), None

    matched, _ = lax.scan(extend, jnp.zeros_like(history), places[:longest], unroll=_UNROLLED)
    end = places.max(where=matched == jnp.maximum(matched.max(), 1), initial=0)
    following = history.at[end - 1 - jnp.arange(max_draft, dtype=jnp.int32)]
    return following.get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def _propose_rows(tokens: jax.Array, *, max_draft: int, max_ngram: int) -> jax.Array:
    return jax.vmap(lambda row: draft_after(newest_first(row), max_draft, max_ngram))(tokens)


_propose_draft = Op("propose_draft", "tokens[N]", _propose_rows)
