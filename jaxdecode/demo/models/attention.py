"""Causal attention of packed tokens over a KV cache with a row per slot.

Gathering each token's slot would read the cache once per token. Instead the last tokens of every
slot go through one batched attention, which serves all decoding and drafts, and prefill chunks go
through a loop over tiles of their tokens, which runs only as often as there are tiles.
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
    """Where each slot's tokens lie in a step's rows."""

    last_rows: jax.Array  # [slots, n], last first; other slots' rows make up the number
    tile_starts: jax.Array | None = None  # [T]; the first `tile_count` are in use
    tile_count: jax.Array | None = None


class Layout(NamedTuple):
    """Whose tokens a step's rows hold."""

    slots: jax.Array  # [T]; -1 in unused rows
    positions: jax.Array  # [T]
    chunks: Chunks | None  # None when row i is the only token of slot i.


def packed_layout(
    slots: jax.Array, positions: jax.Array, seq_lens: jax.Array, longest: int | None = None
) -> Layout:
    """The layout of rows that hold `seq_lens[i]` tokens of each slot i, in order of slot.

    If no slot has more than a few, `longest` spares the loop over tiles.
    """
    ends = jnp.cumsum(seq_lens)
    last_rows = jnp.maximum(ends[:, None] - 1 - jnp.arange(longest or 1)[None], 0)
    if longest:
        return Layout(slots, positions, Chunks(last_rows))
    owner = jnp.maximum(slots, 0)
    index_in_chunk = jnp.arange(slots.size) - (ends - seq_lens)[owner]
    starts_tile = (slots >= 0) & (seq_lens[owner] > 1) & (index_in_chunk % _TILE == 0)
    (tile_starts,) = jnp.nonzero(starts_tile, size=slots.size)
    return Layout(slots, positions, Chunks(last_rows, tile_starts, starts_tile.sum()))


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


def copy_slot(
    cache: list[LayerCache], source: jax.Array, target: jax.Array, length: jax.Array
) -> list[LayerCache]:
    """A batcher's `copy_fn`. What lies past `length` is never read, so it copies the whole slot."""
    return jax.tree.map(lambda x: x.at[target].set(x[source]), cache)


def attend(cache: LayerCache, layout: Layout, queries: jax.Array) -> jax.Array:
    """Attention of `queries[T, kv_heads, group, head_dim]`, each over its own slot's past."""
    slots, positions, chunks = layout
    if chunks is None:
        return jax.vmap(_attend)(*cache, queries[:, None], positions[:, None])[:, 0]

    last_rows, tile_starts, tile_count = chunks
    last = jax.vmap(_attend)(*cache, queries[last_rows], positions[last_rows])
    owner = jnp.maximum(slots, 0)
    from_last = jnp.clip(last_rows[owner, 0] - jnp.arange(slots.size), 0, last.shape[1] - 1)
    if tile_starts is None:
        return last[owner, from_last]

    tile = min(_TILE, slots.size)

    def attend_tile(i: jax.Array, out: jax.Array) -> jax.Array:
        slot = slots[tile_starts[i]]
        start = jnp.minimum(tile_starts[i], slots.size - tile)

        def rows(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, start, tile)

        result = _attend(cache.keys[slot], cache.values[slot], rows(queries), rows(positions))
        result = jnp.where((rows(slots) == slot)[:, None, None, None], result, rows(out))
        return jax.lax.dynamic_update_slice_in_dim(out, result, start, 0)

    return jax.lax.fori_loop(0, tile_count, attend_tile, last[owner, from_last])


def _attend(
    keys: jax.Array, values: jax.Array, queries: jax.Array, positions: jax.Array
) -> jax.Array:
    """Some tokens of one slot, over that slot's cache."""
    scores = contract("thgd,hld->htgl", queries * queries.shape[-1] ** -0.5, keys)
    visible = jnp.arange(keys.shape[1])[None, None] <= positions[:, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return contract("htgl,hld->htgd", weights, values).swapaxes(0, 1)
