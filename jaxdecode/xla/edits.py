"""Biases, penalties and bans in XLA: a pass over a row, and writes at the ids they touch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.edits import WORD, Edits, Penalties
from jaxdecode.sampling.fields import in_range
from jaxdecode.sampling.ranking import GROUP
from jaxdecode.sampling.split import WHOLE, VocabularySplit
from jaxdecode.sampling.transforms import differentiated_as

# A history is long if it has an id for every so many logits. From there on, a CPU takes less time
# for another pass over the row than for the scatters that it saves.
_LOGITS_PER_ID = 32
_FEW_IDS = 8  # To compare with this many, one by one, takes a CPU less time than a scatter.


def edit(
    logits: jax.Array, edits: Edits, penalties: Penalties, vocabulary: VocabularySplit = WHOLE
) -> jax.Array:
    """The edited `logits[rows, V]`: float32, unless there are only bans."""
    offset = vocabulary.offset(logits.shape[1])
    # XLA would turn a division by a constant into a product, which rounds differently.
    penalties = lax.optimization_barrier(penalties)

    def one_row(x: jax.Array, edits: Edits, penalties: Penalties) -> jax.Array:
        bias_ids = edits.bias_ids
        if edits.bitmask is not None and bias_ids is not None:  # A bias must not undo a ban.
            bias_ids = jnp.where(is_set(edits.bitmask, bias_ids), bias_ids, -1)
        if jax.tree.leaves(penalties):
            x = jnp.where(in_range(penalties), x.astype(jnp.float32), jnp.nan)
        if bias_ids is not None and edits.bias is not None:
            x = lax.platform_dependent(
                x.astype(jnp.float32),
                _local(bias_ids, offset),
                edits.bias,
                cpu=_add_totals_in_turn,
                default=lambda x, ids, bias: _add_at(x, *totalled(ids, bias)),
            )
        if edits.histories:
            long = sum(map(len, edits.histories)) * _LOGITS_PER_ID >= len(x)
            x = (_penalise_row if long else _penalise_few)(x, edits, penalties, offset)
        if edits.added_ids is not None and edits.added is not None:
            x = _add_at(x.astype(jnp.float32), _local(edits.added_ids, offset), edits.added)
        if edits.banned_ids is not None:
            x = _add_at(x, _local(edits.banned_ids, offset), -jnp.inf)
        return x

    if edits.bitmask is not None:  # It goes first, to share the one pass.
        logits = jnp.where(unpack(edits.bitmask, logits.shape[1], vocabulary), logits, -jnp.inf)
    # What the rows share stays one array, so that a long prompt is marked in one table.
    axes = jax.tree.map(lambda x: 0 if len(x) == len(logits) else None, (edits, penalties))
    lists = jax.tree.map(lambda x: x if len(x) == len(logits) else x[0], (edits, penalties))
    return jax.vmap(one_row, (0, *axes))(logits, *lists)


def marked(ids: jax.Array, size: int) -> jax.Array:
    """Booleans `[groups, 128]`, true at one row's `ids`, which are distinct or else negative."""
    words = jnp.zeros_like(ids, shape=-(-size // GROUP) * (GROUP // WORD))
    return group_bits(_add_at(words, ids >> 5, 1 << (ids & 31)).reshape(-1, GROUP // WORD))


def group_bits(words: jax.Array) -> jax.Array:
    """The int32 `[groups, 4]` words of a bitmask, as booleans `[groups, 128]`.

    It does not unpack them by a reshape, whose result a GPU would store.
    """
    lanes, word = jnp.arange(GROUP, dtype=jnp.int32)[None], words[:, :1]
    for i in range(1, GROUP // WORD):
        word = jnp.where(lanes >= i * WORD, words[:, i : i + 1], word)
    return word >> (lanes & 31) & 1 == 1


def _bits(bitmask: jax.Array) -> jax.Array:
    """One row's bitmask as booleans `[words, 32]`."""
    return bitmask[:, None] >> jnp.arange(WORD, dtype=bitmask.dtype)[None] & 1 == 1


def unpack(bitmask: jax.Array, width: int, vocabulary: VocabularySplit) -> jax.Array:
    """Each row's bitmask at this shard's `width` ids. Those past its last word are False.

    It takes all rows at once, since `vmap` would make gathers of its slices, and a TPU loops.
    """
    offset = vocabulary.offset(width)
    count = -(-width // WORD) + (vocabulary.shards > 1)  # A shard may start inside a word.
    needed = width * (vocabulary.shards - 1) // WORD + count
    words = jnp.pad(bitmask, ((0, 0), (0, max(needed - bitmask.shape[1], 0))))
    words = lax.dynamic_slice_in_dim(words, offset // WORD, count, axis=1)
    allowed = jax.vmap(_bits)(words).reshape(len(words), count * WORD)
    return lax.dynamic_slice_in_dim(allowed, offset % WORD, width, axis=1)


def is_set(bitmask: jax.Array, ids: jax.Array) -> jax.Array:
    """Whether one row's bitmask allows each of `ids`."""
    return _get(bitmask, ids >> 5) >> (ids & 31).astype(bitmask.dtype) & 1 == 1


def allows_only(bitmask: jax.Array, ids: jax.Array) -> jax.Array:
    """Whether one row's bitmask allows no token but a few `ids`, which may repeat or be -1."""
    is_repeat = jnp.tril(ids[:, None] == ids[None], -1).any(1)
    listed = (is_set(bitmask, ids) & ~is_repeat).sum(dtype=jnp.int32)
    return lax.population_count(bitmask).astype(jnp.int32).sum() == listed


def totalled(ids: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each id once, with its total. A GPU would add those of a repeated id in any order."""
    order = jnp.argsort(ids)
    ids, bias = ids[order], jnp.broadcast_to(bias, order.shape)[order].astype(jnp.float32)

    def add_within_run(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple:
        return right[0], right[1] + jnp.where(left[0] == right[0], left[1], 0)

    _, totals = lax.associative_scan(add_within_run, (ids, bias))
    ends_run = ids != jnp.append(ids[1:], jnp.full_like(ids[:1], -1))
    return jnp.where(ends_run, ids, -1), totals


def _add_totals_in_turn(x: jax.Array, ids: jax.Array, bias: jax.Array) -> jax.Array:
    """A CPU adds the biases of a repeated id in their order, so it needs no sort to total them."""
    bias = jnp.broadcast_to(bias.astype(jnp.float32), ids.shape)
    long = len(ids) * _LOGITS_PER_ID >= len(x)
    if len(ids) <= _FEW_IDS:
        places = jnp.arange(len(x), dtype=jnp.int32) if long else ids
        totals = jnp.full(places.shape, -0.0, jnp.float32)  # Which leaves even a zero as it is.
        for index, (one, amount) in enumerate(zip(ids, bias, strict=True)):
            totals += jnp.where(places == one, amount, -0.0)
            ids = jnp.where((ids == one) & (jnp.arange(len(ids)) > index), -1, ids)  # A repeat.
        return x + totals if long else _add_at(x, ids, totals)
    if long:
        # Without the barrier, XLA would add each bias straight to its logit, which rounds twice.
        return x + lax.optimization_barrier(_add_at(jnp.full_like(x, -0.0), ids, bias))
    holding_totals = _add_at(_set_at(x, ids, 0.0), ids, bias)
    return _set_at(holding_totals, ids, _get(x, ids) + _get(holding_totals, ids))


def _penalise_row(
    x: jax.Array, edits: Edits, penalties: Penalties, offset: jax.Array | int
) -> jax.Array:
    """For a long history: counts it in a table as wide as the row."""
    # 0.5 means in the prompt, and the whole part counts the output.
    # In float32, a CPU can keep the table in the result's buffer.
    table = jnp.zeros(x.shape, x.dtype)
    if edits.prompt_tokens is not None:
        table = _set_at(table, _local(edits.prompt_tokens, offset), 0.5)
    if edits.output_tokens is not None:
        table = _add_at(table, _local(edits.output_tokens, offset), 1.0)
    seen = table > 0  # Any other logit stays out, or its overflow would spoil a gradient.
    return jnp.where(seen, penalties.apply(jnp.where(seen, x, 0.0), jnp.floor(table)), x)


def _penalise_few(*operands: Any) -> jax.Array:
    # JAX differentiates a write to repeated ids through several tables as wide as the row.
    return differentiated_as(_penalise_row, _penalise_ids(*lax.stop_gradient(operands)), *operands)


def _penalise_ids(
    x: jax.Array, edits: Edits, penalties: Penalties, offset: jax.Array | int
) -> jax.Array:
    """For a short history: rewrites its ids, and reads no others."""
    ids = _local(jnp.concatenate(edits.histories), offset)
    before, counts = _get(x, ids), jnp.zeros_like(ids, x.dtype)
    counted = penalties.frequency is not None or penalties.presence is not None
    if counted and edits.output_tokens is not None:
        # The row itself holds the counts for a moment, so the barrier makes XLA read it first.
        # Whole numbers add up the same in whatever order a GPU takes them.
        x, before = lax.optimization_barrier((x, before))
        x = _add_at(_set_at(x, ids, 0.0), _local(edits.output_tokens, offset), 1.0)
        counts = _get(x, ids)
    # An id that is listed twice is given the same value twice.
    return _set_at(x, ids, penalties.apply(before, counts))


def _local(ids: jax.Array, offset: jax.Array | int) -> jax.Array:
    return jnp.maximum(ids, -1) - offset


def _get(row: jax.Array, ids: jax.Array) -> jax.Array:
    return row.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _add_at(row: jax.Array, ids: jax.Array, amounts: jax.Array | float) -> jax.Array:
    return row.at[ids].add(amounts, mode="drop", wrap_negative_indices=False)


def _set_at(row: jax.Array, ids: jax.Array, values: jax.Array | float) -> jax.Array:
    return row.at[ids].set(values, mode="drop", wrap_negative_indices=False)
