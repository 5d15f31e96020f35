"""A bias on the token that would complete a sequence."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import ArrayLike
from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule


class SequenceBias(Rule):
    """Biases a sequence's last token when the prompt and output end in the rest of it.

    It is transformers' `sequence_bias`, and so comes before the repetition penalty.

    Attributes:
        sequences: int[S, L], ragged or padded with -1. One token alone is always biased.
        bias: float[S], one for each. Biases for the same token add up, and -inf bans.

    Example:
        >>> import jax, jaxdecode
        >>> rules = [jaxdecode.rules.SequenceBias([[1, 2], [0]], [9.0, -1.0])]
        >>> options = {"output_tokens": [1], "temperature": 0, "rules": rules}
        >>> jaxdecode.next_token(jax.random.key(0), [3.0, 2.0, 1.0], **options).token.tolist()
        2
    """

    sequences: ArrayLike = dataclasses.field(metadata={"pad": -1})
    bias: ArrayLike = dataclasses.field(metadata={"pad": 0.0})

    def __post_init__(self) -> None:
        try:
            fits = len([len(ids) for ids in self.sequences]) == len(self.bias)  # type: ignore[arg-type, union-attr]
        except TypeError:
            fits = False
        if not fits:
            raise ValueError(
                "SequenceBias: give a list of sequences and a bias for each, "
                "like SequenceBias([[1, 2], [3]], [-5.0, 2.0])."
            )
        if isinstance(self.bias, list | tuple):
            object.__setattr__(self, "bias", [x * 1.0 for x in self.bias])

    def biases(self, history: History) -> tuple[jax.Array, jax.Array]:
        sequences, bias = jnp.asarray(self.sequences), jnp.asarray(self.bias, jnp.float32)
        if not sequences.size:
            return jnp.zeros(0, jnp.int32), bias[:0]
        used = sequences >= 0
        ids_after = used.sum(1, jnp.int32, keepdims=True) - used.cumsum(1, jnp.int32)
        is_last = used & (ids_after == 0)
        said = history.newest(sequences.shape[1])[ids_after - 1]
        follows = ((said == sequences) | is_last | ~used).all(1)
        return jnp.where(follows, sequences.max(1, where=is_last, initial=-1), -1), bias
