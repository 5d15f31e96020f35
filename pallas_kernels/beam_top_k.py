"""Beam top-k in two launches: the summary, then a block per request that selects from it.

The block gets each beam's log-softmax normaliser from the summary, and selects over all the
beams at once. So it rereads about k groups of 128 for a request, not k for each beam.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import tiles
from pallas_kernels.portable.beams import beam_offset, continuation
from pallas_kernels.portable.ranking import MIN_FINITE_KEY, from_key, largest, to_key, total
from pallas_kernels.selector import Scratch, Selector
from pallas_kernels.summary import summarise
from pallas_kernels.tiles import Ref


class _BeamSelector(Selector):
    """Ranks by `continuation`, with each beam's shift and offset in `terms[beams, 2]`."""

    def __init__(
        self, x: Ref, maxima: Ref, scratch: Scratch, request: jax.Array, terms: Ref
    ) -> None:
        beams = terms.shape[0]
        super().__init__(x, maxima, scratch, first_row=request * beams, segments=beams)
        self.terms = terms
        self.dtype = jnp.float32

    def score(self, segment: Any, values: jax.Array) -> jax.Array:
        return continuation(values, self.terms[segment, 0], self.terms[segment, 1])


def beam_top_k(
    logits: jax.Array,
    beam_scores: jax.Array,
    shifts: jax.Array | None = None,
    *,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, ...]:
    requests, beams, width = logits.shape
    x = tiles.at_least_a_block(logits.reshape(requests * beams, width), -jnp.inf)
    maxima, *masses = summarise(x, scale=(lambda _: 1.0) if normalize else None)

    def select_beams(request: jax.Array, x: Ref, maxima: Ref, beam_scores: Ref, *refs: Ref) -> None:
        *extra, scores, parents, tokens, terms, scratch = refs

        def prepare(beam: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            row = request * beams + beam
            heads = tiles.load(maxima.at[row], tiles.COLUMNS)
            top = largest(to_key(heads))
            shift, log_mass = jnp.float32(0), jnp.float32(0)
            if normalize:
                shift = from_key(top)
                masses = tiles.load(extra[0].at[row], tiles.COLUMNS)
                log_mass = jnp.log(total(masses * jnp.exp(heads - shift)))
            elif shifts is not None:
                shift = extra[0][request, beam]
            offset, bad = beam_offset(beam_scores[request, beam], top, log_mass)
            terms[beam, 0], terms[beam, 1] = shift, offset
            best = to_key(continuation(from_key(top), shift, offset))
            return jnp.maximum(found[0], best), found[1] | bad

        top, bad = lax.fori_loop(0, beams, prepare, (jnp.int32(MIN_FINITE_KEY), jnp.bool_(False)))
        selector = _BeamSelector(x, maxima, scratch, request, terms)
        listed = lax.cond(
            bad, lambda: jnp.int32(0), lambda: selector.shortlist(k, top, MIN_FINITE_KEY)
        )

        def write(rank: jax.Array, parent: Any, token: Any, score: jax.Array) -> None:
            scores[request, rank] = score
            parents[request, rank] = jnp.int32(parent)
            tokens[request, rank] = jnp.int32(token)

        selector.emit(k, listed, lambda rank, i, score: write(rank, *selector.split(i), score))
        unfilled = jnp.where(bad, jnp.float32(jnp.nan), -jnp.inf)
        pl.loop(jnp.minimum(listed, k), k)(lambda rank: write(rank, -1, -1, unfilled))

    return tiles.launch(
        select_beams,
        tuple(jax.ShapeDtypeStruct((requests, k), t) for t in (jnp.float32, jnp.int32, jnp.int32)),
        {"request": requests},
        [plgpu.SMEM((beams, 2), jnp.float32), Scratch.of(k)],
    )(x, maxima, beam_scores, *(masses if shifts is None else [shifts]))
