"""Typical sampling, from Meister et al., "Locally Typical Sampling", without a sort.

A token's distance is that of its surprisal from the entropy. Bisection narrows down the distance at
which the mass is reached, until so few tokens are in doubt that a top-k can put them in order.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule
from jaxdecode.ops.top_k import top_k
from jaxdecode.rules.numbers import NO_MASS, check_numbers, entropy_of, sum_and_count

_LISTED = 1024


class _End(NamedTuple):
    """Of the bracket. The tokens within its near end fall short of the mass."""

    distance: Any
    mass: Any
    tokens: Any


def _between(near: _End, far: _End) -> jax.Array:
    """Halfway, but for the first few probes: the answer is seldom over a few nats."""
    return jnp.minimum((near.distance + far.distance) / 2, 2 * near.distance + 6)


class TypicalP(Rule):
    """Keeps the tokens whose surprisal is nearest the entropy, as transformers' `typical_p` does.

    Attributes:
        mass: It keeps the fewest whose probabilities reach this, from 0 to 1. 1 is off.

    Example:
        >>> import jax, jax.numpy as jnp, jaxdecode
        >>> key, logits = jax.random.key(0), jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05]))
        >>> rules = [jaxdecode.rules.TypicalP(0.2)]
        >>> jaxdecode.next_token(key, logits, rules=rules, max_kept=4).kept.tolist()
        [1, -1, -1, -1]
    """

    mass: float | jax.Array

    _ranges = (("mass", 0, 1),)

    def __post_init__(self) -> None:
        check_numbers(self)

    def keeps(self, history: History, ids: jax.Array, logprobs: jax.Array) -> jax.Array:
        probs, distances = jnp.exp(logprobs), jnp.abs(logprobs + entropy_of(logprobs))

        def is_wide(ends: tuple[_End, _End]) -> jax.Array:
            near, far = ends
            can_halve = (near.distance < _between(*ends)) & (_between(*ends) < far.distance)
            return can_halve & (far.tokens - near.tokens > _LISTED)

        def halved(ends: tuple[_End, _End]) -> tuple[_End, _End]:
            near, far = ends
            distance = _between(near, far)
            middle = _End(distance, *sum_and_count(probs, distances <= distance))
            pick = functools.partial(jnp.where, middle.mass < self.mass)
            return jax.tree.map(pick, (middle, far), (near, middle))

        ends = _End(-1.0, 0.0, 0.0), _End(NO_MASS, 1.0, len(ids))
        ends = jax.tree.map(lambda x: jnp.full_like(probs, x, shape=()), ends)
        near, _ = jax.lax.while_loop(is_wide, halved, ends)
        beyond = jnp.where(distances > near.distance, -distances, -jnp.inf)
        negated, places = top_k(beyond, min(len(ids), _LISTED))
        last = (near.mass + probs[places].cumsum() < self.mass).sum().clip(max=len(places) - 1)
        return (distances <= -negated[last]) | (self.mass >= 1)
