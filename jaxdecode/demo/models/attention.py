"""Causal attention of packed tokens over a KV cache with a row per slot.

Gathering each token's slot would read the cache once per token. Instead the last token of every
slot goes through one batched attention, which serves all decoding, and prefill chunks go through a
loop over tiles of their tokens, which runs only as often as there are tiles.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.demo.models.layers import contract

_TILE = 32  # Tokens: enough to fill a matmul, and little is wasted on a short chunk.


class LayerCache(NamedTuple):
    keys: jax.Array  # [slots, kv_heads, max_len, head_dim]
    values: jax.Array


class Chunks(NamedTuple):
    """Where the prefill chunks lie in a step's rows."""

    last_rows: jax.Array  # [slots]; 0 for a slot without tokens
    tile_starts: jax.Array  # [T]; the first `tile_count` are in use
    tile_count: jax.Array


class Layout(NamedTuple):
    """Whose tokens a step's rows hold."""

    slots: jax.Array  # [T]; -1 in unused rows
    positions: jax.Array  # [T]
    chunks: Chunks | None  # None when row i is the only token of slot i.


def packed_layout(slots: jax.Array, positions: jax.Array, seq_lens: jax.Array) -> Layout:
    """The layout of rows that hold `seq_lens[i]` tokens of each slot i, in order of slot."""
    ends = jnp.cumsum(seq_lens)
    owner = jnp.maximum(slots, 0)
    index_in_chunk = jnp.arange(slots.size) - (ends - seq_lens)[owner]
    starts_tile = (slots >= 0) & (seq_lens[owner] > 1) & (index_in_chunk % _TILE == 0)
    (tile_starts,) = jnp.nonzero(starts_tile, size=slots.size)
    chunks = Chunks(jnp.maximum(ends - 1, 0), tile_starts, starts_tile.sum())
    return Layout(slots, positions, chunks)


def write(cache: LayerCache, layout: Layout, keys: jax.Array, values: jax.Array) -> LayerCache:
    """Stores `keys` and `values`, both `[T, kv_heads, head_dim]`."""
    num_slots, kv_heads = cache.keys.shape[:2]
    slots = jnp.where(layout.slots < 0, num_slots, layout.slots)
    index = (slots[:, None], jnp.arange(kv_heads), layout.positions[:, None])

    # A masked value is still multiplied by 0, so a NaN would outlive its request. A masked key is
    # discarded, so the key carries the NaN instead.
    values = values.astype(cache.values.dtype)
    finite = jnp.isfinite(values)
    keys = jnp.where(finite, keys, jnp.nan).astype(cache.keys.dtype)
    return LayerCache(
        cache.keys.at[index].set(keys, mode="drop"),
        cache.values.at[index].set(jnp.where(finite, values, 0), mode="drop"),
    )


def attend(cache: LayerCache, layout: Layout, queries: jax.Array) -> jax.Array:
    """Attention of `queries[T, kv_heads, group, head_dim]`, each over its own slot's past."""
    slots, positions, chunks = layout
    if chunks is None:
        return _attend_per_slot(cache, queries, positions)

    last = _attend_per_slot(cache, queries[chunks.last_rows], positions[chunks.last_rows])
    tile = min(_TILE, slots.size)

    def attend_tile(i: jax.Array, out: jax.Array) -> jax.Array:
        slot = slots[chunks.tile_starts[i]]
        start = jnp.minimum(chunks.tile_starts[i], slots.size - tile)

        def rows(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, start, tile)

        result = _attend(cache.keys[slot], cache.values[slot], rows(queries), rows(positions))
        result = jnp.where((rows(slots) == slot)[:, None, None, None], result, rows(out))
        return jax.lax.dynamic_update_slice_in_dim(out, result, start, 0)

    return jax.lax.fori_loop(0, chunks.tile_count, attend_tile, last[jnp.maximum(slots, 0)])


def _attend_per_slot(cache: LayerCache, queries: jax.Array, positions: jax.Array) -> jax.Array:
    return jax.vmap(_attend)(*cache, queries[:, None], positions[:, None])[:, 0]


def _attend(
    keys: jax.Array, values: jax.Array, queries: jax.Array, positions: jax.Array
) -> jax.Array:
    """Some tokens of one slot, over that slot's cache."""
    scores = contract("thgd,hld->htgl", queries * queries.shape[-1] ** -0.5, keys)
    visible = jnp.arange(keys.shape[1])[None, None] <= positions[:, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return contract("htgl,hld->htgd", weights, values).swapaxes(0, 1)
