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
from jaxdecode.batcher.slots import Array, Draft, SlotProgress, Slots
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.loops.stopping import Finish
from jaxdecode.ops.propose_draft import propose_draft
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
    steps = drawn + jnp.arange(count, dtype=jnp.int32)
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

    def outputs(self, progress: SlotProgress) -> jax.Array:
        """The output that each draw follows, with as much of its slot's draft as comes first."""
        places = jnp.arange(progress.output.shape[1], dtype=jnp.int32)[None]
        tokens = progress.token_or_draft(jnp.arange(len(self.counts))[:, None], places)
        return jnp.where(places < self.lengths[:, None], tokens[self.slots], -1)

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
        depth = jnp.arange(draft.tokens.shape[1], dtype=jnp.int32)[None]
        rows = self.first[:, None] + depth
        goes_on = (tokens[rows] == draft.tokens) & (finish[rows] == Finish.RUNNING.value)
        return jnp.minimum(_prefix_length(goes_on) + 1, self.counts)


def propose(slots: Slots, progress: SlotProgress, drawn: jax.Array, vocab_size: int) -> Draft:
    """The next drafts, once `progress` has the step's tokens. `drawn` is each slot's first, or -1.

    A guess is judged whether or not it ran, so a request that has stopped drafting can start again
    at no risk.
    """
    assert progress.draft is not None
    last, trust = progress.draft
    size = last.shape[1]
    judged = (drawn >= 0) & (last[:, 0] >= 0)
    judgement = jnp.where(last[:, 0] == drawn, jnp.minimum(trust + 1, _MOST_TRUST), trust // 2)
    trust = jnp.where(judged, judgement, trust)

    history = jnp.concatenate([slots.prompt, progress.output], axis=1)
    tokens = propose_draft(history, max_draft=size)
    # A prompt's placeholders may lie past the vocabulary, where the model has no embedding.
    known = _prefix_length(tokens < vocab_size) * jnp.int32(progress.output_len > 0)
    tokens = jnp.where(jnp.arange(size, dtype=jnp.int32)[None] < known[:, None], tokens, -1)
    return Draft(tokens, trust)


def _prefix_length(mask: jax.Array) -> jax.Array:
    return mask.cumprod(1, jnp.int32).sum(1, jnp.int32)
