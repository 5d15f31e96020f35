"""Paddle's `min_p_sampling`."""

import jax

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.ops.min_p import filter_rows
from jaxdecode.paddle.arguments import drop_column


def min_p_sampling(
    probs: ArrayLike, min_p: ArrayLike, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Zeroes the probabilities below `min_p * max(row)`. It neither samples nor renormalises.

    Args:
        probs: [B, V].
        min_p: [B] or [1], from 0 to 1.
        implementation: As for `jaxdecode.min_p_filter`.

    Returns:
        [B, V], in the dtype of `probs`.

    Example:
        >>> from jaxdecode import paddle
        >>> paddle.min_p_sampling([[0.5, 0.375, 0.125]], [0.5]).tolist()
        [[0.5, 0.375, 0.0]]
    """
    check = Checks("paddle.min_p_sampling")
    probs = check.logits("probs", probs)
    min_p = check.reals("min_p", drop_column(min_p, probs.ndim - 1), low=0, high=1)
    backend = Backend.resolve(check, implementation, probs)
    return filter_rows(probs, min_p, backend=backend)
