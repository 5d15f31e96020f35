"""PaddleNLP's `rebuild_padding_v2`."""

import functools

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import INT32_MAX, ArrayLike, Checks
from jaxdecode.core.implementation import IMPLEMENTATIONS, Implementation
from jaxdecode.ops.padding import BAD, EMPTY, gather_rows
from jaxdecode.paddle.arguments import check_scalar, drop_column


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
    offsets = check.ints("cum_offsets", drop_column(cum_offsets), "B", low=0)
    decoder = check.ints("seq_lens_decoder", drop_column(seq_lens_decoder), "B", low=0)
    encoder = check.ints("seq_lens_encoder", drop_column(seq_lens_encoder), "B", low=0)
    longest = INT32_MAX // max(offsets.size, 1)
    length = check_scalar(check, "max_input_length", max_input_length, low=0, high=longest)
    check.choice("implementation", implementation, IMPLEMENTATIONS)
    return _rebuild(tmp_out, offsets, decoder, encoder, length, implementation)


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
