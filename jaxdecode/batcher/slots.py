"""All that the device knows about a batcher's requests: a row per slot, or one such row alone."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.uploads import Packed
from jaxdecode.core.rule import Stack
from jaxdecode.loops import text_stops
from jaxdecode.sampling.automaton import FREE
from jaxdecode.sampling.edits import Penalties
from jaxdecode.sampling.settings import SamplingSettings

T = TypeVar("T")

# A JAX array with a row for each slot, or in NumPy one such row.
Array: TypeAlias = Any
# Every rule that a request may have. Most requests have none, so they are kept apart.
SlotRules: TypeAlias = tuple[Stack, ...]


class Slots(NamedTuple):
    """What each request asked for. A step only reads it."""

    prompt: Array  # [max_len]. Past `prompt_len` it has what earlier requests left.
    prompt_len: Array  # 0 in the row that empties a slot.
    item_starts: Array  # [max_items]
    item_lens: Array  # [max_items]
    key_data: Array
    sampling: SamplingSettings  # Its flags are static, and the same for every slot.
    penalties: Penalties
    eos_ids: Array  # [max_stops], padded with -1, as is stop.
    stop: Array  # [max_stops, max_stop_len]
    texts: Array  # [max_stops, LONGEST], or None if the batcher has no vocabulary.
    stop_places: Array  # [max_stops], in the request's own list.
    limit: Array
    scores_prompt: Array
    first_state: Array  # In the automaton.
    arrival: Array
    data: Any  # The caller's pytree, for the model.

    def for_model(self) -> "Slots":
        """Without what only a draw reads, since each array adds to the time of a call."""
        return self._replace(**_ONLY_FOR_DRAWS)


_ONLY_FOR_DRAWS: dict[str, Any] = dict.fromkeys(
    ("key_data", "sampling", "penalties", "eos_ids", "stop", "texts", "stop_places", "first_state")
)


class Draft(NamedTuple):
    """A guess at the tokens that follow a slot's output."""

    tokens: Array  # [max_draft], padded with -1.
    trust: Array  # How well the request's last guesses fared. It starts at 1.


class SlotProgress(NamedTuple):
    """How far each request has got. A step replaces it."""

    running: Array
    output: Array  # [max_len]. Past `output_len` it has what earlier requests left.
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


def window(tokens: jax.Array, lengths: jax.Array, width: int) -> jax.Array:
    """The first `width` of each slot's prompt or output, padded with -1."""
    places = jnp.arange(width, dtype=jnp.int32)[None]
    return jnp.where(places < lengths[:, None], tokens[:, :width], -1)


def whole(tree: T, like: jax.Array) -> T:
    """Keeps XLA from splitting it over the mesh of `like`, or its readers would compile again."""
    mesh = jax.typeof(like).sharding.mesh
    if not mesh.auto_axes:
        return tree
    return lax.with_sharding_constraint(tree, jax.NamedSharding(mesh, jax.P()))


def put_rows(slots: Slots, progress: SlotProgress, rows: Packed) -> tuple[Slots, SlotProgress]:
    """Starts some slots afresh, in order. Each of `rows` is `(slot, past_len, Slots)`."""

    def put(
        state: tuple[Slots, SlotProgress], slot: jax.Array, past_len: jax.Array, *leaves: Any
    ) -> Any:
        slots, progress = state
        row = jax.tree.unflatten(jax.tree.structure(slots), leaves)
        # The newest request has arrival 0 and the others count down, so no counter ever overflows.
        slots = slots._replace(arrival=jnp.where(progress.running, slots.arrival - 1, 0))
        start = SlotProgress(
            running=row.prompt_len > 0,
            output=np.int32([-1]),
            output_len=0,
            past_len=past_len,
            waited=0,
            state=row.first_state,
            tail=None if progress.tail is None else text_stops.blank(),
            draft=progress.draft and Draft(jnp.full_like(progress.draft.tokens[0], -1), trust=1),
        )
        return _put((slots, progress), slot, (row, start))

    return _for_each(put, (slots, progress), rows)


def put_rules(rules: SlotRules, rows: Packed) -> SlotRules:
    """Each of `rows` is `(slot, SlotRules)`."""

    def put(rules: SlotRules, slot: jax.Array, *leaves: jax.Array) -> SlotRules:
        return _put(rules, slot, jax.tree.unflatten(jax.tree.structure(rules), leaves))

    return _for_each(put, rules, rows)


def _for_each(put: Callable[..., T], state: T, rows: Packed) -> T:
    """Each row starts with its slot, which is -1 if the row is unused."""
    count = (rows.layout[0].of(rows.tables) >= 0).sum(dtype=jnp.int32)
    return lax.fori_loop(0, count, lambda index, state: put(state, *rows.row(index)), state)


def _put(tree: T, slot: jax.Array, row: T) -> T:
    """An array of `row` may be narrower than its slot's, and then leaves the rest as it is."""

    def put(rows: jax.Array, x: Any) -> jax.Array:
        return rows.at[(slot, *map(slice, np.shape(x)))].set(x, mode="promise_in_bounds")

    return jax.tree.map(put, tree, row)
