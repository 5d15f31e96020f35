"""What `score` and `token_loss` report."""

import dataclasses
from collections.abc import Callable

import jax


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
      top_logprobs: float32 `[..., top_n]`, theirs, padded with -inf. NaN for a bad row.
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
