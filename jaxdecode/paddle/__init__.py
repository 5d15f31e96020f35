"""Four operators of Paddle, PaddleNLP and FastDeploy, under their own names and arguments.

Arrays of lengths and offsets may be `[B]` or `[B, 1]`. Where the length of a result depends on the
data, a function follows `jnp.nonzero`: on concrete values it returns the exact length and raises
on bad data, and under `jit` or `vmap` it needs a static `size` and pads to it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.checks import INT32_MAX, ArrayLike, Checks
from jaxdecode.core.export import register_types
from jaxdecode.core.implementation import IMPLEMENTATIONS, Implementation
from jaxdecode.ops.min_p import min_p_filter
from jaxdecode.ops.padding import BAD, EMPTY, gather_rows
from jaxdecode.ops.split_fuse import locate_items, split_fuse
from jaxdecode.paddle.ragged_beams import BeamStep, ragged_beam_step

__all__ = ["beam_search", "get_mm_split_fuse", "min_p_sampling", "rebuild_padding_v2", "split_grid"]

_PATCHES_PER_TOKEN = 4  # FastDeploy's vision models merge each 2 x 2 block of patches.
_FRAMES_PER_ITEM = 2


class ImageChunks(NamedTuple):
    """The result of `get_mm_split_fuse`."""

    image_counts: jax.Array
    chunk_lens: jax.Array


register_types([BeamStep, ImageChunks], "jaxdecode.paddle")


def min_p_sampling(
    probs: ArrayLike, min_p: ArrayLike, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Zeroes the probabilities below `min_p * max(row)`. It neither samples nor renormalises.

    Args:
        probs: [B, V].
        min_p: [B] or [1], from 0 to 1.
        implementation: As for `jaxdecode.min_p_filter`.

    Returns:
        [B, V], in the dtype of `probs`.

    Example:
        >>> from jaxdecode import paddle
        >>> paddle.min_p_sampling([[0.5, 0.375, 0.125]], [0.5]).tolist()
        [[0.5, 0.375, 0.0]]
    """
    check = Checks("paddle.min_p_sampling")
    probs = check.logits("probs", probs)
    min_p = check.reals("min_p", _drop_column(min_p, probs.ndim - 1), low=0, high=1)
    check.choice("implementation", implementation, IMPLEMENTATIONS)
    return min_p_filter(probs, min_p, implementation=implementation)


def rebuild_padding_v2(
    tmp_out: ArrayLike,
    cum_offsets: ArrayLike,
    seq_lens_decoder: ArrayLike,
    seq_lens_encoder: ArrayLike,
    max_input_length: ArrayLike,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Takes one row of a packed batch for each slot.

    Args:
        tmp_out: [tokens, D].
        cum_offsets: int[B], the padding removed before each slot. Slot `b` starts at row
            `b * max_input_length - cum_offsets[b]`.
        seq_lens_decoder: int[B]. A slot where it is not 0 gives its first row.
        seq_lens_encoder: int[B]. Any other slot gives the last of this many rows, or zeros for 0.
        max_input_length: The length that the slots were padded to.
        implementation: As for `jaxdecode.rebuild_padding`.

    Returns:
        [B, D]. A slot whose row lies outside `tmp_out` gets NaN.

    Example:
        >>> from jaxdecode import paddle
        >>> rows = [[1.0], [2.0], [3.0]]
        >>> paddle.rebuild_padding_v2(rows, [0, 2, 5], [0, 7, 0], [2, 0, 0], 4).tolist()
        [[2.0], [3.0], [0.0]]
    """
    check = Checks("paddle.rebuild_padding_v2")
    tmp_out = check.floats("tmp_out", tmp_out, "tokens D")
    offsets = check.ints("cum_offsets", _drop_column(cum_offsets), "B", low=0)
    decoder = check.ints("seq_lens_decoder", _drop_column(seq_lens_decoder), "B", low=0)
    encoder = check.ints("seq_lens_encoder", _drop_column(seq_lens_encoder), "B", low=0)
    longest = INT32_MAX // max(offsets.size, 1)
    length = _scalar(check, "max_input_length", max_input_length, low=0, high=longest)
    check.choice("implementation", implementation, IMPLEMENTATIONS)
    return _rebuild(tmp_out, offsets, decoder, encoder, length, implementation)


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
    lod = check.ints("lod", _drop_column(lod), "N")
    if not lod.size:
        raise check.error("lod", "an empty array", "one longer than the number of sources")
    beam_size = check.static_int("beam_size", beam_size, low=1)
    check.choice("implementation", implementation, IMPLEMENTATIONS)
    most = min((lod.size - 1) * beam_size, scores.size)
    step, lod_ok = ragged_beam_step(
        check.ints("pre_ids", _drop_column(pre_ids), "prefixes"),
        check.floats("pre_scores", _drop_column(pre_scores), "prefixes"),
        None if ids is None else check.ints("ids", ids, "prefixes width"),
        scores,
        lod,
        _scalar(check, "end_id", end_id),
        beam_size=beam_size,
        is_accumulated=check.flag("is_accumulated", is_accumulated),
        size=most if size is None else check.static_int("size", size),
        implementation=implementation,
    )
    if not _is_concrete(check, size, step.selected_scores):
        return step
    lod_ok, found, selected_lod = jax.device_get((lod_ok, step.selected_scores, step.selected_lod))
    if not lod_ok:
        raise check.error("lod", str(lod), f"ascending from 0 to the {len(scores)} prefixes")
    if np.isnan(found).any():
        raise check.error("every candidate's score", "NaN", "a number")
    n = _final_size(check, size, selected_lod[-1])
    return BeamStep._make([*(x[:n] for x in step[:3]), step.selected_lod])


def get_mm_split_fuse(
    input_ids: ArrayLike,
    image_type_ids: Any,
    image_token_sum: Any,
    grid_thw: ArrayLike,
    image_token_id: ArrayLike,
    img_total: ArrayLike,
    batch_idx: Any,
    seq_len: ArrayLike,
    split_fuse_img_size: Any,
    split_fuse_text_size: ArrayLike,
    max_chunk_token_size: Any,
    *,
    size: int | None = None,
) -> ImageChunks:
    """Cuts a prompt of text and image tokens into prefill chunks, without cutting an image.

    It is `jaxdecode.split_fuse` with `policy="extend"`, so a chunk can exceed its budget.
    `image_type_ids`, `batch_idx`, `split_fuse_img_size` and `max_chunk_token_size` have no effect,
    here or in FastDeploy. `image_token_sum` follows from `input_ids`, and is not read either.

    Args:
        input_ids: int[L], the prompt.
        image_type_ids: Unused.
        image_token_sum: Unused.
        grid_thw: int[N, 3] or int[3 * N], as from `split_grid`. Each `(t, h, w)` is one item of
            `h * w / 4` tokens, whatever its `t`.
        image_token_id: The id of an image token. Items take up its runs in order.
        img_total: The number of items. Any further rows of `grid_thw` are padding.
        batch_idx: Unused.
        seq_len: The length of the prompt. Any further `input_ids` are padding.
        split_fuse_img_size: Unused.
        split_fuse_text_size: The token budget of a chunk.
        max_chunk_token_size: Unused.
        size: The static length `n` of the result. `ceil(L / split_fuse_text_size)` always suffices.

    Returns:
        `(image_counts[n], chunk_lens[n])`, int32 and padded with 0. Under `jit`, image tokens
        that do not match the grid, or too small a `size`, give no chunks at all.

    Example:
        >>> from jaxdecode import paddle
        >>> ids = [1, 9, 9, 9, 9, 2, 3]
        >>> chunks = paddle.get_mm_split_fuse(ids, None, None, [1, 4, 4], 9, 1, 0, 7, 0, 3, 0)
        >>> chunks.image_counts.tolist(), chunks.chunk_lens.tolist()
        ([1, 0], [5, 2])
    """
    check = Checks("paddle.get_mm_split_fuse")
    input_ids = check.ints("input_ids", input_ids, "L")
    grid = _grid(check, grid_thw)
    token_id = _scalar(check, "image_token_id", image_token_id, low=0)
    total = _scalar(check, "img_total", img_total, low=0, high=len(grid))
    seq_len = _scalar(check, "seq_len", seq_len, low=0, high=input_ids.size)
    budget = _scalar(check, "split_fuse_text_size", split_fuse_text_size, low=1)
    starts, lens, ok = _locate_images(input_ids, grid, token_id, total, seq_len)

    concrete = _is_concrete(check, size, ok, budget)
    if concrete and not ok:
        got = f"{(input_ids[:seq_len] == token_id).sum()} in a prompt of seq_len = {seq_len}"
        need = f"unbroken runs for the img_total = {total} items of grid_thw, {lens.sum()} in all"
        raise check.error("the image tokens", got, need)
    if concrete:
        room = -(-input_ids.size // check.static_int("split_fuse_text_size", budget, low=1))
    else:
        room = check.static_int("size", size)
    chunks = split_fuse(seq_len, starts, lens, budget=budget, max_chunks=room, policy="extend")
    n = _final_size(check, size, chunks.count) if concrete else room
    return ImageChunks(
        *(jnp.pad(x[:n] * ok, (0, max(n - room, 0))) for x in (chunks.items, chunks.lens))
    )


def split_grid(grid_thw: ArrayLike, *, size: int | None = None) -> jax.Array:
    """Cuts each video into groups of two frames, the last of one if their number is odd.

    Args:
        grid_thw: int[videos, 3] or int[3 * videos], a `(t, h, w)` for each video or image.
        size: The static length `N` of the result. Under `jit`, groups beyond it are dropped.

    Returns:
        int32[N, 3], padded with rows of 0.

    Example:
        >>> from jaxdecode import paddle
        >>> paddle.split_grid([[5, 4, 6]]).tolist()
        [[2, 4, 6], [2, 4, 6], [1, 4, 6]]
    """
    check = Checks("paddle.split_grid")
    grid = _grid(check, grid_thw)
    groups = -(-jnp.maximum(grid[:, 0], 0) // _FRAMES_PER_ITEM)
    if _is_concrete(check, size, groups):
        _grid(check, jax.device_get(grid))
        return _split_grid(grid, groups, _final_size(check, size, groups.sum()))
    return _split_grid(grid, groups, check.static_int("size", size))


@functools.partial(jax.jit, static_argnames="implementation")
def _rebuild(
    packed: jax.Array,
    offsets: jax.Array,
    decoder: jax.Array,
    encoder: jax.Array,
    length: jax.Array,
    implementation: Implementation,
) -> jax.Array:
    start = jnp.arange(offsets.size, dtype=jnp.int32) * length - offsets
    span = jnp.where(decoder != 0, 1, encoder)
    inside = (start >= 0) & (span > 0) & (span <= len(packed) - start)
    index = jnp.where(inside, start + span - 1, jnp.where(span == 0, EMPTY, BAD))
    return gather_rows(packed, index, implementation=implementation)


@jax.jit
def _locate_images(
    input_ids: jax.Array, grid: jax.Array, token_id: jax.Array, total: jax.Array, seq_len: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    _, h, w = jnp.where(jnp.arange(len(grid)) < total, grid.T, 0)
    lens = h * w // _PATCHES_PER_TOKEN
    prompt = jnp.where(jnp.arange(input_ids.size) < seq_len, input_ids, ~token_id)
    starts, ok = locate_items(prompt, lens, placeholder_id=token_id)
    ok &= ((h >= 0) & (w >= 0) & (w <= INT32_MAX // jnp.maximum(h, 1))).all()
    ok &= (total >= 0) & (total <= len(grid)) & (seq_len >= 0) & (seq_len <= input_ids.size)
    return starts, lens, ok


@functools.partial(jax.jit, static_argnames="size")
def _split_grid(grid: jax.Array, groups: jax.Array, size: int) -> jax.Array:
    firsts = jnp.cumulative_sum(groups, include_initial=True)
    rows = jnp.arange(size, dtype=jnp.int32)
    video = jnp.searchsorted(firsts, rows, side="right") - 1
    split = jnp.pad(grid, ((0, 1), (0, 0)))[video]  # Rows past the last group take the zeros.
    frames_left = split[:, 0] - _FRAMES_PER_ITEM * (rows - firsts[video])
    return split.at[:, 0].set(jnp.clip(frames_left, 0, _FRAMES_PER_ITEM))


def _drop_column(value: Any, rank: int = 1) -> Any:
    """`value` without a last axis of 1 beyond `rank`. Paddle keeps most vectors as `[B, 1]`."""
    try:
        shape = value.shape if hasattr(value, "shape") else np.shape(value)
    except (TypeError, ValueError):
        return value  # The checks that follow say what is wrong with it.
    if len(shape) != rank + 1 or shape[-1] != 1:
        return value
    return value[..., 0] if hasattr(value, "shape") else np.asarray(value)[..., 0].tolist()


def _scalar(check: Checks, name: str, value: ArrayLike, **bounds: int) -> jax.Array:
    return check.ints(name, _drop_column(value, 0), "", **bounds)


def _grid(check: Checks, grid_thw: ArrayLike) -> jax.Array:
    grid = check.ints("grid_thw", grid_thw, "*", low=0)
    if grid.size % 3 or not (grid.ndim == 1 or grid.shape[1:] == (3,)):
        raise check.error("grid_thw", f"shape {grid.shape}", "of shape [N, 3] or [3 * N]")
    return grid.reshape(grid.size // 3, 3)


def _is_concrete(check: Checks, size: int | None, *results: jax.Array) -> bool:
    traced = any(isinstance(x, jax.core.Tracer) for x in results)
    if traced and size is None:
        need = "a static int under jit or vmap, since the result's length depends on the data"
        raise check.type_error("size", "None", need)
    return not traced


def _final_size(check: Checks, size: int | None, needed: jax.Array) -> int:
    return int(needed) if size is None else check.static_int("size", size, low=int(needed))
