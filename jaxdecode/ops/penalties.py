"""Changes to logits before a draw: penalties, biases and grammar masks."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import Penalties, check_penalties, suggests_keywords
from pallas_kernels.portable.fields import in_range

_WORD_BITS = 32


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
    ignored. The scratch is one int32 per logit, however long the history. A penalty that is None,
    or a Python number that turns it off, compiles to nothing.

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
    check = Checks("apply_penalties")
    return _apply_penalties(
        check.logits("logits", logits),
        check.ints("prompt_tokens", prompt_tokens, "... P"),
        check.ints("output_tokens", output_tokens, "... N"),
        check_penalties(check, repetition=repetition, frequency=frequency, presence=presence),
    )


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
    check = Checks("apply_logit_bias")
    logits = check.logits("logits", logits)
    token_ids = check.ints("token_ids", token_ids, "... M")
    if jnp.isscalar(bias):
        bias = check.floats("bias", [bias], "1")
    else:
        bias = check.floats("bias", bias, "... M")
    return _apply_logit_bias(logits, token_ids, bias)


def apply_token_mask(logits: ArrayLike, bitmask: ArrayLike) -> jax.Array:
    """Bans the tokens that a bitmask does not allow, as for grammar-constrained decoding.

    Args:
        logits: float[..., V].
        bitmask: int32 or uint32 [..., ceil(V / 32)], in XGrammar's layout: bit `id % 32` of word
            `id // 32` allows `id`.

    Returns:
        The logits, in their own dtype, with -inf for each token whose bit is clear.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.apply_token_mask([1, 2, 3], [0b101]).tolist()
        [1.0, -inf, 3.0]
    """
    check = Checks("apply_token_mask")
    logits = check.logits("logits", logits)
    check.sizes["ceil(V/32)"] = -(-check.sizes["V"] // _WORD_BITS)
    # `check.ints` would saturate a word whose top bit is set.
    bitmask = check.array("bitmask", bitmask, "... ceil(V/32)")
    if not jnp.issubdtype(bitmask.dtype, np.integer) or bitmask.dtype.itemsize < 4:
        raise check.type_error("bitmask", f"dtype {bitmask.dtype}", "int32 or uint32")
    return _apply_token_mask(logits, bitmask)


def _add_at(row: jax.Array, ids: jax.Array, amounts: jax.Array | int) -> jax.Array:
    """Adds to a row at `ids`, and ignores those outside it."""
    return row.at[ids].add(amounts, mode="drop", wrap_negative_indices=False)


def _penalize_row(
    logits: jax.Array, prompt_tokens: jax.Array, output_tokens: jax.Array, penalties: Penalties
) -> jax.Array:
    # One tally serves all three: bit 0 marks the prompt's ids, and the rest counts the output's.
    # Integers also add up the same in whatever order a GPU takes them.
    tally = jnp.zeros_like(logits, jnp.int32)
    if penalties.repetition is not None:
        tally = tally.at[prompt_tokens].max(1, mode="drop", wrap_negative_indices=False)
    tally = _add_at(tally, output_tokens, 2)
    count = (tally >> 1).astype(jnp.float32)

    x = logits.astype(jnp.float32)
    if penalties.repetition is not None:
        # An infinite logit stays out of the product, where its gradient would be NaN.
        seen = (tally > 0) & jnp.isfinite(x)
        y = jnp.where(seen, x, 0.0)
        x = jnp.where(seen, jnp.where(y > 0, y / penalties.repetition, y * penalties.repetition), x)
    if penalties.frequency is not None:
        x = jnp.where(count > 0, x - penalties.frequency * count, x)
    if penalties.presence is not None:
        x = jnp.where(count > 0, x - penalties.presence, x)
    return jnp.where(in_range(penalties), x, jnp.nan)


def _bias_row(logits: jax.Array, token_ids: jax.Array, bias: jax.Array) -> jax.Array:
    # A GPU would add the biases of a repeated id in any order. So total each run of equal ids
    # first, and let its last entry alone reach the logits.
    order = jnp.argsort(token_ids)
    ids, bias = token_ids[order], jnp.broadcast_to(bias, order.shape)[order].astype(jnp.float32)

    def add_within_run(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple:
        return right[0], right[1] + jnp.where(left[0] == right[0], left[1], 0)

    _, totals = jax.lax.associative_scan(add_within_run, (ids, bias))
    ends_run = ids != jnp.append(ids[1:], jnp.full_like(ids[:1], -1))
    return _add_at(logits.astype(jnp.float32), jnp.where(ends_run, ids, -1), totals)


def _mask_row(logits: jax.Array, bitmask: jax.Array) -> jax.Array:
    bits = bitmask[:, None] >> jnp.arange(_WORD_BITS, dtype=bitmask.dtype)[None] & 1
    return jnp.where(bits.reshape(-1)[: len(logits)] == 1, logits, -jnp.inf)


_apply_penalties = Op("apply_penalties", (1, 1, 1, 0), jax.vmap(_penalize_row))
_apply_logit_bias = Op("apply_logit_bias", (1, 1, 1), jax.vmap(_bias_row))
_apply_token_mask = Op("apply_token_mask", (1, 1), jax.vmap(_mask_row))
