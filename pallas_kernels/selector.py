"""One block's access to summarised rows: it revisits only the groups that can matter.

`list_groups` lists the groups that reach a cut, and `fold` reloads them, 32 at a time. On those,
`shortlist` finds the k best tokens:

1. The k best groups hold them. Search the summary for a cut with k groups, or a few more.
2. Search those groups for a cut with k tokens, or a few more. The first try usually does.
3. Compare every listed token with every other, for its rank and the mass ahead of it.

A block may select from several rows together, as from the beams of a request. An id is then
`segment * stride + token`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.compact import Compactor
from pallas_kernels.portable.ranking import ABSENT, GROUP, Cut, Tally, search, to_key, total
from pallas_kernels.tiles import SLAB, THREADS, Ref

# How many more than k a search may settle for, before rounding up to a whole slab or block.
_SPARE_GROUPS = 4
_SPARE_TOKENS = 32
_FETCHES = 8  # Scalar loads in flight.
_WARPS = 4


def _round_up(x: Any, multiple: int) -> Any:
    return (x + (multiple - 1)) & -multiple


def group_capacity(k: Any) -> Any:
    return _round_up(k + _SPARE_GROUPS, SLAB)


def token_capacity(k: Any) -> Any:
    return _round_up(k + _SPARE_TOKENS, THREADS)


class Scratch(NamedTuple):
    """Shared memory. From `ids` on, it is the shortlist, by slot."""

    compactor: Compactor
    groups: Ref  # The first id of each listed group.
    ids: Ref
    keys: Ref
    values: Ref  # Scores, or in the sampler weights.
    rank: Ref
    before: Ref

    @staticmethod
    def of(k: int, groups: int = 0) -> "Scratch":
        def buffer(size: int, dtype: Any) -> Any:
            return plgpu.SMEM((size + THREADS,), dtype)  # Lists are written in whole blocks.

        dtypes = jnp.int32, jnp.int32, jnp.float32, jnp.int32, jnp.float32
        return Scratch(
            Compactor.scratch(),
            buffer(max(groups, group_capacity(k)), jnp.int32),
            *(buffer(token_capacity(k), dtype) for dtype in dtypes),
        )


class Selector:
    """Selects from `segments` consecutive rows of `x`, beginning at `first_row`.

    Subclasses may rank by a score of the value, which must not decrease with it.
    """

    def __init__(
        self, x: Ref, maxima: Ref, scratch: Scratch, first_row: jax.Array, segments: int = 1
    ) -> None:
        self.x, self.maxima, self.scratch = x, maxima, scratch
        self.first_row, self.segments = first_row, segments
        self.width, self.height = x.shape[1], maxima.shape[1]
        self.stride = self.height * THREADS * GROUP
        self.dtype = x.dtype  # What scores are rounded to.
        scratch.compactor.reset()

    def score(self, segment: Any, values: jax.Array) -> jax.Array:
        return values.astype(jnp.float32)

    def key(self, scores: jax.Array) -> jax.Array:
        return to_key(scores)

    def split(self, ids: jax.Array) -> tuple[Any, jax.Array]:
        """The segments and tokens of `ids`."""
        if self.segments == 1:
            return 0, ids
        return lax.div(ids, self.stride), lax.rem(ids, self.stride)

    def heads(self, segment: Any, rows: slice | None = None) -> tuple[jax.Array, jax.Array]:
        """The key of each group's best token, and its first id, for rows of the summary."""
        rows = rows or slice(0, self.height)
        maxima = tiles.load(self.maxima.at[self.first_row + segment, rows], tiles.COLUMNS)
        tokens = (tiles.positions(maxima.shape[0]) + rows.start * THREADS) * GROUP
        keys = jnp.where(tokens < self.width, self.key(self.score(segment, maxima)), ABSENT)
        return keys, tokens + segment * self.stride

    def over_segments(self, step: Callable[[Any, Any], Any], init: Any) -> Any:
        return step(0, init) if self.segments == 1 else lax.fori_loop(0, self.segments, step, init)

    def list_groups(self, cut: Cut) -> jax.Array:
        """Lists the groups that reach `cut`, and returns how many there are."""
        compactor, listed = self.scratch.compactor, self.scratch.groups

        def add(segment: Any, length: jax.Array) -> jax.Array:
            for top in range(0, self.height, SLAB):
                mask = cut.keeps(*self.heads(segment, slice(top, min(top + SLAB, self.height))))

                def first_id(row: jax.Array, column: jax.Array, top: int = top) -> jax.Array:
                    return ((top + row) * THREADS + column) * GROUP + segment * self.stride

                length = compactor.append(mask, first_id, listed, length)
            return length

        length = self.over_segments(add, jnp.int32(0))
        listed[pl.ds(length, THREADS)] = tiles.fill(0)  # The last slab reads past the end.
        return length

    def window(self, first: jax.Array) -> jax.Array:
        """Where the load of a group starts: the last overlaps its neighbour, to stay in the row."""
        if self.width % GROUP == 0:
            return first
        return first - jnp.maximum(self.split(first)[1] - (self.width - GROUP), 0)

    def load_group(self, first: jax.Array) -> jax.Array:
        segment, start = self.split(self.window(first))
        return self.score(segment, tiles.load_lanes(self.x.at[self.first_row + segment], start))

    def fold(self, groups: jax.Array, step: Callable[..., Any], init: Any) -> Any:
        """Folds `step(slot, keys, ids, carry)` over slabs of the `groups` listed groups."""
        listed = self.scratch.groups

        def load_slab(slab: jax.Array, carry: Any) -> Any:
            slot = slab * SLAB
            scores = tiles.stack([self.load_group(listed[slot + i]) for i in range(SLAB)])
            firsts = tiles.load_across(listed, slot)
            ids = self.window(firsts) + tiles.iota(scores.shape, 1)
            present = tiles.iota(scores.shape, 0) < groups - slot
            if self.width % GROUP:
                present &= ids >= firsts
            return step(slot, jnp.where(present, self.key(scores), ABSENT), ids, carry)

        return lax.fori_loop(0, tiles.steps(groups, SLAB), load_slab, init)

    def shortlist(
        self,
        k: Any,
        top: jax.Array,
        floor: int,
        weigh: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """Lists and ranks at least the `k` best tokens with keys from `floor` to `top`.

        Returns how many it listed: fewer than `k` only if there are no more. With `weigh`, which
        maps keys to weights, it also sums the weight ahead of each.
        """

        def find(count: Callable[[Cut], jax.Array], floor: Any, capacity: Any) -> Any:
            return search(
                lambda cut: Tally(count(cut), jnp.float32(0)),
                lambda tally: tally.tokens >= k,
                floor=floor,
                top=top,
                size=self.segments * self.stride,
                dtype=self.dtype,
                settle_for=capacity,
            )

        cut, _ = find(self._count_groups, floor, group_capacity(k))
        groups = self.list_groups(cut)
        capacity = token_capacity(k)
        # Each probe lists what it finds, if that fits, and the last probe is the one that does.
        _, tally = find(lambda cut: self._list_tokens(cut, groups, capacity), cut.key, capacity)
        blocks = tiles.steps(tally.tokens, THREADS)
        pl.loop(0, blocks)(lambda block: self._fetch(block * THREADS, tally.tokens, weigh))
        pl.loop(0, blocks)(lambda block: self._rank(block * THREADS, tally.tokens, bool(weigh)))
        return tally.tokens

    def emit(self, k: int, listed: jax.Array, write: Callable[..., None]) -> None:
        """Calls `write(rank, id, score)` for the `k` best. It may use scalar operations only."""
        s = self.scratch

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            @pl.loop(0, tiles.steps(listed - warp, _WARPS))
            def _(i: jax.Array) -> None:
                slot = i * _WARPS + warp
                rank = s.rank[slot]
                pl.when(rank < k)(lambda: write(rank, s.ids[slot], s.values[slot]))

    def _count_groups(self, cut: Cut) -> jax.Array:
        def add(segment: Any, counts: jax.Array) -> jax.Array:
            return counts + cut.keeps(*self.heads(segment)).astype(jnp.int32).sum(0)

        return total(self.over_segments(add, tiles.fill(0)))

    def _list_tokens(self, cut: Cut, groups: jax.Array, capacity: Any) -> jax.Array:
        s = self.scratch

        def add(slot: jax.Array, keys: jax.Array, ids: jax.Array, length: jax.Array) -> jax.Array:
            def token_id(row: jax.Array, column: jax.Array) -> jax.Array:
                own = tiles.iota(keys.shape, 0) == tiles.down(row)
                first = jnp.where(own, tiles.load_across(s.groups, slot), 0).sum(0)
                return self.window(first) + column

            mask = cut.keeps(keys, ids)
            longer = length + total(mask)

            @pl.when((longer > length) & (longer <= capacity))
            def _() -> None:
                s.compactor.append(mask, token_id, s.ids, length)

            return longer

        length = self.fold(groups, add, jnp.int32(0))
        s.ids[pl.ds(jnp.minimum(length, capacity), THREADS)] = tiles.fill(0)
        return length

    def _fetch(self, start: jax.Array, listed: jax.Array, weigh: Callable[..., Any] | None) -> None:
        """Loads the scores of a block of the list. Each thread makes every load, and keeps one."""
        s = self.scratch

        def fetch(step: jax.Array, scores: jax.Array) -> jax.Array:
            for i in range(_FETCHES):
                lane = step * _FETCHES + i
                segment, token = self.split(s.ids[start + lane])
                score = self.score(segment, self.x[self.first_row + segment, token])
                scores = jnp.where(tiles.lanes() == lane, score, scores)
            return scores

        count = jnp.minimum(listed - start, THREADS)
        scores = lax.fori_loop(0, tiles.steps(count, _FETCHES), fetch, tiles.fill(0, jnp.float32))
        keys = jnp.where(tiles.lanes() < count, self.key(scores), ABSENT)
        s.keys[pl.ds(start, THREADS)] = keys
        s.values[pl.ds(start, THREADS)] = weigh(keys) if weigh else scores

    def _rank(self, start: jax.Array, listed: jax.Array, weighted: bool) -> None:
        s = self.scratch
        keys, ids = (tiles.down(tiles.load_lanes(ref, start)) for ref in (s.keys, s.ids))

        def compare(slab: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            others = [tiles.load_across(ref, slab * SLAB) for ref in (s.keys, s.ids)]
            ahead = Cut(keys, ids - 1).keeps(*others)
            terms = [ahead.astype(jnp.int32)]
            if weighted:
                terms.append(jnp.where(ahead, tiles.load_across(s.values, slab * SLAB), 0.0))
            return [so_far + term.sum(0) for so_far, term in zip(sums, terms, strict=True)]

        outputs = [s.rank, s.before] if weighted else [s.rank]
        zeros = [tiles.fill(0, ref.dtype) for ref in outputs]
        sums = lax.fori_loop(0, tiles.steps(listed, SLAB), compare, zeros)
        for ref, result in zip(outputs, sums, strict=True):
            ref[pl.ds(start, THREADS)] = result
