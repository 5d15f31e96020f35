"""PaddleNLP's `rebuild_padding_v2`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import INT32_MAX, ArrayLike, Checks
from jaxdecode.ops.padding import BAD, EMPTY, gather_rows
from jaxdecode.paddle.arguments import check_scalar, drop_column


def _offsets_may_come_fifth(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """PaddleNLP added `output_padding_offset` in the middle, and callers of both forms remain."""

    @functools.wraps(function)
    def either_form(*args: Any, **keywords: Any) -> jax.Array:
        if len(args) + ("max_input_length" in keywords) == 6:
            return function(*args[:4], *args[5:], output_padding_offset=args[4], **keywords)
        return function(*args, **keywords)

    return either_form


@_offsets_may_come_fifth
def rebuild_padding_v2(
    tmp_out: ArrayLike,
    cum_offsets: ArrayLike,
    seq_lens_decoder: ArrayLike,
    seq_lens_encoder: ArrayLike,
    max_input_length: ArrayLike,
    *,
    output_padding_offset: ArrayLike | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Takes the rows of a packed batch that the output layer needs.

    It also takes PaddleNLP's six positional arguments, of which `output_padding_offset` is the
    fifth and `max_input_length` the last.

    Args:
        tmp_out: [tokens, D].
        cum_offsets: int[B], the padding removed before each slot. Slot `b` starts at row
            `b * max_input_length - cum_offsets[b]`.
        seq_lens_decoder: int[B]. A slot where it is not 0 gives its first row.
        seq_lens_encoder: int[B]. Any other slot gives the last of this many rows, or zeros for 0.
        max_input_length: The length that the slots were padded to.
        output_padding_offset: int[N], for speculative decoding. Output `i` is the token at the
            padded position `i + output_padding_offset[i]`. In a slot whose `seq_lens_encoder` is
            not 0, it is that many rows further on, less one.
        implementation: As for `jaxdecode.rebuild_padding`.

    Returns:
        [B, D], or [N, D] with `output_padding_offset`. An idle slot gives zeros. A row that lies
        outside `tmp_out`, or in no slot, is NaN.

    Example:
        >>> from jaxdecode import paddle
        >>> rows = [[1.0], [2.0], [3.0]]
        >>> paddle.rebuild_padding_v2(rows, [0, 2, 5], [0, 7, 0], [2, 0, 0], 4).tolist()
        [[2.0], [3.0], [0.0]]
        >>> paddle.rebuild_padding_v2(rows, [0, 3], [0, 7], [1, 0], [0, 3, 3], 4).tolist()
        [[1.0], [2.0], [3.0]]
    """
    check = Checks("paddle.rebuild_padding_v2")
    tmp_out = check.floats("tmp_out", tmp_out, "tokens D")
    offsets = check.ints("cum_offsets", drop_column(cum_offsets), "B", low=0)
    decoder = check.ints("seq_lens_decoder", drop_column(seq_lens_decoder), "B", low=0)
    encoder = check.ints("seq_lens_encoder", drop_column(seq_lens_encoder), "B", low=0)
    longest = INT32_MAX // max(offsets.size, 1)
    length = check_scalar(check, "max_input_length", max_input_length, low=0, high=longest)
    backend = Backend.resolve(check, implementation, tmp_out)
    slots = offsets, decoder, encoder, length
    if output_padding_offset is None:
        return _rebuild(tmp_out, *slots, backend)
    shifts = check.ints("output_padding_offset", drop_column(output_padding_offset), "N")
    return _rebuild_outputs(tmp_out, *slots, shifts, backend)


@functools.partial(jax.jit, static_argnames="backend")
def _rebuild(
    packed: jax.Array,
    offsets: jax.Array,
    decoder: jax.Array,
    encoder: jax.Array,
    length: jax.Array,
    backend: Backend,
) -> jax.Array:
    start = jnp.arange(offsets.size, dtype=jnp.int32) * length - offsets
    span = jnp.where(decoder != 0, 1, encoder)
    index = jnp.where(span == 0, EMPTY, _last_row(start, span, len(packed)))
    return gather_rows(packed, index, backend=backend)


@functools.partial(jax.jit, static_argnames="backend")
def _rebuild_outputs(
    packed: jax.Array,
    offsets: jax.Array,
    decoder: jax.Array,
    encoder: jax.Array,
    length: jax.Array,
    shifts: jax.Array,
    backend: Backend,
) -> jax.Array:
    position = jnp.arange(shifts.size, dtype=jnp.int32) + shifts  # An overflow comes out negative.
    placed = (position >= 0) & (position < offsets.size * length)
    slot = jnp.where(placed, position // jnp.maximum(length, 1), 0)
    # The padding gives a batch of no slots something to read.
    offset, decoded, encoded = (jnp.pad(x, (0, 1))[slot] for x in (offsets, decoder, encoder))
    start, span = position - offset, jnp.where(encoded != 0, encoded, 1)
    index = jnp.where((decoded == 0) & (encoded == 0), EMPTY, _last_row(start, span, len(packed)))
    return gather_rows(packed, jnp.where(placed, index, BAD), backend=backend)


def _last_row(start: jax.Array, span: jax.Array, rows: int) -> jax.Array:
    inside = (start >= 0) & (span > 0) & (span <= rows - start)
    return jnp.where(inside, start + span - 1, BAD)
