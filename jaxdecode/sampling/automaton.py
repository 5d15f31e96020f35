"""How an automaton is stored: three int32 arrays, with an entry for each state or edge.

The edges of a state lie together, in order of token. Every state but the start has an edge that
leads to it, so there is at most one more state than there are edges.

    offsets[state]   2 * its first edge, plus 1 if it accepts. The next state's gives its last edge
    labels[edge]     4 * its token, plus the `Edges` that it is among
    targets[edge]    the state that it leads to

In a trie, edge e leads to state e + 1. That frees `targets[e]` to hold -1 minus the place of the
sequence that ends there.

A dense state has an edge for an eighth of the tokens or more. In place of its labels it has four
runs of V / 32 words, which take no more room: a bitmask for each kind of `Edges`, and then the
number of edges before each word. So a step in a dense state copies a mask, whatever its edges.
"""

import enum
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdecode.sampling.edits import WORD
from jaxdecode.sampling.ranking import cdiv

A = TypeVar("A", jax.Array, np.ndarray)

FLAG_BITS = 2
MAX_VOCAB = 2 ** (31 - FLAG_BITS)
MAX_CAPACITY = 2**30 - 2
SPARE = 2  # Entries beyond the capacity: the start, and the end of the last state's edges.
RANKS = 3  # The run of a dense state that counts its edges.

FREE = -1  # The state of a row that has no automaton. It allows every token.
DEAD = -2  # The state after a token that was not allowed. It allows none.


class Edges(enum.IntEnum):
    """Kinds of edge. Each is a flag in a label, and the number of a dense state's run."""

    ALL = 0
    TO_ACCEPTING = 1
    TO_MORE = 2  # To a state that has edges.


class Tables(NamedTuple, Generic[A]):
    offsets: A  # [capacity + SPARE]
    labels: A  # [capacity + SPARE]
    targets: A  # [capacity + SPARE]
    starts: A  # [automata], for each of a stack.


class Place(NamedTuple):
    """Where each row stands."""

    state: jax.Array
    is_leaf: jax.Array  # int32: 1 if it accepts and has no edges, and else 0.

    def ends(self, eos_ids: jax.Array) -> jax.Array:
        """Whether the output ends here by itself, which only one with no EOS ids does."""
        return (self.is_leaf == 1) & (eos_ids < 0).all(-1)


def mask_words(vocab_size: int) -> int:
    return cdiv(vocab_size, WORD)


def dense_from(vocab_size: int) -> int:
    """The fewest edges of a dense state."""
    return (RANKS + 1) * mask_words(vocab_size)
