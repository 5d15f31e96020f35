"""FastDeploy's `get_mm_split_fuse`, and the `split_grid` that prepares its input."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import INT32_MAX, ArrayLike, Checks
from jaxdecode.ops.split_fuse import locate_items, split_fuse
from jaxdecode.paddle.arguments import check_scalar, final_size, is_concrete

_PATCHES_PER_TOKEN = 4  # FastDeploy's vision models merge each 2 x 2 block of patches.
_FRAMES_PER_ITEM = 2


class ImageChunks(NamedTuple):
    """The result of `get_mm_split_fuse`."""

    image_counts: jax.Array
    chunk_lens: jax.Array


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
    grid = check_grid(check, grid_thw)
    token_id = check_scalar(check, "image_token_id", image_token_id, low=0)
    total = check_scalar(check, "img_total", img_total, low=0, high=len(grid))
    seq_len = check_scalar(check, "seq_len", seq_len, low=0, high=input_ids.size)
    budget = check_scalar(check, "split_fuse_text_size", split_fuse_text_size, low=1)
    starts, lens, ok = _locate_images(input_ids, grid, token_id, total, seq_len)

    concrete = is_concrete(check, size, ok, budget)
    if concrete and not ok:
        got = f"{(input_ids[:seq_len] == token_id).sum()} in a prompt of seq_len = {seq_len}"
        need = f"unbroken runs for the img_total = {total} items of grid_thw, {lens.sum()} in all"
        raise check.error("the image tokens", got, need)
    if concrete:
        room = -(-input_ids.size // check.static_int("split_fuse_text_size", budget, low=1))
    else:
        room = check.static_int("size", size)
    chunks = split_fuse(seq_len, starts, lens, budget=budget, max_chunks=room, policy="extend")
    n = final_size(check, size, chunks.count) if concrete else room
    return ImageChunks(
        *(
            jnp.pad(jnp.where(ok, x[:n], 0), (0, max(n - room, 0)))
            for x in (chunks.items, chunks.lens)
        )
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
    grid = check_grid(check, grid_thw)
    groups = -(-jnp.maximum(grid[:, 0], 0) // _FRAMES_PER_ITEM)
    if is_concrete(check, size, groups):
        check_grid(check, jax.device_get(grid_thw))
        return _split_grid(grid, groups, final_size(check, size, groups.sum()))
    return _split_grid(grid, groups, check.static_int("size", size))


@jax.jit
def _locate_images(
    input_ids: jax.Array, grid: jax.Array, token_id: jax.Array, total: jax.Array, seq_len: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    _, h, w = jnp.where(jnp.arange(len(grid), dtype=jnp.int32) < total, grid.T, 0)
    lens = h * w // _PATCHES_PER_TOKEN
    prompt = jnp.where(jnp.arange(input_ids.size, dtype=jnp.int32) < seq_len, input_ids, ~token_id)
    starts, ok = locate_items(prompt, lens, placeholder_id=token_id)
    ok &= ((h >= 0) & (w >= 0) & (w <= INT32_MAX // jnp.maximum(h, 1))).all()
    ok &= (total >= 0) & (total <= len(grid)) & (seq_len >= 0) & (seq_len <= input_ids.size)
    return starts, lens, ok


@functools.partial(jax.jit, static_argnames="size")
def _split_grid(grid: jax.Array, groups: jax.Array, size: int) -> jax.Array:
    firsts = jnp.cumulative_sum(groups, dtype=jnp.int32, include_initial=True)
    rows = jnp.arange(size, dtype=jnp.int32)
    video = jnp.searchsorted(firsts, rows, side="right") - 1
    split = jnp.pad(grid, ((0, 1), (0, 0)))[video]  # Rows past the last group take the zeros.
    frames_left = split[:, 0] - _FRAMES_PER_ITEM * (rows - firsts[video])
    return split.at[:, 0].set(jnp.clip(frames_left, 0, _FRAMES_PER_ITEM))


def check_grid(check: Checks, grid_thw: ArrayLike) -> jax.Array:
    grid = check.ints("grid_thw", grid_thw, "*", low=0, high=INT32_MAX)
    if grid.size % 3 or not (grid.ndim == 1 or grid.shape[1:] == (3,)):
        raise check.error("grid_thw", f"shape {grid.shape}", "of shape [N, 3] or [3 * N]")
    return grid.reshape(grid.size // 3, 3)
