"""Paddle's `beam_search`: one step, in which every source owns its own number of prefixes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.ops.top_k import largest
from jaxdecode.paddle.arguments import check_scalar, drop_column, final_size, is_concrete


class BeamStep(NamedTuple):
    """The result of `jaxdecode.paddle.beam_search`."""

    selected_ids: jax.Array
    selected_scores: jax.Array
    parent_idx: jax.Array
    selected_lod: jax.Array


def beam_search(
    pre_ids: ArrayLike,
    pre_scores: ArrayLike,
    ids: ArrayLike | None,
    scores: ArrayLike,
    lod: ArrayLike,
    beam_size: int,
    end_id: ArrayLike,
    is_accumulated: bool = True,
    *,
    size: int | None = None,
    implementation: Implementation = "auto",
) -> BeamStep:
    """One step of beam search over ragged beams.

    Each source keeps its best `beam_size` candidates. On equal scores the later prefix wins, and
    within a prefix the earlier column. A source that selects only finished prefixes yields nothing.

    Args:
        pre_ids: int[prefixes], each prefix's last id. A prefix that ends in `end_id` is finished,
            and has one candidate: `end_id`, at its `pre_scores`.
        pre_scores: [prefixes].
        ids: int[prefixes, width], or None for the column number.
        scores: [prefixes, width].
        lod: int[sources + 1]. Source `s` owns prefixes `lod[s]:lod[s + 1]`, which may be none.
        beam_size: Static.
        end_id: The id that finishes a prefix.
        is_accumulated: Static. When False, a candidate scores `pre_scores + log(scores)`.
        size: The static length `n` of the result. `sources * beam_size` always suffices.
        implementation: As for `jaxdecode.top_k`.

    Returns:
        `(selected_ids[n, 1], selected_scores[n, 1], parent_idx[n], selected_lod[prefixes + 1])`,
        by parent and then by descending score. `selected_lod` is each prefix's offset in them.
        Padding is id -1, score -inf and parent -1. Under `jit`, a NaN score ranks first in its
        source, a bad `lod` makes every score NaN, and too small a `size` leaves
        `selected_lod[-1] > size`.

    Example:
        >>> from jaxdecode import paddle
        >>> scores = [[0.5, 0.125], [0.25, 0.75]]
        >>> step = paddle.beam_search([1, 2], [0.0, 0.0], [[4, 5], [6, 7]], scores, [0, 2], 2, 0)
        >>> step.selected_ids.tolist(), step.parent_idx.tolist(), step.selected_lod.tolist()
        ([[4], [7]], [0, 1], [0, 1, 2])
    """
    check = Checks("paddle.beam_search")
    scores = check.logits("scores", scores, "prefixes width")
    lod = check.ints("lod", drop_column(lod), "N")
    if not lod.size:
        raise check.error("lod", "an empty array", "one longer than the number of sources")
    beam_size = check.static_int("beam_size", beam_size, low=1)
    most = min((lod.size - 1) * beam_size, scores.size)
    step, lod_ok = _ragged_step(
        check.ints("pre_ids", drop_column(pre_ids), "prefixes"),
        check.floats("pre_scores", drop_column(pre_scores), "prefixes"),
        None if ids is None else check.ints("ids", ids, "prefixes width"),
        scores,
        lod,
        check_scalar(check, "end_id", end_id),
        beam_size=beam_size,
        is_accumulated=check.flag("is_accumulated", is_accumulated),
        size=most if size is None else check.static_int("size", size),
        backend=Backend.resolve(check, implementation, scores),
    )
    if not is_concrete(check, size, step.selected_scores):
        return step
    lod_ok, found, selected_lod = jax.device_get((lod_ok, step.selected_scores, step.selected_lod))
    if not lod_ok:
        raise check.error("lod", str(lod), f"ascending from 0 to the {len(scores)} prefixes")
    if np.isnan(found).any():
        raise check.error("every candidate's score", "NaN", "a number")
    n = final_size(check, size, selected_lod[-1])
    return BeamStep._make([*(x[:n] for x in step[:3]), step.selected_lod])


@functools.partial(jax.jit, static_argnames=("beam_size", "is_accumulated", "size", "backend"))
def _ragged_step(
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
    backend: Backend,
) -> tuple[BeamStep, jax.Array]:
    """The step, padded to `size`, and whether `lod` is valid."""
    prefixes, width = scores.shape
    pre_scores = pre_scores.astype(jnp.float32)[:, None]
    if not is_accumulated:
        scores = pre_scores + jnp.log(scores.astype(jnp.float32))

    # No prefix can place more than `beam_size` candidates, so only those need ranking.
    best, columns = largest(scores, min(beam_size, width), backend)
    tokens = columns if ids is None else jnp.take_along_axis(ids, columns, axis=1)
    finished = (pre_ids == end_id)[:, None]
    best = jnp.where(finished, pre_scores, best.astype(jnp.float32))
    tokens = jnp.where(finished, end_id, tokens)
    offered = ~finished | (jnp.arange(best.shape[1]) == 0)[None]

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
    rows = jnp.arange(prefixes, dtype=jnp.int32)
    source = jnp.searchsorted(lod[1:], rows, side="right")
    # Last key first. NaN ranks first, as in top_k, so that it shows in the result.
    keys = (-rows[:, None], -scores, ~jnp.isnan(scores), ~offered, source[:, None])
    order = jnp.lexsort([jnp.broadcast_to(key, scores.shape).ravel() for key in keys]).astype(
        jnp.int32
    )
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(order.size, dtype=order.dtype))
    selected = offered & (rank.reshape(scores.shape) - k * lod[source, None] < beam_size)
    goes_on = jnp.zeros(lod.size, bool).at[source].max((selected & ~finished).any(1))
    return selected & goes_on[source, None]
