"""Typical sampling, from Meister et al., "Locally Typical Sampling", without a sort.

A token's distance is that of its surprisal from the entropy. Bisection narrows down the distance at
which the mass is reached, until so few tokens are in doubt that a top-k can put them in order.
"""

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule
from jaxdecode.ops.top_k import top_k
from jaxdecode.rules.numbers import check_number

_LISTED = 1024
_NO_MASS = 104.0  # A token of a larger surprisal has a probability of 0 in float32.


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

    def __post_init__(self) -> None:
        check_number(self, "mass", 0, 1)

    def keeps(self, history: History, ids: jax.Array, logprobs: jax.Array) -> jax.Array:
        probs = jnp.exp(logprobs)
        entropy = -jnp.where(probs > 0, probs * logprobs, 0).sum()
        distances = jnp.abs(logprobs + entropy)

        # The `inside` tokens up to `near` fall short of the mass. Those up to `far` reach it.
        def is_wide(bracket: tuple[jax.Array, ...]) -> jax.Array:
            near, far, _, inside, outside = bracket
            middle = (near + far) / 2
            return (outside - inside > _LISTED) & (near < middle) & (middle < far)

        def halved(bracket: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            near, far, mass, inside, outside = bracket
            middle = (near + far) / 2
            own, count = (
                jnp.where(distances <= middle, probs, 0).sum(),
                (distances <= middle).sum(dtype=jnp.float32),
            )
            short = (middle, far, own, count, outside)
            enough = (near, middle, mass, inside, count)
            return jax.tree.map(lambda a, b: jnp.where(own < self.mass, a, b), short, enough)

        start = tuple(jnp.full_like(entropy, x) for x in (-1, _NO_MASS, 0, 0, len(ids)))
        near, _, mass, *_ = jax.lax.while_loop(is_wide, halved, start)
        negated, places = top_k(
            jnp.where(distances > near, -distances, -jnp.inf), min(len(ids), _LISTED)
        )
        needed = (mass + probs[places].cumsum() < self.mass).sum()
        return (distances <= -negated[jnp.minimum(needed, len(places) - 1)]) | (self.mass >= 1)
