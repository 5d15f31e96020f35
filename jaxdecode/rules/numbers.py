"""What the ready-made rules share: the check of their fields, and two sums over a row."""

import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.core.rule import Rule

NO_MASS = 104.0  # A token of a larger surprisal has a probability of 0 in float32.
_BLOCK = 128  # Summing in two stages keeps the rounding small.


def check_numbers(rule: Rule) -> None:
    """Makes its bounded fields floats. A JAX array's range is left to the step, to spare a sync."""
    for name, low, high in rule._ranges:
        value, where = getattr(rule, name), f"{type(rule).__name__}: {name}"
        if np.ndim(value) or not isinstance(value, numbers.Real | np.ndarray | jax.Array):
            raise TypeError(
                f"{where} must be one number (for one per row, use Rule.stack); got {value!r}."
            )
        if isinstance(value, jax.Array):
            value = value.astype(np.float32)
        elif not (low <= (value := float(value)) <= high and math.isfinite(value)):
            need = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
            raise ValueError(f"{where} must be {need}; got {value}.")
        object.__setattr__(rule, name, value)


def entropy_of(logprobs: jax.Array) -> jax.Array:
    return -(jnp.exp(logprobs) * jnp.maximum(logprobs, -NO_MASS)).sum()


def sum_and_count(values: jax.Array, where: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In one pass. For two reductions, XLA's CPU backend would first store a row for each."""
    values, where = (jnp.pad(x, (0, -len(x) % _BLOCK)).reshape(-1, _BLOCK) for x in (values, where))
    terms = jnp.where(where, values, 0), where.astype(jnp.float32)
    sums, counts = jax.lax.reduce(
        terms, (np.float32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), [1]
    )
    return sums.sum(), counts.sum()
