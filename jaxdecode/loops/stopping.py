"""When a row stops generating, and why."""

import enum

import jax
import jax.numpy as jnp


class Finish(enum.IntEnum):
    """Why a row stopped. Results hold these values as int32.

    Attributes:
        RUNNING: It has not stopped.
        EOS: Its last token is an end-of-sequence id.
        STOP: Its last tokens are one of its stop sequences.
        LENGTH: It reached its token limit.
        ERROR: Its logits or its parameters were bad, so no token could be drawn.

    Example:
        >>> import jaxdecode
        >>> jaxdecode.Finish(1).name
        'EOS'
    """

    RUNNING = 0
    EOS = 1
    STOP = 2
    LENGTH = 3
    ERROR = 4


def finish_reason(
    tokens: jax.Array,
    lengths: jax.Array,
    *,
    eos_ids: jax.Array,
    stop: jax.Array,
    limits: jax.Array,
    min_new_tokens: jax.Array | int = 0,
) -> jax.Array:
    """Whether the token just written finishes each row, as `Finish` values in int32[rows].

    The first that applies wins: ERROR, EOS, STOP, LENGTH. A limit therefore never hides a stop.

    Args:
        tokens: int32[rows, N], each row's output, with the newest at `lengths - 1`. A failed
            draw is written there as -1. Whatever lies beyond is never read.
        lengths: int32[rows], counting the newest token. A row of length 0 reports ERROR.
        eos_ids: int32[rows, E], padded with -1.
        stop: int32[rows, S, L], padded with -1 at either end. S or L may be 0.
        limits: int32[rows] or a scalar, the most tokens that a row may hold.
        min_new_tokens: A stop sequence counts only once the row is longer than this.
    """
    newest = _from_the_end(tokens, lengths, jnp.zeros_like(lengths))
    is_eos = (newest[:, None] == eos_ids).any(-1)
    is_stop = _ends_with_any(tokens, lengths, stop) & (lengths > min_new_tokens)
    reason = jnp.zeros_like(lengths)
    for applies, finish in (
        (lengths >= limits, Finish.LENGTH),
        (is_stop, Finish.STOP),
        (is_eos, Finish.EOS),
        (newest < 0, Finish.ERROR),
    ):
        reason = jnp.where(applies, finish.value, reason)
    return reason


def _ends_with_any(tokens: jax.Array, lengths: jax.Array, stop: jax.Array) -> jax.Array:
    used = stop >= 0
    ids_after = used.sum(-1, jnp.int32, keepdims=True) - used.cumsum(-1, jnp.int32)
    matches = _from_the_end(tokens, lengths, ids_after) == stop
    return ((matches | ~used).all(-1) & used.any(-1)).any(-1)


def _from_the_end(tokens: jax.Array, lengths: jax.Array, distance: jax.Array) -> jax.Array:
    """Each row's tokens `distance[rows, ...]` before its newest, or -1 before its first."""

    def one_row(row: jax.Array, length: jax.Array, distance: jax.Array) -> jax.Array:
        at = row.at[length - 1 - distance]
        return at.get(mode="fill", fill_value=-1, wrap_negative_indices=False)

    return jax.vmap(one_row)(tokens, lengths, distance)
