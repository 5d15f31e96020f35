"""Changes to logits before a draw: penalties, biases and grammar masks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.bitmask import PACKED, check_packed
from jaxdecode.core.checks import ArrayLike, Checks, OpChecks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_penalties, suggests_keywords
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.xla.edits import edit


@suggests_keywords
def apply_penalties(
    logits: ArrayLike,
    prompt_tokens: ArrayLike,
    output_tokens: ArrayLike,
    *,
    repetition: ArrayLike | None = 1.0,
    frequency: ArrayLike | None = 0.0,
    presence: ArrayLike | None = 0.0,
) -> jax.Array:
    """Makes the tokens of a row's history less likely.

    The three penalties apply in the order below. Ids outside `[0, V)`, like the padding -1, are
    ignored. The working memory is a few words for each token of the history, and for a long history
    at most one more for each logit. A penalty that is None, or a Python number that turns it off,
    adds nothing to the compiled program.

    Args:
        logits: float[..., V].
        prompt_tokens: int[..., P]. Only `repetition` sees these.
        output_tokens: int[..., N], the tokens generated so far.
        repetition: Per row, above 0. Divides a positive logit and multiplies a negative one, once
            for each distinct id in the prompt or the output.
        frequency: Per row. Subtracted once for each time that an id is in the output.
        presence: Per row. Subtracted once from each id in the output.

    Returns:
        float32[..., V], since 16 bits would round a small penalty away. A row whose traced
        parameters are out of range is NaN.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.apply_penalties([2, -2, 1, 1], [], [0, 0, 1], repetition=2.0).tolist()
        [1.0, -4.0, 1.0, 1.0]
    """
    check = OpChecks("apply_penalties")
    logits = check.logits("logits", logits)
    history = Edits(
        prompt_tokens=check.ints("prompt_tokens", prompt_tokens, "... P"),
        output_tokens=check.ints("output_tokens", output_tokens, "... N"),
    )
    penalties = check_penalties(
        check, repetition=repetition, frequency=frequency, presence=presence
    )
    return _apply_penalties(logits, needed_edits(history, penalties), penalties)


def apply_logit_bias(logits: ArrayLike, token_ids: ArrayLike, bias: ArrayLike) -> jax.Array:
    """Adds a bias to the logits of some tokens.

    Args:
        logits: float[..., V].
        token_ids: int[..., M]. Ids outside `[0, V)`, like the padding -1, are ignored. An id that
            is listed twice gets both biases, summed in the same order on every run.
        bias: float[..., M], or a scalar for all. A bias of -inf bans its token.

    Returns:
        float32[..., V].

    Example:
        >>> import jaxdecode
        >>> jaxdecode.apply_logit_bias([0, 0, 0], [2, 0, -1], [1.5, float("-inf"), 9]).tolist()
        [-inf, 0.0, 1.5]
    """
    check = OpChecks("apply_logit_bias")
    logits = check.logits("logits", logits)
    biases = Edits(None, *check_bias(check, "token_ids", token_ids, bias))
    return _apply_logit_bias(logits, needed_edits(biases, Penalties()), Penalties())


def apply_token_mask(logits: ArrayLike, bitmask: ArrayLike) -> jax.Array:
    """Bans the tokens that a bitmask does not allow, as for grammar-constrained decoding.

    Args:
        logits: float[..., V].
        bitmask: int32 or uint32 [..., W], as XGrammar and llguidance make it: bit `id % 32` of word
            `id // 32` allows `id`. Ids past the last word are banned, and spare words are ignored.
            A mask with a 0 or a 1 for each token is refused.

    Returns:
        The logits, in their own dtype, with -inf for each token whose bit is clear.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.apply_token_mask([1, 2, 3], [0b101]).tolist()
        [1.0, -inf, 3.0]
    """
    check = OpChecks("apply_token_mask")
    logits = check.logits("logits", logits)
    return _apply_token_mask(
        logits, Edits(check_bitmask(check, bitmask, logits.shape[-1])), Penalties()
    )


def check_bias(check: Checks, name: str, ids: ArrayLike, bias: Any) -> tuple[jax.Array, jax.Array]:
    """The ids, which the op calls `name`, and a bias for each."""
    ids = check.ints(name, ids, "... M")
    if not jnp.isscalar(bias):
        return ids, check.floats("bias", bias, "... M")
    return ids, check.floats("bias", [bias], "1")


def check_optional_bias(
    check: Checks, bias_ids: ArrayLike | None, bias: ArrayLike | None
) -> tuple[jax.Array, jax.Array] | tuple[None, None]:
    """`check_bias`, for a call in which the two may be left out together."""
    if (bias_ids is None) != (bias is None):
        raise check.error("bias_ids and bias", "only one", "given together, as two lists")
    return (None, None) if bias_ids is None else check_bias(check, "bias_ids", bias_ids, bias)


def check_bitmask(check: Checks, bitmask: ArrayLike, size: int) -> jax.Array:
    # `check.ints` would saturate a word whose top bit is set.
    words = check.array("bitmask", bitmask, "... W")
    if not words.shape[-1]:
        return check.ints("bitmask", [0], "1")
    if not jnp.issubdtype(words.dtype, np.integer) or words.dtype.itemsize < 4:
        raise check.type_error("bitmask", f"dtype {words.dtype}", PACKED)
    check_packed(check, "bitmask", words, size)
    return words if words.dtype.itemsize == 4 else words.astype(jnp.uint32)


def needed_edits(edits: Edits, penalties: Penalties) -> Edits:
    """Drops the lists that are empty, and the histories that no penalty reads."""
    if penalties.repetition is None:
        edits = dataclasses.replace(edits, prompt_tokens=None)
    if not jax.tree.leaves(penalties):
        edits = dataclasses.replace(edits, output_tokens=None)
    edits = jax.tree.map(lambda x: x if x.shape[-1] else None, edits)
    return dataclasses.replace(edits, bias=None) if edits.bias_ids is None else edits


def masked(logits: jax.Array, bitmask: jax.Array | None) -> jax.Array:
    """`apply_token_mask` of checked arguments, on a vocabulary that may be split."""
    return logits if bitmask is None else edit_rows(logits, Edits(bitmask), Penalties())


def _widened(*operands: Any) -> jax.Array:
    return edit(*operands).astype(jnp.float32)


_OPERANDS = "logits[V] edits[ids] penalties[]"
_apply_penalties = Op("apply_penalties", _OPERANDS, _widened)
_apply_logit_bias = Op("apply_logit_bias", _OPERANDS, _widened)
_apply_token_mask = Op("apply_token_mask", _OPERANDS, edit)
edit_rows = Op("edit", _OPERANDS, edit, sharded=edit, keeps_vocabulary=True)
