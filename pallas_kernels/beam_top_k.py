"""Beam top-k in two launches: the summary, then a block per request that selects from it.

The block gets each beam's log-softmax normaliser from the summary, and selects over all the
beams at once. So it rereads about k groups of 128 for a request, not k for each beam.

That block takes its beams in turn, at about 2 us each on an H100. So XLA scores many short rows, as
in a search of a catalogue, and the top-k kernel selects from those scores.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdecode.sampling.beams import beam_offset, continuation, from_stored_scores
from jaxdecode.sampling.ranking import ABSENT, MAX_WIDTH, MIN_ORDINAL, from_ordinal, to_ordinal
from pallas_kernels import threads, threshold, tiles
from pallas_kernels.order import Order
from pallas_kernels.overlay import Overlay
from pallas_kernels.selector import Selector, launch_selection
from pallas_kernels.summary import load_summary, summarise, summarise_edited
from pallas_kernels.sweep import Rows
from pallas_kernels.tiles import THREADS, Ref, largest, total
from pallas_kernels.top_k import top_k

# The threshold is guessed from one tile, which takes the best of all the beams at each place. Beams
# favour the same groups, so each is turned by this many threads from the last, to hide fewer.
_TURN = 37
# From this many beams, and up to this width, storing the scores costs less than the turns do.
_MANY_BEAMS, _SHORT_ROW = 32, 4096


class _Beams(Rows):
    """Ranks by `continuation`, given each beam's shift and offset."""

    def __init__(self, *args: Any, terms: tuple[Ref, Ref]) -> None:
        super().__init__(*args)
        self.terms = terms

    def score(self, segment: Any, values: jax.Array) -> jax.Array:
        def look_up(ref: Ref) -> jax.Array:
            if jnp.ndim(segment) == 0:
                return ref[segment]
            found = threads.gather(ref, segment)
            return found if found.ndim == values.ndim else tiles.down(found, len(values))

        return continuation(values, *map(look_up, self.terms))


def beam_top_k(
    logits: jax.Array,
    beam_scores: jax.Array,
    bitmask: jax.Array | None = None,
    shifts: jax.Array | None = None,
    *,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, ...]:
    requests, beams, width = logits.shape
    if beams >= _MANY_BEAMS and width <= _SHORT_ROW and beams * width <= MAX_WIDTH:
        return from_stored_scores(
            top_k, _log_masses, logits, beam_scores, bitmask, shifts, k, normalize
        )
    x = tiles.at_least_a_block(logits.reshape(requests * beams, width), -jnp.inf)
    overlay, whole = Overlay(), None  # `whole` is the summary that the log-softmax needs.
    if bitmask is not None:
        overlay = Overlay(bitmask=bitmask.reshape(len(x), -1))
        (maxima, _), whole = summarise_edited(x, overlay, None, raw=True)
    elif normalize:
        maxima, _ = whole = summarise(x, scale=lambda _: 1.0)
    else:
        [maxima] = summarise(x)
    height, blocks = maxima.shape[1] // THREADS, pl.cdiv(k, THREADS)

    def select_beams(request: jax.Array, x: Ref, maxima: Ref, inputs: Any, *refs: Ref) -> None:
        beam_scores, shifts, whole, overlay = inputs
        scores, parents, tokens, terms, scratch, crew = refs

        def prepare(beam: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            load = functools.partial(load_summary, row=request * beams + beam, turn=beam * _TURN)
            values = load(maxima)
            unmasked = values if bitmask is None else load(whole[0])
            top = largest(to_ordinal(unmasked))
            shift, log_mass = jnp.float32(0), jnp.float32(0)
            if normalize:
                shift = from_ordinal(top)
                log_mass = jnp.log(total(load(whole[1]) * jnp.exp(unmasked - shift)))
            elif shifts is not None:
                shift = shifts[request, beam]
            offset, bad = beam_offset(beam_scores[request, beam], top, log_mass)
            terms[0][beam], terms[1][beam] = shift, offset
            ordinals = to_ordinal(continuation(values, shift, offset))
            return jnp.maximum(found[0], ordinals), found[1] | bad

        start = tiles.down(tiles.fill(ABSENT), height), jnp.bool_(False)
        ordinals, bad = lax.fori_loop(0, beams, prepare, start)
        order = Order(jnp.float32, largest(ordinals))
        overlay = overlay.of_row(request) if beams == 1 else overlay
        rows = _Beams(x, maxima, request * beams, order, scratch, crew, beams, overlay, terms=terms)

        def write(rank: jax.Array, where: jax.Array, *fields: jax.Array) -> None:
            for ref, field in zip((scores, parents, tokens), fields, strict=True):
                threads.scatter(ref.at[request], rank, field, where)

        def write_found(
            rank: jax.Array, ids: jax.Array, score: jax.Array, where: jax.Array
        ) -> None:
            parent, token = rows.split(ids)
            write(rank, where, score, tiles.fill(0) + parent, token)

        groups = min(beams * rows.groups, height * THREADS)
        selector = Selector(
            rows, scratch, functools.partial(threshold.guess, order, ordinals, groups)
        )
        count = lax.cond(
            ~bad & (order.top >= MIN_ORDINAL),
            lambda: selector.best(k, MIN_ORDINAL, write_found),
            lambda: jnp.int32(0),
        )
        unfilled = tiles.fill(0, jnp.float32) + jnp.where(bad, jnp.float32(jnp.nan), -jnp.inf)

        @pl.loop(0, tiles.steps(k - count, THREADS))
        def _(block: jax.Array) -> None:
            rank = count + block * THREADS + tiles.lanes()
            write(rank, rank < k, unfilled, tiles.fill(-1), tiles.fill(-1))

    return launch_selection(
        select_beams,
        tuple(jax.ShapeDtypeStruct((requests, k), t) for t in (jnp.float32, jnp.int32, jnp.int32)),
        {"request": requests},
        maxima.shape[1],
        (plgpu.SMEM((beams,), jnp.float32),) * 2,
        segments=beams,
        blocks=blocks,
    )(x, maxima, (beam_scores, shifts, whole, overlay))


def _log_masses(logits: jax.Array, maxima: jax.Array) -> jax.Array:
    return jnp.log(jnp.exp(logits - maxima[..., None]).sum(-1))
