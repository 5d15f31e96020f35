"""Planning one model step: which tokens of which slots fill the token budget."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import INT32_MAX, ArrayLike, OpChecks
from jaxdecode.core.op import Op
from jaxdecode.ops.chunk_rule import Items, cut, gather_items


class StepPlan(NamedTuple):
    """The result of `schedule_step`. Tokens are packed in slot order, `T = token_budget`.

    Attributes:
        seq_lens: int32[..., S], each slot's tokens in this step. Add it to `past_lens`.
        slots: int32[..., T], the slot of each packed token, or -1 in the unused tail.
        positions: int32[..., T], each packed token's position in its request, or 0 in the tail.
        new_items: bool[..., S, N], the items that begin in this step.
        samples: bool[..., S], the slots that draw a token: those that decode, and those whose
            prompt ends in this step.
        waited: int32[..., S], the steps for which each slot has now been passed over. Give it to
            the next call.
        ok: bool[..., S], False for a slot that can never run. It gets no tokens.
    """

    seq_lens: jax.Array
    slots: jax.Array
    positions: jax.Array
    new_items: jax.Array
    samples: jax.Array
    waited: jax.Array
    ok: jax.Array


def schedule_step(
    prompt_lens: ArrayLike,
    past_lens: ArrayLike,
    arrival: ArrayLike,
    waited: ArrayLike,
    item_starts: ArrayLike | None = None,
    item_lens: ArrayLike | None = None,
    *,
    token_budget: int,
    item_budget: ArrayLike | None = None,
    policy: Literal["shrink", "split"] = "shrink",
) -> StepPlan:
    """Fills one model step with decode tokens, then with prefill chunks in order of arrival.

    Chunks are cut as by `split_fuse`. A prefill whose next item does not fit waits, and later ones
    use the room. Two rules keep any request from starving. When the decoding slots outnumber the
    budget, those that have waited longest go. When the oldest prefill has waited longer than every
    decoding slot, room for its next item or token is set aside first.

    Args:
        prompt_lens: int[..., S], the length of each slot's prompt, or 0 for an idle slot.
        past_lens: int[..., S], the tokens that the model has already seen. A slot decodes once
            this reaches its prompt's length.
        arrival: int[..., S], any numbers that rise with the time of arrival. Ties go by slot.
        waited: int[..., S], the last plan's `waited`, with 0 for a new request.
        item_starts: int[..., S, N], each item's first position, ascending. None means no items.
        item_lens: int[..., S, N], the tokens in each item. Items of length 0 are padding.
        token_budget: The static number of tokens in a step.
        item_budget: The most items that may begin in a step, at least 1. None means no limit.
        policy: `"shrink"` never cuts an item, and `"split"` may.

    Returns:
        A `StepPlan`. A slot is not `ok` when one of its lengths is negative, when its items
        overlap, are out of order or leave the prompt, and when, under `"shrink"`, an item that
        it has yet to run is longer than `token_budget`.

    Example:
        Slot 0 decodes, slot 1 is idle, and slot 2 starts a prompt of 5 tokens.

        >>> import jaxdecode
        >>> plan = jaxdecode.schedule_step(
        ...     [3, 0, 5], past_lens=[7, 0, 0], arrival=[0, 0, 1], waited=[0, 0, 0], token_budget=4
        ... )
        >>> plan.slots.tolist(), plan.positions.tolist(), plan.samples.tolist()
        ([0, 2, 2, 2], [7, 0, 1, 2], [True, False, False])
    """
    check = OpChecks("schedule_step")
    prompt_lens = check.ints("prompt_lens", prompt_lens, "... S", low=0)
    if not check.sizes["S"]:
        raise check.error("prompt_lens", f"shape {prompt_lens.shape}", "at least one slot long")
    if item_starts is None and item_lens is None:
        item_starts = item_lens = np.zeros((check.sizes["S"], 0), np.int32)
    elif item_starts is None or item_lens is None:
        raise check.type_error("item_starts and item_lens", "only one", "given together")
    check.choice("policy", policy, ("shrink", "split"))
    return _schedule_step(
        prompt_lens,
        check.ints("past_lens", past_lens, "... S", low=0),
        check.ints("arrival", arrival, "... S"),
        check.ints("waited", waited, "... S", low=0),
        check.ints("item_starts", item_starts, "... S N"),
        check.ints("item_lens", item_lens, "... S N", low=0),
        check.ints("item_budget", INT32_MAX if item_budget is None else item_budget, low=1),
        token_budget=check.static_int("token_budget", token_budget, low=1),
        policy=policy,
    )


def _plan(
    prompt_lens: jax.Array,
    past_lens: jax.Array,
    arrival: jax.Array,
    waited: jax.Array,
    item_starts: jax.Array,
    item_lens: jax.Array,
    item_budget: jax.Array,
    *,
    token_budget: int,
    policy: str,
) -> StepPlan:
    past = past_lens[:, None]
    items, ok = jax.vmap(gather_items)(prompt_lens, item_starts, item_lens)
    ok &= (past_lens >= 0) & (waited >= 0) & (item_budget >= 1)
    if policy == "shrink":
        ok &= ((item_lens <= token_budget) | (item_starts + item_lens <= past)).all(-1)
    ok |= prompt_lens == 0  # What a slot's last request left behind is not an error.
    running = ok & (prompt_lens > 0)
    decoding = running & (past_lens >= prompt_lens)
    prefilling = running & ~decoding

    # The smallest chunk that each prefill could take: one token, or else a whole item.
    one_token = functools.partial(cut, budget=1, policy="extend" if policy == "shrink" else policy)
    least = jax.vmap(one_token)(items, prompt_lens, past_lens) - past_lens

    oldest = _first(arrival, prefilling)
    overdue = prefilling[oldest] & (waited[oldest] > waited.max(where=decoding, initial=0))
    room = token_budget - jnp.where(overdue, least[oldest], 0)
    seq_lens = _longest_waiting(waited, decoding, room).astype(jnp.int32)

    seq_lens += _prefill_chunks(
        _Prefills(prefilling, arrival, prompt_lens, past_lens, least, items),
        token_budget - _total(seq_lens),
        item_budget,
        policy,
    )
    reached = past_lens + seq_lens
    slots, positions = pack_tokens(seq_lens, past_lens, token_budget)
    return StepPlan(
        seq_lens=seq_lens,
        slots=slots,
        positions=positions,
        new_items=(item_lens > 0) & (item_starts >= past) & (item_starts < reached[:, None]),
        samples=(seq_lens > 0) & (reached >= prompt_lens),
        waited=jnp.where(running & (seq_lens == 0), waited + 1, 0),
        ok=ok,
    )


def _total(x: jax.Array) -> jax.Array:
    return x.sum(dtype=jnp.int32)  # Not int64, under x64.


def _first(arrival: jax.Array, among: jax.Array) -> jax.Array:
    """The slot that arrived first, of those marked."""
    return jnp.argmax(among & (arrival == arrival.min(where=among, initial=INT32_MAX)))


def _longest_waiting(waited: jax.Array, among: jax.Array, room: jax.Array) -> jax.Array:
    """Marks up to `room` slots. Waits take few distinct values, so this is cheaper than a sort."""
    wanted = jnp.minimum(room, _total(among))

    def add_longest(chosen: jax.Array) -> jax.Array:
        rest = among & ~chosen
        longest = rest & (waited == waited.max(where=rest, initial=0))
        return chosen | (longest & (longest.cumsum(dtype=jnp.int32) <= wanted - _total(chosen)))

    return jax.lax.while_loop(lambda c: _total(c) < wanted, add_longest, jnp.zeros_like(among))


class _Prefills(NamedTuple):
    active: jax.Array
    arrival: jax.Array
    prompt_lens: jax.Array
    past_lens: jax.Array
    least: jax.Array
    items: Items


def _prefill_chunks(
    prefills: _Prefills, token_budget: jax.Array, item_budget: jax.Array, policy: str
) -> jax.Array:
    """Gives a chunk to the oldest prefill that fits what is left, until none does.

    A chunk that is cut for a larger budget stays the same for any that still holds it. So a round
    cuts every prefill as if it were next, and takes the oldest for as long as they fit together.
    """
    at_item = (prefills.items.starts == prefills.past_lens[:, None]).any(-1)

    def fitting(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        lens, items_left = carry
        fits = (prefills.least <= token_budget - _total(lens)) & ((items_left > 0) | ~at_item)
        return prefills.active & (lens == 0) & fits

    def add_chunks(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        lens, items_left = carry
        tokens_left, fits = token_budget - _total(lens), fitting(carry)

        def chunk(items: Items, prompt_len: jax.Array, start: jax.Array) -> jax.Array:
            """Its tokens, and the items that begin in it."""
            begun = items.begun(start)
            # The first item beyond the item budget ends the prompt, as far as this step goes.
            barred = begun + jnp.minimum(items_left, items.starts.size - 1 - begun)
            limit = jnp.minimum(prompt_len, items.starts[barred])
            end = cut(items, limit, start, tokens_left, policy)
            return jnp.stack([end - start, items.begun(end) - begun])

        chunks = jax.vmap(chunk)(prefills.items, prefills.prompt_lens, prefills.past_lens)
        order = jnp.argsort(jnp.where(fits, prefills.arrival, INT32_MAX))
        chunks = jnp.where(fits[:, None], chunks, 0)[order]
        used, places = chunks.cumsum(0, jnp.int32), jnp.arange(len(order), dtype=jnp.int32)
        over = (used[:, 0] > tokens_left) | (used[:, 1] > items_left)
        taken = places < places.min(where=over, initial=len(order))  # Later sums may have wrapped.
        chunks = jnp.where(taken[:, None], chunks, 0)
        return lens.at[order].add(chunks[:, 0]), items_left - _total(chunks[:, 1])

    carry = (jnp.zeros_like(prefills.least), item_budget)
    return jax.lax.while_loop(lambda c: fitting(c).any(), add_chunks, carry)[0]


def pack_tokens(
    seq_lens: jax.Array, past_lens: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    """The slot and the position of each packed token."""
    ends = seq_lens.cumsum(dtype=jnp.int32)
    rows = jnp.arange(size, dtype=jnp.int32)
    slots = jnp.zeros_like(rows).at[ends[:-1]].add(1, mode="drop").cumsum(dtype=jnp.int32)
    positions = rows + (past_lens + seq_lens - ends)[slots]
    used = rows < ends[-1]
    return jnp.where(used, slots, -1), jnp.where(used, positions, 0)


def _plan_rows(*operands: jax.Array, **static: Any) -> StepPlan:
    return jax.vmap(functools.partial(_plan, **static))(*operands)


_schedule_step = Op(
    "schedule_step",
    "prompt_lens[S] past_lens[S] arrival[S] waited[S] "
    "item_starts[S N] item_lens[S N] item_budget[]",
    _plan_rows,
)
