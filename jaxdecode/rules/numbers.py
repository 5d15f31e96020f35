"""The check of a ready-made rule's number, for its `__post_init__`."""

import math
import numbers

import jax
import numpy as np

from jaxdecode.core.rule import Rule


def check_number(rule: Rule, name: str, low: float, high: float = math.inf) -> None:
    """Makes the field a float. A JAX array's range is not checked, since that would sync."""
    value, where = getattr(rule, name), f"{type(rule).__name__}: {name}"
    if np.ndim(value) or not isinstance(value, numbers.Real | np.ndarray | jax.Array):
        raise TypeError(
            f"{where} must be one number (for one a row, use Rule.stack); got {value!r}."
        )
    if isinstance(value, jax.Array):
        value = value.astype(np.float32)
    elif not (low <= (value := float(value)) <= high and math.isfinite(value)):
        need = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
        raise ValueError(f"{where} must be {need}; got {value}.")
    object.__setattr__(rule, name, value)
