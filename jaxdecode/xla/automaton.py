"""Walks an automaton in plain JAX. A table is `[rows, entries]`, or has one row for all."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.automaton import (
    DEAD,
    FLAG_BITS,
    FREE,
    RANKS,
    Place,
    Tables,
    dense_from,
    mask_words,
)
from jaxdecode.sampling.edits import first_ids
from jaxdecode.sampling.split import WHOLE, vary
from jaxdecode.sampling.transforms import any_row

# A turn of the loop sets this many edges' bits for each row, and at least `_LEAST_EDGES` in all.
_EDGES_PER_ROW, _LEAST_EDGES = 4, 128


class _State(NamedTuple):
    first: jax.Array  # Its first edge.
    degree: jax.Array  # 0 if it is `FREE` or `DEAD`.
    accepts: jax.Array

    @classmethod
    def of(cls, tables: Tables, states: jax.Array) -> "_State":
        real = (states >= 0) & (states < tables.offsets.shape[1] - 1)
        own, following = _read(tables.offsets, states), _read(tables.offsets, states + 1)
        degree = jnp.where(real, (following >> 1) - (own >> 1), 0)
        return cls(own >> 1, degree, real & (own & 1 == 1))


def _read(table: jax.Array, places: jax.Array, rows: jax.Array | None = None) -> jax.Array:
    """`rows` has the row of each of the `places`, which by default is its first index."""
    if len(table) == 1:
        return table[0].at[places].get(mode="clip", wrap_negative_indices=False)
    rows = lax.broadcasted_iota(jnp.int32, places.shape, 0) if rows is None else rows
    return table.at[rows, places].get(mode="clip", wrap_negative_indices=False)


def start(index: jax.Array, starts: jax.Array) -> jax.Array:
    known = (index >= 0) & (index < starts.shape[1])
    return jnp.where(known, _read(starts, index), jnp.where(index == -1, jnp.int32(FREE), DEAD))


def follow(states: jax.Array, tokens: jax.Array, tables: Tables, *, vocab_size: int) -> Place:
    """A token of -1 is padding, and leaves the state as it is."""
    tokens = jnp.broadcast_to(tokens, states.shape)
    first, degree, _ = _State.of(tables, states)
    # The last edge whose token is no higher, by bisection.
    rank = jnp.zeros_like(states)
    for power in reversed(range(min(dense_from(vocab_size), vocab_size).bit_length())):
        probe = rank | 1 << power
        fits = (probe < degree) & (_read(tables.labels, first + probe) >> FLAG_BITS <= tokens)
        rank = jnp.where(fits, probe, rank)
    found = _read(tables.labels, first + rank) >> FLAG_BITS == tokens

    is_dense, word, bit = degree >= dense_from(vocab_size), first + (tokens >> 5), tokens & 31
    mask = _read(tables.labels, word)
    before = _read(tables.labels, word + RANKS * mask_words(vocab_size))
    rank = jnp.where(is_dense, before + lax.population_count(mask & ~(-1 << bit)), rank)
    found = jnp.where(is_dense, mask >> bit & 1 == 1, found)

    found &= (degree > 0) & (tokens >= 0) & (tokens < vocab_size)
    target = _read(tables.targets, first + rank)
    target = jnp.where(found, jnp.where(target < 0, first + rank + 1, target), DEAD)
    states = jnp.where((states == FREE) | (tokens == -1), states, target)
    _, degree, accepts = _State.of(tables, states)
    return Place(states, jnp.int32(accepts & (degree == 0)))


def allowed(
    states: jax.Array,
    eos_ids: jax.Array,
    kind: jax.Array | None,
    tables: Tables,
    *,
    vocab_size: int,
) -> jax.Array:
    """The bitmask of the edges of a `kind`, with the EOS ids set only where the state accepts."""
    rows, width = len(states), mask_words(vocab_size)
    if not rows:
        return jnp.zeros((0, width), jnp.uint32)
    first, degree, accepts = _State.of(tables, states)
    kind = jnp.broadcast_to(jnp.int32(0) if kind is None else kind, rows)
    is_dense = degree >= dense_from(vocab_size)
    is_free, axes = states == FREE, WHOLE.row_axes(states)

    def copied() -> jax.Array:
        places = (first + kind * width)[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
        every = jnp.where(is_free[:, None], first_ids(vocab_size).view("int32")[None], 0)
        return jnp.where(is_dense[:, None], _read(tables.labels, places), every)

    def none() -> jax.Array:
        return vary(jnp.zeros((rows, width), jnp.int32), axes)

    words = lax.cond(any_row((is_dense | is_free).any()), copied, none)
    words = _with_edges(words, tables.labels, first, jnp.where(is_dense, 0, degree), kind)
    words = _with_ends(words, eos_ids, accepts | is_free, vocab_size)
    return lax.bitcast_convert_type(words, jnp.uint32)


def _with_edges(
    words: jax.Array, labels: jax.Array, first: jax.Array, degree: jax.Array, kind: jax.Array
) -> jax.Array:
    """The rows' edges are taken as one list, so a row that has many slows no other."""
    ends, block = degree.cumsum(dtype=jnp.int32), max(_EDGES_PER_ROW * len(words), _LEAST_EDGES)

    def set_bits(i: jax.Array, words: jax.Array) -> jax.Array:
        places = i * block + jnp.arange(block, dtype=jnp.int32)
        row = jnp.searchsorted(ends, places, side="right", method="scan_unrolled")
        label = _read(labels, places + (first + degree - ends)[row], row)
        token, bit = label >> FLAG_BITS, (label & kind[row] == kind[row]).astype(jnp.int32)
        return words.at[row, token >> 5].add(bit << (token & 31), mode="drop")

    return lax.fori_loop(0, (ends[-1] + block - 1) // block, set_bits, words)


def _with_ends(
    words: jax.Array, eos_ids: jax.Array, allowed: jax.Array, vocab_size: int
) -> jax.Array:
    """Sets the bits of each row's EOS ids to `allowed`, whether or not an edge bears them."""
    numbers, ends = jnp.arange(words.shape[1], dtype=jnp.int32)[None], jnp.zeros_like(words)
    for column in range(eos_ids.shape[1]):
        ids = eos_ids[:, column, None]
        ends |= jnp.where((ids >> 5 == numbers) & (ids < vocab_size), 1 << (ids & 31), 0)
    return jnp.where(allowed[:, None], words | ends, words & ~ends)


def look_up(
    tokens: jax.Array, states: jax.Array, eos_ids: jax.Array, tables: Tables, *, vocab_size: int
) -> jax.Array:
    def read_token(
        carry: tuple[jax.Array, jax.Array], token: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        states, ended = carry
        ended |= (token >= 0) & (token[:, None] == eos_ids).any(1)
        place = follow(states, jnp.where(ended, -1, token), tables, vocab_size=vocab_size)
        return (place.state, ended), None

    states = jnp.broadcast_to(states, len(tokens))
    (states, _), _ = lax.scan(read_token, (states, jnp.zeros_like(states, bool)), tokens.T)
    # The start of a trie never accepts, and a state of any other automaton has the place 0.
    own = _read(tables.targets, states - 1)
    is_start = (states[:, None] == tables.starts).any(1)
    place = jnp.where((own < 0) & ~is_start, -1 - own, 0)
    return jnp.where(_State.of(tables, states).accepts, place, -1)
