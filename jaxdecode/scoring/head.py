"""A model's head: its product with hidden states, whole or at a few ids, and the gradients of each.

The gradients are written by hand so that they can be added, chunk by chunk, to one float32 total.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.split import VocabularySplit, vary, varying_axes
from jaxdecode.sampling.transforms import any_row

# The ids of each row that are gathered at one time. A chunk's columns then stay in a CPU's cache,
# and short lists stop early.
_BLOCK = 4


class Head(NamedTuple):
    """Or a gradient of one. On a split vocabulary, V is one shard's."""

    weights: jax.Array  # [D, V]
    bias: jax.Array | None  # [V]

    def transposed(self) -> "Head":
        return Head(self.weights.T, self.bias)


@dataclasses.dataclass(frozen=True)
class Product:
    """`hidden @ head + bias` in float32. With `ids[rows, K]`, only those entries of each row.

    `ids` are global, and end in -1 where a row has fewer than K. To gather them, it holds the head
    and its gradient as `[V, D]`, so that a token's weights lie together.
    """

    head: Head
    vocabulary: VocabularySplit
    precision: str | None
    axes: str = "dv"  # Of the weights.

    def for_gathers(self) -> "Product":
        return dataclasses.replace(self, head=self.head.transposed(), axes="vd")

    @property
    def vocab_size(self) -> int:
        return self.head.weights.shape[self.axes.index("v")] * self.vocabulary.shards

    def logits(self, hidden: jax.Array, ids: jax.Array | None) -> jax.Array:
        columns, bias = self.head
        if ids is None:
            logits = self._dot(f"rd,{self.axes}->rv", hidden, columns)
            return logits if bias is None else logits + bias.astype(jnp.float32)[None]
        local, blocks = self._in_blocks(ids)

        def one_block(i: jax.Array, logits: jax.Array) -> jax.Array:
            block = (hidden.astype(jnp.float32)[:, None] * _get(columns, local[i])).sum(2)
            if bias is not None:
                block += _get(bias, local[i])
            return logits.at[i].set(block)

        zeros = self._zeros(local.shape, hidden)
        logits = lax.fori_loop(0, blocks, one_block, zeros).swapaxes(0, 1).reshape(len(ids), -1)
        return self.vocabulary.sum(logits[:, : ids.shape[1]])

    def backward(
        self, hidden: jax.Array, ids: jax.Array | None, slopes: jax.Array, total: Head
    ) -> tuple[jax.Array, Head]:
        """From the logits' gradient: this shard's part of `hidden`'s, and `total` + the head's."""
        columns = self.head.weights
        hidden = _finite(hidden)
        if ids is None:
            bias = None if total.bias is None else total.bias + slopes.sum(0)
            # Most slopes are too small for float16.
            if hidden.dtype == columns.dtype == jnp.bfloat16:
                slopes = slopes.astype(jnp.bfloat16)
            sides = {"d": hidden, "v": slopes}
            outer = self._dot("ra,rb->ab", *map(sides.__getitem__, self.axes))
            total = Head(total.weights + outer, bias)
            product = functools.partial(self._dot, f"rv,{self.axes}->rd", slopes)
            # A bad column is rare, and to clear it takes a copy of the head.
            usual = product(columns)
            spoilt = any_row(~jnp.isfinite(usual).all())
            return lax.cond(spoilt, lambda: product(_finite(columns)), lambda: usual), total
        if not varying_axes(columns):  # Without `check_vma`, the transpose of a sum is a sum.
            slopes = self.vocabulary.sum(slopes)
        (local, blocks), slopes = self._in_blocks(ids), _in_blocks(slopes, 0)

        def one_block(i: jax.Array, sums: tuple[jax.Array, Head]) -> tuple[jax.Array, Head]:
            of_hidden, total = sums
            of_hidden += (slopes[i][:, :, None] * _finite(_get(columns, local[i]))).sum(1)
            outer = slopes[i][:, :, None] * hidden.astype(jnp.float32)[:, None]
            bias = None if total.bias is None else _add(total.bias, local[i], slopes[i])
            return of_hidden, Head(_add(total.weights, local[i], outer), bias)

        return lax.fori_loop(0, blocks, one_block, (self._zeros(hidden.shape, hidden), total))

    def _dot(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        # With an axis of 1, XLA may make it an elementwise product, in the operands' own dtype.
        if a.dtype != b.dtype or 1 in a.shape + b.shape:
            a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.einsum(
            subscripts, a, b, precision=self.precision, preferred_element_type=jnp.float32
        )

    def _in_blocks(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Places in this shard as `[blocks, rows, _BLOCK]`, and how many blocks hold any id."""
        ids = _in_blocks(ids, -1)
        used = jnp.where((ids >= 0).any((1, 2)), jnp.arange(1, len(ids) + 1), 0).max()
        return ids - self.vocabulary.offset(len(self.head.weights)), used

    def _zeros(self, shape: tuple[int, ...], hidden: jax.Array) -> jax.Array:
        axes = varying_axes(hidden) | varying_axes(self.head.weights)
        return vary(jnp.zeros(shape, jnp.float32), axes)


def _finite(x: jax.Array) -> jax.Array:
    """The slopes of a bad row or column are 0, but 0 times NaN would spoil the others' sums."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _in_blocks(x: jax.Array, blank: int) -> jax.Array:
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % _BLOCK)), constant_values=blank)
    return x.reshape(len(x), -1, _BLOCK).swapaxes(0, 1)


def _get(x: jax.Array, places: jax.Array) -> jax.Array:
    return (
        x.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(jnp.float32)
    )


def _add(x: jax.Array, places: jax.Array, amounts: jax.Array) -> jax.Array:
    return x.at[places].add(amounts, mode="drop", wrap_negative_indices=False)
