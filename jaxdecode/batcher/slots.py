"""All that the device knows about a batcher's requests: a row per slot, or one such row alone."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.batcher.limits import Limits
from jaxdecode.core.rule import Stack
from jaxdecode.loops import text_stops
from jaxdecode.sampling.automaton import FREE
from jaxdecode.sampling.edits import Penalties
from jaxdecode.sampling.settings import SamplingSettings

# A JAX array with a row for each slot, or in NumPy one such row.
Array: TypeAlias = Any
# Every rule that a request may have. Most requests have none, so they are kept apart.
SlotRules: TypeAlias = tuple[Stack, ...]


class Slots(NamedTuple):
    """What each request asked for. A step only reads it."""

    prompt: Array  # [max_len], padded with -1, as are eos_ids and stop.
    prompt_len: Array  # 0 in the row that empties a slot.
    item_starts: Array  # [max_items]
    item_lens: Array  # [max_items]
    key_data: Array
    sampling: SamplingSettings  # Its flags are static, and the same for every slot.
    penalties: Penalties
    eos_ids: Array  # [max_stops]
    stop: Array  # [max_stops, max_stop_len]
    texts: Array  # [max_stops, LONGEST], or None if the batcher has no vocabulary.
    stop_places: Array  # [max_stops], in the request's own list.
    limit: Array
    scores_prompt: Array
    first_state: Array  # In the automaton.
    arrival: Array
    data: Any  # The caller's pytree, for the model.


class Draft(NamedTuple):
    """A guess at the tokens that follow a slot's output."""

    tokens: Array  # [max_draft], padded with -1.
    trust: Array  # How well the request's last guesses fared. It starts at 1.


class SlotProgress(NamedTuple):
    """How far each request has got. A step replaces it."""

    running: Array
    output: Array  # [max_len], padded with -1.
    output_len: Array
    past_len: Array
    waited: Array
    state: Array  # In the automaton.
    tail: Array  # Its last bytes, kept only while it has a stop on text.
    draft: Draft | None

    @classmethod
    def idle(cls, limits: Limits, slots: int) -> "SlotProgress":
        def full(value: int, *shape: int) -> np.ndarray:
            return np.full((slots, *shape), value, np.int32)

        draft = Draft(full(-1, limits.max_draft), full(0)) if limits.max_draft else None
        output = full(-1, limits.max_len)
        tail = text_stops.blank(slots) if limits.has_vocabulary else None
        return cls(
            np.zeros(slots, bool), output, full(0), full(0), full(0), full(FREE), tail, draft
        )

    def token_or_draft(self, slot: jax.Array, index: jax.Array) -> jax.Array:
        """New token `index` of a `slot`, where its draft stands in for those yet to be drawn."""
        tokens, ahead = self.output[slot, index], index - self.output_len[slot]
        if self.draft is None:
            return tokens
        return jnp.where(ahead < 0, tokens, self.draft.tokens[slot, jnp.maximum(ahead, 0)])


def put_row(
    slots: Slots, progress: SlotProgress, slot: jax.Array, past_len: jax.Array, row: Slots
) -> tuple[Slots, SlotProgress]:
    """Overwrites every field of one slot, so nothing of its last request remains."""
    # The newest request has arrival 0 and the others count down, so no counter ever overflows.
    slots = slots._replace(arrival=jnp.where(progress.running, slots.arrival - 1, 0))
    draft = progress.draft and Draft(tokens=-1, trust=1)
    start = SlotProgress(
        running=row.prompt_len > 0,
        output=-1,
        output_len=0,
        past_len=past_len,
        waited=0,
        state=row.first_state,
        tail=None if progress.tail is None else text_stops.blank(),
        draft=draft,
    )
    return jax.tree.map(lambda rows, x: rows.at[slot].set(x), (slots, progress), (row, start))


def put_rules(rules: SlotRules, slot: jax.Array, row: SlotRules) -> SlotRules:
    return jax.tree.map(lambda rows, x: rows.at[slot].set(x), rules, row)
