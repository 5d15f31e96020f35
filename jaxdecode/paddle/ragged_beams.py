"""One step of beam search in which every source owns its own number of prefixes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.implementation import Implementation
from jaxdecode.ops.top_k import top_k


class BeamStep(NamedTuple):
    """The result of `jaxdecode.paddle.beam_search`."""

    selected_ids: jax.Array
    selected_scores: jax.Array
    parent_idx: jax.Array
    selected_lod: jax.Array


@functools.partial(
    jax.jit, static_argnames=("beam_size", "is_accumulated", "size", "implementation")
)
def ragged_beam_step(
    pre_ids: jax.Array,
    pre_scores: jax.Array,
    ids: jax.Array | None,
    scores: jax.Array,
    lod: jax.Array,
    end_id: jax.Array,
    *,
    beam_size: int,
    is_accumulated: bool,
    size: int,
    implementation: Implementation,
) -> tuple[BeamStep, jax.Array]:
    """The step, padded to `size`, and whether `lod` is valid."""
    prefixes, width = scores.shape
    pre_scores = pre_scores.astype(jnp.float32)[:, None]
    if not is_accumulated:
        scores = pre_scores + jnp.log(scores.astype(jnp.float32))

    # No prefix can place more than `beam_size` candidates, so only those need ranking.
    best, columns = top_k(scores, min(beam_size, width), implementation=implementation)
    tokens = columns if ids is None else jnp.take_along_axis(ids, columns, axis=1)
    finished = (pre_ids == end_id)[:, None]
    best = jnp.where(finished, pre_scores, best.astype(jnp.float32))
    tokens = jnp.where(finished, end_id, tokens)
    offered = ~finished | (jnp.arange(best.shape[1]) == 0)

    lod_ok = (lod[0] == 0) & (lod[-1] == prefixes) & (lod[:-1] <= lod[1:]).all()
    selected = _select(jax.lax.stop_gradient(best), offered, finished, lod, beam_size) & lod_ok

    # Row by row, the candidates are already in the output's order: by parent, then by score.
    place = jnp.where(selected, selected.cumsum().reshape(selected.shape) - 1, size)
    parents = jax.lax.broadcasted_iota(jnp.int32, best.shape, 0)

    def compact(values: jax.Array, padding: jax.Array | int) -> jax.Array:
        return jnp.full(size, padding, values.dtype).at[place].set(values, mode="drop")

    return BeamStep(
        compact(tokens, -1)[:, None],
        compact(best, jnp.where(lod_ok, -jnp.inf, jnp.nan))[:, None],
        compact(parents, -1),
        jnp.cumulative_sum(selected.sum(1), dtype=jnp.int32, include_initial=True),
    ), lod_ok


def _select(
    scores: jax.Array, offered: jax.Array, finished: jax.Array, lod: jax.Array, beam_size: int
) -> jax.Array:
    """Marks the best `beam_size` of each source among the candidates `[prefixes, k]`."""
    prefixes, k = scores.shape
    rows = jnp.arange(prefixes)
    source = jnp.searchsorted(lod[1:], rows, side="right")
    # Last key first. NaN ranks first, as in top_k, so that it shows in the result.
    keys = (-rows[:, None], -scores, ~jnp.isnan(scores), ~offered, source[:, None])
    order = jnp.lexsort([jnp.broadcast_to(key, scores.shape).ravel() for key in keys])
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype))
    selected = offered & (rank.reshape(scores.shape) - k * lod[source, None] < beam_size)
    goes_on = jnp.zeros(lod.size, bool).at[source].max((selected & ~finished).any(1))
    return selected & goes_on[source, None]
