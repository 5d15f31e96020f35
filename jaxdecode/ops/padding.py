"""Moves tokens between padded batches and packed sequences. All of it is one gather of rows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import INT32_MAX, ArrayLike, Checks, OpChecks
from jaxdecode.core.op import Op
from jaxdecode.sampling.padding import BAD, EMPTY, last_row
from jaxdecode.sampling.ranking import GROUP
from jaxdecode.xla import padding as xla

# The kernel adds up a capped sum of lengths from each of 128 threads, in int32.
_MAX_KERNEL_TOKENS = 2**24 - 2


class Packed(NamedTuple):
    """Sequences laid end to end, in a buffer of `T` tokens.

    Attributes:
      values: `[T, ...]`, with zeros in the unused tail.
      cu_seqlens: int32 `[B + 1]`. Sequence `b` is `values[cu_seqlens[b]:cu_seqlens[b + 1]]`.
      slots: int32 `[T]`, each token's sequence, and -1 in the tail.
      positions: int32 `[T]`, each token's place in its sequence, and 0 in the tail.
      ok: False if a length was outside `[0, L]`, which counts as 0, or if tokens did not fit.
        The lengths to unpack with are then `diff(cu_seqlens)`.
    """

    values: jax.Array
    cu_seqlens: jax.Array
    slots: jax.Array
    positions: jax.Array
    ok: jax.Array


def rebuild_padding(
    packed: ArrayLike, seq_lens: ArrayLike, *, implementation: Implementation = "auto"
) -> jax.Array:
    """The last row of each packed sequence: the hidden states that the output layer needs.

    Args:
      packed: `[T, D]`, the sequences end to end.
      seq_lens: `[B]`, their lengths.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.

    Returns:
      `[B, D]`, with zeros for an empty sequence. One whose traced length is negative, or that
      runs past `T`, gets NaN (-1 for integers).

    Example:
      >>> import jaxdecode
      >>> jaxdecode.rebuild_padding([[1.0], [2.0], [3.0]], [2, 0, 1]).tolist()
      [[2.0], [0.0], [3.0]]
    """
    check = OpChecks("rebuild_padding")
    packed = check.data("packed", packed, "T D")
    seq_lens = _check_lengths(check, seq_lens, capacity=packed.shape[0])
    return last_rows(packed, seq_lens, Backend.resolve(check, implementation, packed))


def remove_padding(
    padded: ArrayLike,
    seq_lens: ArrayLike,
    *,
    capacity: int | None = None,
    implementation: Implementation = "auto",
) -> Packed:
    """Packs the first `seq_lens[b]` tokens of each row end to end.

    Args:
      padded: `[B, L, ...]`, padded on the right.
      seq_lens: `[B]`.
      capacity: The size `T` of the packed buffer, `B * L` by default. Static.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.

    Returns:
      A `Packed`.

    Example:
      >>> import jaxdecode
      >>> packed = jaxdecode.remove_padding([[1, 2, 9], [3, 9, 9]], [2, 1], capacity=4)
      >>> packed.values.tolist(), packed.slots.tolist(), packed.positions.tolist()
      ([1, 2, 3, 0], [0, 0, 1, -1], [0, 1, 0, 0])
    """
    check = OpChecks("remove_padding")
    padded = check.data("padded", padded, "B L *")
    batch, length = padded.shape[:2]
    _check_rows(check, "padded", batch * length)
    capacity = batch * length if capacity is None else check.static_int("capacity", capacity)
    seq_lens = _check_lengths(check, seq_lens, longest=length)
    op = _remove_padding.with_operands(f"padded[B L{' D' * (padded.ndim - 2)}] seq_lens[B]")
    backend = Backend.resolve(check, implementation, padded)
    return op(padded, seq_lens, capacity=capacity, backend=backend)


def restore_padding(
    packed: ArrayLike, seq_lens: ArrayLike, *, max_len: int, implementation: Implementation = "auto"
) -> jax.Array:
    """The inverse of `remove_padding`: one row per sequence, padded with zeros on the right.

    Args:
      packed: `[T, ...]`, the sequences end to end.
      seq_lens: `[B]`, their lengths.
      max_len: The padded length. Static.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.

    Returns:
      `[B, max_len, ...]`. A sequence whose traced length is outside `[0, max_len]`, or that runs
      past `T`, is all NaN (-1 for integers).

    Example:
      >>> import jaxdecode
      >>> jaxdecode.restore_padding([1, 2, 3], [2, 1], max_len=3).tolist()
      [[1, 2, 0], [3, 0, 0]]
    """
    check = OpChecks("restore_padding")
    packed = check.data("packed", packed, "T *")
    max_len = check.static_int("max_len", max_len)
    seq_lens = _check_lengths(check, seq_lens, longest=max_len, capacity=packed.shape[0])
    _check_rows(check, "max_len", seq_lens.shape[0] * max_len)
    op = _restore_padding.with_operands(f"packed[T{' D' * (packed.ndim - 1)}] seq_lens[B]")
    backend = Backend.resolve(check, implementation, packed)
    return op(packed, seq_lens, max_len=max_len, backend=backend)


def gather_rows(table: jax.Array, index: jax.Array, *, backend: Backend) -> jax.Array:
    """`table[..., T, D]` at `index[..., N]`. One outside gives zeros, or NaN if it is `BAD`."""
    return _gather_rows(table, index, backend=_for_width(table, backend))


def last_rows(packed: jax.Array, seq_lens: jax.Array, backend: Backend) -> jax.Array:
    """`rebuild_padding` of checked arguments."""
    return _rebuild_padding(packed, seq_lens, backend=_for_width(packed, backend))


def _for_width(table: jax.Array, backend: Backend) -> Backend:
    """The kernel would pad a row narrower than its block, so `"auto"` leaves those to XLA."""
    is_narrow = not backend.required and table.shape[-1] < GROUP
    return backend.within("the rows are narrow" if is_narrow else None)


def _check_lengths(
    check: Checks, seq_lens: ArrayLike, *, longest: float = math.inf, capacity: int | None = None
) -> jax.Array:
    lengths = check.ints("seq_lens", seq_lens, "B", low=0, high=longest)
    if capacity is not None:
        _check_rows(check, "packed", capacity)
        if not any(isinstance(x, jax.Array) for x in jax.tree.leaves(seq_lens)):
            tokens = sum(map(int, seq_lens))  # type: ignore[arg-type]
            if tokens > capacity:
                need = f"lengths that add up to at most the {capacity} rows of packed"
                raise check.error("seq_lens", f"a total of {tokens}", need)
    return lengths


def _check_rows(check: Checks, name: str, rows: int) -> None:
    if rows >= INT32_MAX // 2:
        raise check.error(name, f"{rows} tokens in all", "small enough for under 2**30 tokens")


def _remove_rows(
    padded: jax.Array, seq_lens: jax.Array, *, capacity: int, backend: Backend
) -> Packed:
    rows, batch, length, *features = padded.shape
    valid = (seq_lens >= 0) & (seq_lens <= length)
    lengths = jnp.pad(jnp.where(valid, seq_lens, 0), ((0, 0), (1, 0)))
    bounds = jnp.cumsum(lengths, axis=1, dtype=jnp.int32)
    token = jnp.arange(capacity, dtype=jnp.int32)[None]
    # A token's slot is the number of sequences that have ended by its place.
    ended = jax.vmap(lambda ends: jnp.zeros_like(ends, shape=capacity).at[ends].add(1, mode="drop"))
    slots = jnp.cumsum(ended(bounds[:, 1:]), axis=1, dtype=jnp.int32)
    used = token < bounds[:, -1:]
    positions = jnp.where(used, token - jnp.take_along_axis(bounds, slots, axis=1), 0)
    values = gather_rows(
        padded.reshape(rows, batch * length, math.prod(features)),
        jnp.where(used, slots * length + positions, EMPTY),
        backend=backend,
    )
    return Packed(
        values=values.reshape(rows, capacity, *features),
        cu_seqlens=jnp.minimum(bounds, capacity),
        slots=jnp.where(used, slots, -1),
        positions=positions,
        ok=valid.all(1) & (bounds[:, -1] <= capacity),
    )


def _restore_rows(
    packed: jax.Array, seq_lens: jax.Array, *, max_len: int, backend: Backend
) -> jax.Array:
    rows, tokens, *features = packed.shape
    batch = seq_lens.shape[1]
    last = last_row(seq_lens, xla.ends(seq_lens, tokens), tokens)[..., None]
    lengths = seq_lens[..., None]
    position = jnp.arange(max_len, dtype=jnp.int32)[None, None]
    index = jnp.where(position < lengths, last + 1 - lengths + position, EMPTY)
    index = jnp.where((last == BAD) | (lengths > max_len), BAD, index)
    values = gather_rows(
        packed.reshape(rows, tokens, math.prod(features)),
        index.reshape(rows, batch * max_len),
        backend=backend,
    )
    return values.reshape(rows, batch, max_len, *features)


def _dtype_limit(table: jax.Array, *_: jax.Array) -> str | None:
    if table.dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32):
        return None
    return f"the kernel moves float32, bfloat16, float16 and int32, not {table.dtype}"


def _rebuild_limit(packed: jax.Array, seq_lens: jax.Array) -> str | None:
    if packed.shape[0] > _MAX_KERNEL_TOKENS:
        return f"the kernel covers up to {_MAX_KERNEL_TOKENS} tokens, not {packed.shape[0]}"
    return _dtype_limit(packed)


_gather_rows = Op(
    "gather_rows",
    "table[T D] index[N]",
    xla.gather,
    kernel="pallas_kernels.gather:gather",
    limit=_dtype_limit,
)
_rebuild_padding = Op(
    "rebuild_padding",
    "packed[T D] seq_lens[B]",
    xla.last_rows,
    kernel="pallas_kernels.gather:last_rows",
    limit=_rebuild_limit,
)
_remove_padding = Op("remove_padding", "padded[B L] seq_lens[B]", _remove_rows)
_restore_padding = Op("restore_padding", "packed[T] seq_lens[B]", _restore_rows)
