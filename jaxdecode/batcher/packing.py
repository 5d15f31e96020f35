"""What a batcher gives its model: the tokens of one step, packed into rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.batcher.slots import SlotProgress, Slots
from jaxdecode.ops.schedule import pack_tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedBatch:
    """The tokens of one step of a `Batcher`, as its model function receives them.

    Rows are in slot order, and each slot's rows are contiguous and ascending. `S` is `max_slots`.

    Attributes:
        tokens: int32[T], the ids to run, or 0 in an unused row.
        slots: int32[T], each row's slot, or -1 in an unused row, which must not reach the cache.
        positions: int32[T], each row's position in its request, or 0 in an unused row.
        seq_lens: int32[S], each slot's rows in this step.
        offsets: int32[S], each slot's first row.
        past_lens: int32[S], the tokens already in each slot's cache. Whatever the cache holds
            beyond them belongs to an earlier request or a rejected draft, and may be NaN. With
            `copy_fn`, a request may start with a past, and a free slot keeps its own.
        is_item: bool[T], the rows that belong to an item.
        item_rows: [T, width], the encoder's output in those rows. It is None without an encoder,
            and when `decode_only`.
        decode_only: Static. When True, `T` is `S` and row `i` belongs to slot `i` or is unused.
            When False, `T` is the token budget, or `S * (max_draft + 1)` in a step with drafts and
            no prefill, if that is fewer. A model need not tell these apart.
        data: The `data` of each slot's request, with a leading axis of `S`. A free slot has the
            batcher's default, or its last request's.
    """

    tokens: jax.Array
    slots: jax.Array
    positions: jax.Array
    seq_lens: jax.Array
    offsets: jax.Array
    past_lens: jax.Array
    is_item: jax.Array
    item_rows: jax.Array | None
    decode_only: bool = dataclasses.field(metadata={"static": True})
    data: Any = None


def pack(
    slots: Slots,
    progress: SlotProgress,
    seq_lens: jax.Array,
    rows: int | None,
    placeholder_id: int,
    item_rows: jax.Array | None,
) -> PackedBatch:
    """Each slot's next `seq_lens` tokens, in so many `rows`. None gives each slot its own row."""
    if rows is None:
        offsets = jnp.arange(seq_lens.size, dtype=jnp.int32)
        owners = jnp.where(seq_lens > 0, offsets, -1)
        positions = jnp.where(seq_lens > 0, progress.past_len, 0)
    else:
        offsets = seq_lens.cumsum(dtype=jnp.int32) - seq_lens
        owners, positions = pack_tokens(seq_lens, progress.past_len, rows)
    used, owner = owners >= 0, jnp.maximum(owners, 0)
    past_prompt = positions - slots.prompt_len[owner]
    new = progress.token_or_draft(owner, jnp.maximum(past_prompt, 0))
    tokens = jnp.where(past_prompt < 0, slots.prompt[owner, positions], new)
    return PackedBatch(
        tokens=jnp.where(used, tokens, 0),
        slots=owners,
        positions=positions,
        seq_lens=seq_lens,
        offsets=offsets,
        past_lens=progress.past_len,
        # A placeholder that the model itself produced is ordinary text.
        is_item=used & (past_prompt < 0) & (tokens == placeholder_id),
        item_rows=item_rows,
        decode_only=rows is None,
        data=slots.data,
    )
