"""Speculation inside the compiled step: whose drafts run, which are kept, and the next guesses.

A slot with `n` drafted tokens makes `n + 1` draws. Each has the key and the history that it would
have in a step of its own, if the draft before it is right. Keeping the draws for as long as they
bear the draft out therefore gives the very tokens that no draft would.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.batcher.packing import PackedBatch
from jaxdecode.batcher.slots import Array, Draft, SlotProgress, Slots, window
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.loops.stopping import Finish
from jaxdecode.ops.propose_draft import draft_after
from jaxdecode.ops.schedule import pack_tokens

T = TypeVar("T")

# A right guess adds one to a request's trust, and a wrong one halves it. With any trust, it drafts
# in rows that would run anyway. Free text often repeats a pair of tokens, so widening takes more.
_TRUSTED, _MOST_TRUST = 3, 6


class GivenDrafts(NamedTuple):
    """The caller's, for one step."""

    tokens: Array  # [slots, max_draft], padded with -1.
    given: Array  # [slots]

    @classmethod
    def of_slots(cls, rows: Mapping[int, np.ndarray], blank: Draft) -> "GivenDrafts":
        table = cls(blank.tokens.copy(), np.zeros(len(blank.tokens), bool))
        for slot, ids in rows.items():
            ids = ids[: table.tokens.shape[1]]
            table.tokens[slot, : len(ids)], table.given[slot] = ids, True
        return table

    def over(self, own: Draft) -> Draft:
        """They run in place of a request's own guess, whatever its trust."""
        tokens = jnp.where(self.given[:, None], self.tokens, own.tokens)
        return Draft(tokens, jnp.where(self.given, _MOST_TRUST, own.trust))


def check_draft(name: str, value: ArrayLike, vocab_size: int) -> np.ndarray:
    """A caller's ids, without the -1 that may pad their end."""
    check = Checks("Batcher.step")
    ids = jax.device_get(check.ints(name, jax.device_get(value), "L", low=-1, high=vocab_size - 1))
    length = np.count_nonzero(ids >= 0)
    if (ids[:length] < 0).any():
        raise check.error(name, "-1 before an id", "padded only at its end")
    return ids[:length]


@jax.jit(static_argnums=2)
def next_keys(key_data: jax.Array, drawn: jax.Array, count: int) -> jax.Array:
    """Those of a request's next `count` draws, after `drawn` new tokens."""
    steps = drawn + jnp.arange(count, dtype=drawn.dtype)
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.wrap_key_data(key_data), steps)


def wanted(slots: Slots, progress: SlotProgress) -> jax.Array:
    """How many drafted tokens each slot would run, if there were room."""
    assert progress.draft is not None
    tokens, trust = progress.draft
    useful = slots.limit - progress.output_len - 1  # This also keeps a draft inside the cache.
    length = jnp.minimum((tokens >= 0).sum(1, jnp.int32), useful)
    return jnp.where(progress.running & (trust > 0), length, 0)


def trusted(slots: Slots, progress: SlotProgress) -> jax.Array:
    """Whether each slot has a draft that is a reason to widen a step."""
    assert progress.draft is not None
    return (progress.draft.trust >= _TRUSTED) & (wanted(slots, progress) > 0)


def share(lengths: jax.Array, spare: jax.Array, max_draft: int) -> jax.Array:
    """Cuts drafts to `spare` tokens in all. Every first token goes before any second."""
    asked = jnp.arange(max_draft, dtype=jnp.int32)[:, None] < lengths[None]
    granted = asked.cumsum(dtype=jnp.int32).reshape(asked.shape) <= spare
    return (asked & granted).sum(0, jnp.int32)


def move_items(batch: PackedBatch, drafted: jax.Array) -> PackedBatch:
    """Moves `item_rows` past the drafts of earlier slots. The host laid them out with none."""
    if batch.item_rows is None:
        return batch
    shifts = drafted.cumsum(dtype=jnp.int32)[batch.slots]  # A slot with items has no draft.
    rows = batch.item_rows[jnp.arange(len(shifts), dtype=jnp.int32) - shifts]
    rows = jnp.where(batch.is_item[:, None], rows, jnp.zeros_like(rows))
    return dataclasses.replace(batch, item_rows=rows)


class Draws(NamedTuple):
    """The draws of a step, packed in slot order."""

    counts: jax.Array  # [S]
    slots: jax.Array  # [rows], or -1 in an unused row.
    lengths: jax.Array  # [rows], the new tokens that come before each draw.

    @classmethod
    def of(cls, counts: jax.Array, progress: SlotProgress, rows: int) -> "Draws":
        return cls(counts, *pack_tokens(counts, progress.output_len, rows))

    @classmethod
    def one_each(cls, samples: jax.Array, progress: SlotProgress) -> "Draws":
        """Row `i` belongs to slot `i` or is unused, so `first` does not apply."""
        slots = jnp.where(samples, jnp.arange(len(samples), dtype=jnp.int32), -1)
        return cls(jnp.int32(samples), slots, progress.output_len)

    @property
    def first(self) -> jax.Array:
        """Each slot's first row."""
        return self.counts.cumsum(dtype=jnp.int32) - self.counts

    def gaps(self, seq_lens: jax.Array) -> jax.Array:
        """How far each draw's hidden row lies past the last one's, as `rebuild_padding` takes it.

        A slot draws from its last rows, so only its first draw has any to skip.
        """
        skipped = (seq_lens - self.counts).cumsum(dtype=jnp.int32)[self.slots]
        return jnp.where(self.slots >= 0, jnp.diff(skipped, prepend=jnp.int32(0)) + 1, 0)

    def outputs(self, progress: SlotProgress, width: int) -> jax.Array:
        """The output that each draw follows, with as much of its slot's draft as comes first."""
        assert progress.draft is not None
        places = progress.output_len[:, None] + _depths(progress.draft)
        tokens = _written(progress.output[:, :width], places, progress.draft.tokens)
        return window(tokens[self.slots], self.lengths, width)

    def walked(
        self, progress: SlotProgress, follow: Callable[..., jax.Array], start: jax.Array
    ) -> jax.Array:
        """Each slot's `start` as it is before each draw, if its draft is right so far.

        `follow(states, tokens)` moves the slots on by a token.
        """
        assert progress.draft is not None
        last, earlier = jax.lax.scan(
            lambda x, ids: (follow(x, ids), x), start, progress.draft.tokens.T
        )
        depths = self.lengths - progress.output_len[self.slots]
        return jnp.concatenate([earlier, last[None]])[depths, self.slots]

    def of_owners(self, tree: T) -> T:
        """Arrays with a row for each slot, as ones with a row for each draw."""
        return jax.tree.map(lambda x: x[self.slots], tree)

    def kept(self, draft: Draft, tokens: jax.Array, finish: jax.Array) -> jax.Array:
        """How many of each slot's draws count: up to the first that ends it or leaves its draft."""
        rows = self.first[:, None] + _depths(draft)
        goes_on = (tokens[rows] == draft.tokens) & (finish[rows] == Finish.RUNNING.value)
        return jnp.minimum(_prefix_length(goes_on) + 1, self.counts)

    def appended(self, progress: SlotProgress, tokens: jax.Array) -> jax.Array:
        """Each slot's output with all its draws. Its length will say how many of those count."""
        return progress.output.at[self.slots, self.lengths].set(
            tokens, mode="drop", wrap_negative_indices=False
        )


def propose(
    slots: Slots, progress: SlotProgress, drawn: jax.Array, vocab_size: int, width: int
) -> Draft:
    """The next drafts, once `progress` has the step's tokens. `drawn` is each slot's first, or -1.

    A guess is judged whether or not it ran, so a request that has stopped drafting can start again
    at no risk. No request holds more than `width` tokens.
    """
    assert progress.draft is not None
    last, trust = progress.draft
    size = last.shape[1]
    judged = (drawn >= 0) & (last[:, 0] >= 0)
    judgement = jnp.where(last[:, 0] == drawn, jnp.minimum(trust + 1, _MOST_TRUST), trust // 2)
    trust = jnp.where(judged, judgement, trust)

    tokens = jax.vmap(lambda row: draft_after(row, size))(_newest_first(slots, progress, width))
    # A prompt's placeholders may lie past the vocabulary, where the model has no embedding.
    known = _prefix_length(tokens < vocab_size) * jnp.int32(progress.output_len > 0)
    tokens = jnp.where(jnp.arange(size, dtype=jnp.int32)[None] < known[:, None], tokens, -1)
    return Draft(tokens, trust)


def _newest_first(slots: Slots, progress: SlotProgress, width: int) -> jax.Array:
    """Each slot's tokens from the last to the first, padded with -1."""
    in_output = progress.output_len[:, None] - 1 - jnp.arange(width, dtype=jnp.int32)[None]
    in_prompt = in_output + slots.prompt_len[:, None]
    new = jnp.take_along_axis(progress.output, in_output, 1, mode="clip")
    old = jnp.take_along_axis(slots.prompt, in_prompt, 1, mode="clip")
    return jnp.where(in_output >= 0, new, jnp.where(in_prompt >= 0, old, -1))


def _written(rows: jax.Array, places: jax.Array, tokens: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, at, ids: row.at[at].set(ids, mode="drop"))(rows, places, tokens)


def _depths(draft: Draft) -> jax.Array:
    return jnp.arange(draft.tokens.shape[1], dtype=jnp.int32)[None]


def _prefix_length(mask: jax.Array) -> jax.Array:
    return mask.cumprod(1, jnp.int32).sum(1, jnp.int32)
