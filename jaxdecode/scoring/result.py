"""What `score` and `token_loss` report."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Score:
    """The result of `score`. A field that was not asked for is None.

    Padding gets 0 in every field, but for the top n, which get -1 and -inf. With several ids, a row
    is padding if all of them are.

    Attributes:
      logprob: float32, with a value for each token.
      entropy: float32 `[...]`, in nats.
      divergence: float32 `[...]`, from the `teacher`, in nats.
      raw_logprob: float32, for each token under the model's own softmax, before any mask,
        temperature or filter.
      rank: int32, each token's place in that softmax, from 1. Ties go to the lower id. It is 0
        where `raw_logprob` is NaN.
      top_tokens: int32 `[..., top_n]`, the likeliest tokens of that softmax, padded with -1.
      top_logprobs: float32 `[..., top_n]`, their logprobs, padded with -inf. They are NaN if the
        row's logits are bad.
    """

    logprob: jax.Array
    entropy: jax.Array
    divergence: jax.Array | None = None
    raw_logprob: jax.Array | None = None
    rank: jax.Array | None = None
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None


def map_fields(
    score: Score,
    of_tokens: Callable[[jax.Array], jax.Array] = lambda x: x,
    of_rows: Callable[[jax.Array], jax.Array] = lambda x: x,
) -> Score:
    """Applies one function to the fields that have a value for each token, and one to the rest."""
    return Score(
        **{
            name: (of_tokens if name in ("logprob", "raw_logprob", "rank") else of_rows)(x)
            for name, x in vars(score).items()
            if x is not None
        }
    )


def shielded(score: Score, *fields: jax.Array | None) -> Score:
    """`score`, which passes back only finite cotangents in a row where `fields` are not finite.

    A loss that multiplies two fields hands the NaN of one to the other, and so to the whole head.
    """
    rows = [~jnp.isfinite(x).all(tuple(range(1, x.ndim))) for x in fields if x is not None]
    bad = jnp.stack(rows).any(0)
    # Field by field, so that one that the loss does not use still costs nothing.
    return jax.tree.map(lambda x: _shield(x, bad) if x.dtype == jnp.float32 else x, score)


@jax.custom_vjp
def _shield(x: jax.Array, bad: jax.Array) -> jax.Array:
    return x


def _drop_non_finite(bad: jax.Array, weights: jax.Array) -> tuple[jax.Array, None]:
    bad = jnp.expand_dims(bad, range(1, weights.ndim))
    return jnp.where(bad & ~jnp.isfinite(weights), 0.0, weights), None


_shield.defvjp(lambda x, bad: (x, bad), _drop_non_finite)
