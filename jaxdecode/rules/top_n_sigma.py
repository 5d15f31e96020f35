"""Top-n-sigma, from Tang et al., "Top-n-sigma: Not All Logits Are You Need"."""

import jax
import jax.numpy as jnp

from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule
from jaxdecode.rules.numbers import check_numbers, sum_and_count


class TopNSigma(Rule):
    """Bans the logits that are more than `n` standard deviations under the best.

    Only finite logits count. It acts before the temperature, so that does not change which stay.

    Attributes:
        n: At least 0. The paper uses 1.

    Example:
        >>> import jax, jax.numpy as jnp, jaxdecode
        >>> key, logits = jax.random.key(0), jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05]))
        >>> rules = [jaxdecode.rules.TopNSigma(1.0)]
        >>> jaxdecode.next_token(key, logits, rules=rules, max_kept=4).kept.tolist()
        [0, 1, -1, -1]
    """

    n: float | jax.Array

    _ranges = (("n", 0, jnp.inf),)

    def __post_init__(self) -> None:
        check_numbers(self)

    def logits(self, history: History, logits: jax.Array) -> jax.Array:
        row = jax.lax.stop_gradient(logits)
        total, count = sum_and_count(row, row > -jnp.inf)
        squares, _ = sum_and_count((row - total / count) ** 2, row > -jnp.inf)
        return jnp.where(row >= row.max() - self.n * jnp.sqrt(squares / count), logits, -jnp.inf)
