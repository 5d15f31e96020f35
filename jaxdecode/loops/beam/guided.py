"""A step of beam search under an automaton. Each live beam has a state, and a dead one `DEAD`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.automata.guide import Guide
from jaxdecode.core.rows import each_row
from jaxdecode.loops.beam.advance import BeamState, extend
from jaxdecode.ops.beam_top_k import BeamCandidates
from jaxdecode.sampling.automaton import DEAD, Edges
from jaxdecode.sampling.transforms import any_row

# (beam_scores[B, K], bitmask[B, K, W]) -> the best continuations that the bitmask allows
Ranker = Callable[[jax.Array, jax.Array], BeamCandidates]


def first_states(guide: Guide, index: jax.Array, beams: BeamState) -> jax.Array:
    starts = guide.start(jnp.broadcast_to(index, beams.done.shape))
    return jnp.where(beams.scores > -jnp.inf, starts[:, None], DEAD)


def advance_guided(
    guide: Guide, beams: BeamState, states: jax.Array, rank: Ranker
) -> tuple[BeamState, jax.Array]:
    """The beams and their `states[B, K]`, one token on."""
    eos_ids = beams.eos_ids[:, None]
    is_last = beams.length + 1 >= beams.tokens.shape[2]

    def follow(parents: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        place = guide.follow(each_row(_of_parents, states, parents), tokens)
        return place.state, place.ends(eos_ids) & (tokens >= 0)

    # A beam that is not accepted by the last step is dropped, so it must not take a place.
    kind = jnp.where(is_last, jnp.int32(Edges.TO_ACCEPTING.value), Edges.ALL.value)
    best = rank(beams.scores, guide.allowed(states, eos_ids, kind[:, None]))
    _, spelt = follow(best.parents, best.tokens)

    # With no EOS, any number of the best may end here. Then the beams that go on are ranked apart.
    has_ends = spelt.any(1) & ~is_last

    def ranked_apart() -> BeamCandidates:
        bitmask = guide.allowed(
            states, eos_ids, jnp.where(has_ends, Edges.TO_MORE.value, kind)[:, None]
        )
        return rank(jnp.where((bitmask != 0).any(2), beams.scores, -jnp.inf), bitmask)

    beams = extend(
        beams, best, spelt, lax.cond(any_row(has_ends.any()), ranked_apart, lambda: best)
    )
    states, _ = follow(beams.parents, beams.next_tokens)
    return beams, jnp.where(beams.scores > -jnp.inf, states, DEAD)


def _of_parents(states: jax.Array, parents: jax.Array) -> jax.Array:
    return states[jnp.maximum(parents, 0)]
