"""Cutting one prompt of text and items (image tiles, groups of frames) into prefill chunks."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.op import Op
from jaxdecode.ops.chunk_rule import Items, cut, gather_items


class ItemStarts(NamedTuple):
    """The result of `locate_items`.

    Attributes:
        item_starts: int32[..., N], each item's first position. It is -1 for an item of length 0,
            and for every item of a prompt that is not `ok`.
        ok: bool[...], whether the items cover the placeholders exactly.
    """

    item_starts: jax.Array
    ok: jax.Array


class Chunks(NamedTuple):
    """The result of `split_fuse`. A prompt that is not `ok` has no chunks.

    Attributes:
        lens: int32[..., max_chunks], the tokens in each chunk, padded with 0.
        items: int32[..., max_chunks], how many items begin in each chunk.
        count: int32[...], the number of chunks.
        ok: bool[...], whether the prompt could be cut.
    """

    lens: jax.Array
    items: jax.Array
    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count.
    ok: jax.Array


def locate_items(
    input_ids: ArrayLike, item_lens: ArrayLike, *, placeholder_id: ArrayLike
) -> ItemStarts:
    """Finds where each item starts in a prompt.

    An item is a run of tokens that the model takes together, such as an image tile. The items take
    up the runs of `placeholder_id` in order, and may be adjacent.

    Args:
        input_ids: int[..., L], the prompt.
        item_lens: int[..., N], the tokens in each item. Items of length 0 are padding.
        placeholder_id: The id that stands for one token of an item.

    Returns:
        `(item_starts[..., N], ok[...])`. `ok` is False when the prompt has too many or too few
        placeholders, or when text interrupts an item.

    Example:
        >>> import jaxdecode
        >>> starts, ok = jaxdecode.locate_items([1, 9, 9, 9, 2, 9], [2, 1, 1], placeholder_id=9)
        >>> starts.tolist(), ok.tolist()
        ([1, 3, 5], True)
    """
    check = OpChecks("locate_items")
    input_ids = check.ints("input_ids", input_ids, "... L")
    item_lens = check.ints("item_lens", item_lens, "... N", low=0)
    placeholder_id = check.ints("placeholder_id", placeholder_id)
    return _locate_items(input_ids, item_lens, placeholder_id)


def split_fuse(
    seq_len: ArrayLike,
    item_starts: ArrayLike,
    item_lens: ArrayLike,
    *,
    budget: ArrayLike,
    max_chunks: int,
    policy: Literal["shrink", "extend", "split"] = "shrink",
) -> Chunks:
    """Cuts a prompt into prefill chunks of `budget` tokens, around its items.

    An item is a run of tokens that the model takes together, such as an image tile. The cost
    follows the number of chunks and items, not of tokens.

    Args:
        seq_len: int[...], the tokens in the prompt.
        item_starts: int[..., N], each item's first position, ascending, as from `locate_items`.
        item_lens: int[..., N], the tokens in each item. Items of length 0 are padding.
        budget: The tokens in a chunk, at least 1. It is traced, and may differ by row.
        max_chunks: The static length of the result.
        policy: What happens to a cut that falls strictly inside an item. `"shrink"` moves it back
            to the item's start, `"extend"` moves it on to the item's end, past the budget, and
            `"split"` leaves it.

    Returns:
        `(lens[..., max_chunks], items[..., max_chunks], count[...], ok[...])`. `ok` is False when
        `max_chunks` is too few, when items overlap, are out of order or leave the prompt, and
        when an item is longer than the budget under `"shrink"`.

    Example:
        >>> import jaxdecode
        >>> chunks = jaxdecode.split_fuse(9, [3], [4], budget=4, max_chunks=4)
        >>> chunks.lens.tolist(), chunks.items.tolist(), chunks.count.tolist()
        ([3, 4, 2, 0], [0, 1, 0, 0], 3)
    """
    check = OpChecks("split_fuse")
    item_starts = check.ints("item_starts", item_starts, "... N")
    item_lens = check.ints("item_lens", item_lens, "... N", low=0)
    seq_len = check.ints("seq_len", seq_len, low=0)
    budget = check.ints("budget", budget, low=1)
    max_chunks = check.static_int("max_chunks", max_chunks)
    check.choice("policy", policy, ("shrink", "extend", "split"))
    return _split_fuse(
        seq_len, item_starts, item_lens, budget, max_chunks=max_chunks, policy=policy
    )


@jax.vmap
def _locate(input_ids: jax.Array, lens: jax.Array, placeholder_id: jax.Array) -> ItemStarts:
    # The placeholders before each position, and after the last.
    before = jnp.cumulative_sum(input_ids == placeholder_id, dtype=jnp.int32, include_initial=True)
    taken = jnp.cumulative_sum(lens, dtype=jnp.int32, include_initial=True)
    starts = jnp.searchsorted(before, taken[:-1] + 1).astype(jnp.int32) - 1
    ends = jnp.searchsorted(before, taken[1:]).astype(jnp.int32)
    # An item is whole when it spans exactly its length, which also rules out a sum that wrapped.
    whole = (lens > 0) & (ends - starts == lens)
    ok = (whole | (lens == 0)).all() & (taken[-1] == before[-1])
    return ItemStarts(jnp.where(ok & whole, starts, -1), ok)


def _split(
    seq_len: jax.Array,
    item_starts: jax.Array,
    item_lens: jax.Array,
    budget: jax.Array,
    *,
    max_chunks: int,
    policy: str,
) -> Chunks:
    items, ok = jax.vmap(gather_items)(seq_len, item_starts, item_lens)
    ok &= budget >= 1
    if policy == "shrink":
        ok &= (item_lens <= budget[:, None]).all(1)
    next_cut = jax.vmap(functools.partial(cut, policy=policy))

    # The rows share one counter. A loop under vmap would copy all the cuts for each new one.
    def unfinished(carry: tuple[Any, jax.Array]) -> jax.Array:
        n, cuts = carry
        return (n < max_chunks) & (ok & (cuts[:, n] < seq_len)).any()

    def add_chunk(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        n, cuts = carry
        return n + 1, cuts.at[:, n + 1].set(next_cut(items, seq_len, cuts[:, n], budget))

    # Cuts that are never reached stay at the prompt's end, and so make empty chunks.
    cuts = jnp.where(jnp.arange(max_chunks + 1) == 0, 0, seq_len[:, None])
    _, cuts = jax.lax.while_loop(unfinished, add_chunk, (0, cuts))
    ok &= cuts[:, -1] == seq_len
    cuts = jnp.where(ok[:, None], cuts, 0)
    lens, begun = jnp.diff(cuts), jax.vmap(Items.begun)(items, cuts)
    return Chunks(lens, jnp.diff(begun), (lens > 0).sum(1, dtype=jnp.int32), ok)


_locate_items = Op("locate_items", "input_ids[L] item_lens[N] placeholder_id[]", _locate)
_split_fuse = Op("split_fuse", "seq_len[] item_starts[N] item_lens[N] budget[]", _split)
