"""The edits to a row's logits before a draw: biases, penalties, other amounts, then bans."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.sampling.fields import Keyword, Kind

WORD = 32  # The bits in a word of a bitmask.


def first_ids(count: int) -> np.ndarray:
    """The uint32 words that allow the ids under `count`."""
    words = np.full(-(-count // WORD), 2**WORD - 1, np.uint32)
    words[-1] >>= -count % WORD
    return words


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Penalties:
    """The keywords of `apply_penalties`. None is off, and compiles to nothing."""

    # A positive logit is divided by it, so it must stay clear of 0.
    repetition: jax.Array | None = Keyword(Kind.REAL, off=1.0, low=1e-6).field()
    frequency: jax.Array | None = Keyword(Kind.REAL, off=0.0).field()
    presence: jax.Array | None = Keyword(Kind.REAL, off=0.0).field()

    def apply(self, x: jax.Array, counts: jax.Array) -> jax.Array:
        """Penalises the logits of tokens in the history, which the output holds `counts` times."""
        if self.repetition is not None:
            # An infinite logit stays out of the product, and a huge negative one out of the
            # quotient, where their gradients would be NaN.
            finite = jnp.abs(x) < jnp.inf
            y = jnp.where(finite, x, 0.0)
            # XLA would turn a division by one number into a product, which rounds differently.
            divisor = jnp.where(y > 0, self.repetition, 1.0)
            quotient = jnp.where(y > 0, y, 0.0) / divisor
            x = jnp.where(finite, jnp.where(y > 0, quotient, y * self.repetition), x)
        if self.frequency is not None:
            x = jnp.where(counts > 0, x - counts.astype(jnp.float32) * self.frequency, x)
        if self.presence is not None:
            x = jnp.where(counts > 0, x - self.presence, x)
        return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edits:
    """The arrays of `next_token` that have a list for each row. One that changes nothing is None.

    So none is empty, and a history is here only if some penalty reads it.
    """

    bitmask: jax.Array | None = None
    bias_ids: jax.Array | None = None
    bias: jax.Array | None = None  # One for each id, or one for all.
    prompt_tokens: jax.Array | None = None
    output_tokens: jax.Array | None = None
    added_ids: jax.Array | None = None  # Distinct, but for the padding.
    added: jax.Array | None = None  # One for each of those.
    banned_ids: jax.Array | None = None  # -inf is added, so a NaN stays in sight.

    @property
    def histories(self) -> list[jax.Array]:
        return [ids for ids in (self.prompt_tokens, self.output_tokens) if ids is not None]

    @property
    def id_lists(self) -> list[jax.Array]:
        """The lists of the ids whose logits may get new values."""
        others = self.added_ids, self.banned_ids, self.bias_ids
        return self.histories + [ids for ids in others if ids is not None]
