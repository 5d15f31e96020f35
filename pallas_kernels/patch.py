"""Works out the few logits that biases, penalties and bans change, so that no edited row is stored.

Grid: a block for each row. It marks the ids in the row's lists in a bitmask, and a prefix sum over
that gives each marked id a slot. It counts the history into those slots, and writes each id's new
logit to its slot. A block reads the lists and those logits, and writes 8 bytes for every 32 tokens
and 4 for each entry of a list.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.ranking import GROUP
from pallas_kernels import intrinsics, threads, tiles
from pallas_kernels.lists import Lister
from pallas_kernels.tiles import THREADS, WORD, Ref

_MOST_TALLIES = 4096  # Slots that are counted at a time. A row with more takes several turns.
_LOADS = 4  # Entries of a list that a thread has in flight.
# A tally is three flags, and above them the id's count in the output.
_IN_PROMPT, _BIASED, _BANNED, _COUNT = range(4)


class Patch(NamedTuple):
    """New logits for some ids, as arrays over rows or as one row's refs."""

    marked: Ref  # A bitmask of those ids.
    starts: Ref  # For each of its words, how many ids are marked in the words before it.
    values: Ref  # Their logits, in order of id.

    def slots(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether each id is marked, and how many before it are."""
        word, bit = threads.gather(self.marked, ids >> 5), ids & (WORD - 1)
        before = intrinsics.population_count(word & ~(-1 << bit))
        return (word >> bit) & 1 != 0, threads.gather(self.starts, ids >> 5) + before


def make_patch(x: jax.Array, size: int, edits: Edits, penalties: Penalties) -> Patch:
    """For `x[rows, V]`, of which the first `size` are tokens. It leaves out the bitmask."""
    # An odd number of words for each thread keeps their runs in different banks.
    height = pl.cdiv(pl.cdiv(x.shape[1], GROUP) * (GROUP // WORD), THREADS) | 1
    entries = sum(ids.shape[1] for ids in edits.id_lists)
    slots = (min(entries, size) // THREADS + 1) * THREADS  # Readers may touch one past the last.

    def patch_row(row: jax.Array, x: Ref, edits: Edits, penalties: Penalties, *refs: Ref) -> None:
        *outputs, marked, starts, (tallies, amounts), lister = refs
        out, own = Patch(*(ref.at[row] for ref in outputs)), Patch(marked, starts, None)
        edits = jax.tree.map(lambda ref: tiles.own_row(ref, row), edits)
        penalties = jax.tree.map(lambda ref: tiles.own_row(ref, row)[...], penalties)

        _clear(marked)
        for ids in edits.id_lists:
            _each_id(ids, size, functools.partial(threads.set_bits, marked))
        threads.barrier()
        count = _number_slots(own, lister)
        places = intrinsics.positions(height)
        threads.scatter(out.marked, places, threads.gather(marked, places))
        threads.scatter(out.starts, places, threads.gather(starts, places))

        @pl.loop(0, tiles.steps(count, tallies.shape[1]))
        def _(turn: jax.Array) -> None:
            window = _Window(own, size, tallies, amounts, turn * tallies.shape[1])
            window.tally(edits)
            window.write(x.at[row], edits, penalties, out.values)

        @pl.loop(lax.div(count, THREADS), slots // THREADS)
        def _(block: jax.Array) -> None:
            spare = block * THREADS + tiles.lanes()
            threads.scatter(out.values, spare, tiles.fill(0, jnp.float32), spare >= count)

    words = jax.ShapeDtypeStruct((len(x), height * THREADS), jnp.int32)
    out_type = words, words, jax.ShapeDtypeStruct((len(x), slots), jnp.float32)
    row_of_words = plgpu.SMEM(words.shape[1:], jnp.int32)
    tallies = plgpu.SMEM((1, min(slots, _MOST_TALLIES)), jnp.int32)
    amounts = None if edits.added_ids is None else plgpu.SMEM(tallies.shape[1:], jnp.float32)
    scratch = [row_of_words, row_of_words, (tallies, amounts), Lister.scratch()]
    return Patch(*tiles.launch(patch_row, out_type, {"row": len(x)}, scratch)(x, edits, penalties))


def _clear(ref: Ref) -> None:
    rows = ref.shape[0] // THREADS
    threads.scatter(ref, intrinsics.positions(rows), tiles.down(tiles.fill(0, ref.dtype), rows))
    threads.barrier()


def _each_id(ids: Ref, size: int, visit: Callable[..., None], *beside: Ref) -> None:
    """Calls `visit(ids, valid, *entries)` on tiles of a list, and of the lists `beside` it.

    An id that is not valid becomes 0.
    """
    [length] = ids.shape
    rows = min(_LOADS, pl.cdiv(length, THREADS))

    @pl.loop(0, pl.cdiv(length, rows * THREADS))
    def _(step: jax.Array) -> None:
        places = step * (rows * THREADS) + intrinsics.positions(rows)
        inside = jnp.minimum(places, length - 1)
        tile, *entries = (threads.gather(ref, inside) for ref in (ids, *beside))
        valid = (places < length) & (tile >= 0) & (tile < size)
        visit(jnp.where(valid, tile, 0), valid, *entries)


def _number_slots(patch: Patch, lister: Lister) -> jax.Array:
    """Fills in `starts`, and returns how many ids are marked. A thread takes a run of words."""
    run = patch.marked.shape[0] // THREADS
    first = tiles.lanes() * run
    words = threads.gather_run(patch.marked, first, length=run, step=1)
    before, count = lister.prefix_sum(intrinsics.population_count(words).sum(0))

    def one(index: jax.Array, before: jax.Array) -> jax.Array:
        threads.scatter(patch.starts, first + index, before)
        return before + intrinsics.population_count(threads.gather(patch.marked, first + index))

    lax.fori_loop(0, run, one, before)
    threads.barrier()
    return count


class _Window(NamedTuple):
    """The slots from `first` on that `tallies` has room for."""

    patch: Patch
    size: int
    tallies: Ref
    amounts: Ref | None  # What each slot gains after the penalties.
    first: jax.Array

    def tally(self, edits: Edits) -> None:
        def flag(bit: int, _: jax.Array, places: jax.Array, inside: jax.Array) -> None:
            threads.set_bits(self.tallies.at[0], places * WORD + bit, inside)

        def add(_: jax.Array, places: jax.Array, inside: jax.Array) -> None:
            ones = tiles.down(tiles.fill(1 << _COUNT), len(places))
            own = tiles.down(tiles.lanes(), len(places))  # Where the others add 0.
            places, ones = jnp.where(inside, places, own), jnp.where(inside, ones, 0)
            threads.scatter_add(self.tallies, 0, places, ones)

        def note(_: jax.Array, places: jax.Array, inside: jax.Array, added: jax.Array) -> None:
            threads.scatter(self.amounts, places, added, inside)  # No id is listed twice.

        threads.barrier()  # The last turn may still be reading them.
        _clear(self.tallies.at[0])
        if self.amounts is not None:
            _clear(self.amounts)
            self._each(edits.added_ids, note, edits.added)
        self._each(edits.prompt_tokens, functools.partial(flag, _IN_PROMPT))
        self._each(edits.bias_ids, functools.partial(flag, _BIASED))
        self._each(edits.banned_ids, functools.partial(flag, _BANNED))
        self._each(edits.output_tokens, add)
        threads.barrier()

    def write(self, x: Ref, edits: Edits, penalties: Penalties, values: Ref) -> None:
        """Each entry for an id stores the same value. If it has a bias, only those entries do."""

        def store(biased: bool, ids: jax.Array, places: jax.Array, inside: jax.Array) -> None:
            tally = threads.gather(self.tallies.at[0], places)
            logits = threads.gather(x, ids).astype(jnp.float32)
            if biased:
                logits += _total_bias(ids, edits.bias_ids, edits.bias)
            else:
                inside &= tally & (1 << _BIASED) == 0
            seen = tally & ~(1 << _BIASED | 1 << _BANNED) != 0
            logits = jnp.where(seen, penalties.apply(logits, tally >> _COUNT), logits)
            if self.amounts is not None:
                logits += threads.gather(self.amounts, places)
            if edits.banned_ids is not None:
                logits = jnp.where(tally & (1 << _BANNED) != 0, logits - jnp.inf, logits)
            threads.scatter(values, places + self.first, logits, inside)

        for ids in (*edits.histories, edits.added_ids, edits.banned_ids):
            self._each(ids, functools.partial(store, False))
        self._each(edits.bias_ids, functools.partial(store, True))

    def _each(self, ids: Ref | None, visit: Callable[..., None], *beside: Ref) -> None:
        """Calls `visit(ids, places among the tallies, inside, *entries)` on tiles of a list."""

        def place(ids: jax.Array, valid: jax.Array, *entries: jax.Array) -> None:
            places = self.patch.slots(ids)[1] - self.first
            inside = valid & (places >= 0) & (places < self.tallies.shape[1])
            visit(ids, jnp.where(inside, places, 0), inside, *entries)

        if ids is not None:
            _each_id(ids, self.size, place, *beside)


def _total_bias(ids: jax.Array, bias_ids: Ref, bias: Ref) -> jax.Array:
    """The sum of the biases of each of `ids`, in the order of the list."""

    def add(index: jax.Array, total: jax.Array) -> jax.Array:
        amount = tiles.own_row(bias, index)[...].astype(jnp.float32)
        return jnp.where(ids == bias_ids[index], total + amount, total)

    zeros = tiles.down(tiles.fill(0, jnp.float32), len(ids))
    return lax.fori_loop(0, bias_ids.shape[0], add, zeros)
