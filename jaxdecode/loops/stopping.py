"""When a row stops generating, and why."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.loops.text_stops import NO_END


class Finish(enum.IntEnum):
    """Why a row stopped. Results hold these values as int32.

    Attributes:
        RUNNING: It has not stopped.
        EOS: Its last token is an end-of-sequence id.
        STOP: It met one of its stops, a rule stopped it, or its automaton has ended.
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


class Stops(NamedTuple):
    """When each row stops."""

    eos_ids: jax.Array  # [rows, E], padded with -1.
    stop: jax.Array  # [rows, S, L], padded with -1 at either end.
    limits: jax.Array  # [rows], the most tokens that a row may hold.

    def reason(
        self,
        tokens: jax.Array,
        length: jax.Array,
        may_stop: jax.Array,
        must_stop: jax.Array,
        text_ends: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Whether the token just written finishes one row, as a `Finish`, and by which stop or -1.

        The first that applies wins: ERROR, EOS, STOP, LENGTH. A limit therefore never hides a stop.

        Args:
            tokens: int32[N], the output, with the newest at `length - 1`. A failed draw is written
                there as -1. Whatever lies beyond is never read.
            length: Counting the newest token.
            may_stop: Whether a stop sequence counts.
            must_stop: Whether a rule or the end of its automaton stops it.
            text_ends: int32[S], from `match_ends`. A sequence of ids ends at 0.
        """

        def from_the_end(distance: jax.Array | int) -> jax.Array:
            at = tokens.at[length - 1 - distance]
            return at.get(mode="fill", fill_value=-1, wrap_negative_indices=False)

        newest, used = from_the_end(0), self.stop >= 0
        ids_after = used.sum(-1, jnp.int32, keepdims=True) - used.cumsum(-1, jnp.int32)
        matches = ((from_the_end(ids_after) == self.stop) | ~used).all(-1) & used.any(-1)
        ends = jnp.where(matches, 0, NO_END if text_ends is None else text_ends)
        matched = may_stop & (ends < NO_END).any()
        reason = jnp.zeros_like(length)
        for applies, finish in (
            (length >= self.limits, Finish.LENGTH),
            (matched | must_stop, Finish.STOP),
            ((newest == self.eos_ids).any(), Finish.EOS),
            (newest < 0, Finish.ERROR),
        ):
            reason = jnp.where(applies, finish.value, reason)
        first = jnp.int32(ends.argmin()) if ends.size else -1
        return reason, jnp.where(matched & (reason == Finish.STOP.value), first, -1)
