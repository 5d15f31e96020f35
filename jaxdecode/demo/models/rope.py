"""Rotary position embeddings."""

import dataclasses
from typing import Annotated, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.demo.table import Count, numbers

Rotation: TypeAlias = tuple[jax.Array, jax.Array]  # Cosines and sines, each [T, 1, head_dim / 2].


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Stretches the context by slowing the rotations that made few turns in the original one."""

    factor: Annotated[float, numbers(1)]
    # A rotation with fewer turns than the low is slowed by `factor`, and over the high not at all.
    low_freq_factor: Annotated[float, numbers(0)]
    high_freq_factor: Annotated[float, numbers(0)]
    original_max_position_embeddings: Count

    def apply(self, rates: np.ndarray) -> np.ndarray:
        turns = rates * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1 / self.factor, 1])
        return (rates * kept).astype(np.float32)


def rotation(
    positions: jax.Array, head_dim: int, theta: float, scaling: Llama3Scaling | None
) -> Rotation:
    rates = 1 / theta ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    rates = scaling.apply(rates) if scaling else rates
    angles = positions[:, None, None].astype(jnp.float32) * rates[None, None]
    # Without the barrier, XLA computes the sines again in every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
