"""The format of `kept`, which users store: never change what a row of it means.

A row that fits lists its survivors' ids, and then -1. One that overflows has only negative entries:

    first    -2**31 + 2 * (survivors - 1), plus 1 if the trainer must mask its logits
    others   -2 - id for each of the best bans that outrank a survivor, and then -1

Small negative numbers, which people pad with, stand for more survivors than any row has.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.sampling.ranking import INT_MIN


class Overflow(NamedTuple):
    """What rows of `kept` say when they list no survivor."""

    survivors: jax.Array  # [rows]. 0 stands for the whole vocabulary.
    needs_mask: jax.Array  # [rows]. Whether bans that matter were left out of the list.
    bans: jax.Array  # [rows, K], padded with -1. The first place holds none.

    @classmethod
    def read(cls, kept: jax.Array, size: int) -> "Overflow":
        """From any integers, for a vocabulary of `size`."""
        first = kept[:, :1].sum(1, jnp.int32)  # K may be 0.
        survivors = (first >> 1) - (INT_MIN >> 1) + 1
        valid = (first < 0) & (survivors > 1) & (survivors <= size)
        later = jnp.arange(kept.shape[1])[None] > 0
        bans = jnp.where(valid[:, None] & later & (kept < -1), -2 - kept, -1)
        return cls(jnp.where(valid, survivors, 0), valid & (first & 1 == 1), bans)

    def written(self) -> jax.Array:
        first = overflow_mark(self.survivors) + self.needs_mask.astype(jnp.int32)
        return (-2 - self.bans).at[:, 0].set(first)


def overflow_mark(survivors: jax.Array) -> jax.Array:
    """The first entry of a row that overflowed, and that needs no mask."""
    return 2 * (survivors - 1) + INT_MIN
