"""Rotary position embeddings."""

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdecode.demo.table import Table

Rotation: TypeAlias = tuple[jax.Array, jax.Array]  # Cosines and sines, each [T, 1, head_dim / 2].


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Stretches the context by slowing the rotations that made few turns in the original one."""

    factor: float
    low_freq_factor: float  # With fewer turns than this, a rotation is slowed by all of `factor`.
    high_freq_factor: float  # With more, it is left alone.
    original_max_position_embeddings: int

    @classmethod
    def from_table(cls, table: Table) -> "Llama3Scaling":
        low = table.number("low_freq_factor", low=0)
        return cls(
            factor=table.number("factor", low=1),
            low_freq_factor=low,
            high_freq_factor=table.number("high_freq_factor", low=low),
            original_max_position_embeddings=table.integer("original_max_position_embeddings"),
        )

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
