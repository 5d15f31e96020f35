"""Runs a packed batch through a model that knows only one sequence and its cache.

Such a model takes a fixed number of tokens and writes them all. So a step goes down a list of
widths. A prefill chunk runs alone, in a few pieces with little padding, and the slots that have a
token or a draft left run together under `vmap`. No width is used where it would pass the end of the
cache: the last is 1, which always fits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.batcher.packing import PackedBatch
from jaxdecode.core.checks import Checks
from jaxdecode.loops.callbacks import Callback, checked_pair

# (params, cache, tokens[T], start) -> (hidden[T, D], cache), with `data` last if there is any.
ForwardFn: TypeAlias = Callable[..., tuple[jax.Array, Any]]

# Each width compiles the model once more. Under this many tokens, a call's time goes to reading the
# weights, so a narrower one would save nothing.
_MOST_WIDTHS, _LEAST_WIDTH = 3, 16


class Sizes(NamedTuple):
    max_len: int
    token_budget: int
    max_draft: int

    @property
    def prefill_widths(self) -> list[int]:
        """From half of the budget down, since several chunks mostly share it."""
        widest = min(self.token_budget, self.max_len)
        halves = [widest >> n for n in range(1, _MOST_WIDTHS + 1) if widest >> n >= _LEAST_WIDTH]
        return halves or [widest]


def stacked(cache: Any, slots: int) -> Any:
    return jax.tree.map(lambda x: jnp.repeat(jnp.asarray(x)[None], slots, axis=0), cache)


def copy_slot(cache: Any, source: jax.Array, target: jax.Array, length: jax.Array) -> Any:
    return _put(cache, target, _take(cache, source))


def run_packed(
    sizes: Sizes, forward: Callback, params: Any, cache: Any, batch: PackedBatch
) -> tuple[jax.Array, Any]:
    """A batcher's `model_fn`, given the first two arguments."""
    step = _Step(sizes.max_len, forward, params, batch)
    if batch.decode_only:
        hidden, cache = step.all_slots(
            cache, batch.tokens[:, None], batch.past_lens, batch.seq_lens
        )
        return hidden[:, 0], cache

    rows, draft_width = len(batch.tokens), min(sizes.max_draft + 1, sizes.max_len)
    one_slot = _take(cache, 0), batch.tokens[:1], batch.past_lens[0], _take(batch.data, 0)
    row = jax.eval_shape(step.one_slot, *one_slot)[0]
    state = _State(cache, jnp.zeros((rows, row.shape[1]), row.dtype), 0 * batch.seq_lens)
    if rows == sizes.token_budget:  # A narrower step has no prefill.
        widths = [width for width in sizes.prefill_widths if width > draft_width]
        # `alone` mends the slots that it starts, in the copy that it must make anyway.
        runs_alone = batch.seq_lens > (draft_width if widths else rows)
        starts = (batch.seq_lens > 0) & (batch.past_lens == 0) & ~runs_alone
        state = state._replace(cache=_with_slots_mended(cache, starts))
        for width in widths:  # But for the last, each is at most a quarter padding.
            state = step.alone(state, width, draft_width if width == widths[-1] else width * 3 // 4)
    if draft_width > 1:
        state = step.together(state, draft_width, over=1)
    state = step.together(state, 1, over=0)
    return state.hidden, state.cache


class _State(NamedTuple):
    cache: Any
    hidden: jax.Array  # [T, D]
    done: jax.Array  # [slots], how many of its tokens have run.


class _Step(NamedTuple):
    max_len: int
    forward: Callback
    params: Any
    batch: PackedBatch

    def one_slot(
        self, cache: Any, tokens: jax.Array, start: jax.Array, data: Any
    ) -> tuple[jax.Array, Any]:
        check = Checks("Batcher.from_model")
        check.sizes["T"] = len(tokens)
        result = self.forward(self.params, cache, tokens, start, *[] if data is None else [data])
        hidden, new = checked_pair(check, "forward", result, "T D", "hidden", "cache")
        check.like("forward's cache", new, cache, "the one that it was given")
        return hidden, new

    def all_slots(
        self, cache: Any, tokens: jax.Array, starts: jax.Array, counts: jax.Array
    ) -> tuple[jax.Array, Any]:
        """A slot with a count of 0 runs too, and then gets back what it overwrote."""
        width = tokens.shape[1]

        def run(
            cache: Any, tokens: jax.Array, start: jax.Array, count: jax.Array, data: Any
        ) -> Any:
            start = jnp.minimum(start, self.max_len - width)
            saved = [_Saved.of(x, start, width, self.max_len) for x in jax.tree.leaves(cache)]

            def restored(cache: Any, is_idle: jax.Array) -> Any:
                pairs = zip(saved, jax.tree.leaves(cache), strict=True)
                leaves = [old.restore(new, start, is_idle) for old, new in pairs]
                return jax.tree.unflatten(jax.tree.structure(cache), leaves)

            # XLA copies the whole cache unless each write depends on the reads before it, and a CPU
            # drops barriers too early. So the model's write follows one that changes nothing, and
            # the last write follows `hidden`, through a choice between equals.
            hidden, cache = self.one_slot(restored(cache, count == 0), tokens, start, data)
            is_idle = jnp.where(jnp.isnan(hidden).any(), count <= 0, count == 0)
            return hidden, restored(cache, is_idle)

        return jax.vmap(run)(cache, tokens, starts, counts, self.batch.data)

    def alone(self, state: _State, width: int, over: int) -> _State:
        def run(cache: Any, tokens: jax.Array, starts: jax.Array, counts: jax.Array) -> Any:
            slot = jnp.argmax(counts > 0)
            own_cache, *own = _take((cache, tokens, starts, self.batch.data), slot)
            hidden, own_cache = self.one_slot(_mended(own_cache, starts[slot] == 0), *own)
            return slot[None], hidden[None], _put(cache, slot, own_cache)

        return self._until_done(run, state, width, over)

    def together(self, state: _State, width: int, over: int) -> _State:
        def run(*arguments: Any) -> Any:
            return jnp.arange(len(state.done)), *self.all_slots(*arguments)

        return self._until_done(run, state, width, over)

    def _until_done(self, run: Callable[..., Any], state: _State, width: int, over: int) -> _State:
        """Runs the slots that have room for `width` tokens, and `over` so many left."""
        batch, steps = self.batch, jnp.arange(width, dtype=jnp.int32)[None]

        def counts(state: _State) -> jax.Array:
            left, room = batch.seq_lens - state.done, self.max_len - batch.past_lens - state.done
            return jnp.where((left > over) & (room >= width), jnp.minimum(left, width), 0)

        def advance(state: _State) -> _State:
            wanted, first = counts(state), batch.offsets + state.done
            rows = jnp.where(steps < wanted[:, None], first[:, None] + steps, len(batch.tokens))
            tokens = batch.tokens.at[rows].get(mode="fill", fill_value=0)
            slots, hidden, cache = run(state.cache, tokens, batch.past_lens + state.done, wanted)
            hidden = state.hidden.at[rows[slots]].set(hidden, mode="drop")
            return _State(cache, hidden, state.done.at[slots].add(wanted[slots]))

        return lax.while_loop(lambda state: counts(state).any(), advance, state)


class _Saved(NamedTuple):
    """What a call may overwrite in one array of a cache, by the axis that may hold its positions.

    Any axis of `max_len` entries may. An array with none is saved whole, under the axis -1.
    """

    parts: dict[int, jax.Array]

    @classmethod
    def of(cls, x: jax.Array, start: jax.Array, width: int, max_len: int) -> "_Saved":
        axes = [axis for axis, size in enumerate(x.shape) if size == max_len]
        return cls({a: lax.dynamic_slice_in_dim(x, start, width, a) for a in axes} or {-1: x})

    def restore(self, x: jax.Array, start: jax.Array, wanted: jax.Array) -> jax.Array:
        for axis, old in self.parts.items():
            if axis < 0:
                return jnp.where(wanted, old, x)
            places = jnp.where(wanted, start + jnp.arange(old.shape[axis]), x.shape[axis])
            x = x.at[(*[slice(None)] * axis, places)].set(old, mode="drop")
        return x


def _mended(cache: Any, starts: jax.Array | bool = True) -> Any:
    """A slot's cache, for a request that `starts`. A mask hides no NaN that an earlier one left."""
    return jax.tree.map(lambda x: jnp.where(starts, jnp.nan_to_num(x), x), cache)


def _with_slots_mended(cache: Any, starts: jax.Array) -> Any:
    slots = jnp.argsort(~starts)

    def mend(index: jax.Array, cache: Any) -> Any:
        return _put(cache, slots[index], _mended(_take(cache, slots[index])))

    return lax.fori_loop(0, starts.sum(), mend, cache)


def _take(tree: Any, slot: jax.Array | int) -> Any:
    return jax.tree.map(lambda x: x[slot], tree)


def _put(tree: Any, slot: jax.Array, rows: Any) -> Any:
    return jax.tree.map(lambda x, row: lax.dynamic_update_index_in_dim(x, row, slot, 0), tree, rows)
