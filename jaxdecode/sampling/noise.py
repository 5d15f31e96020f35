"""Random numbers addressed by position, so that any backend or shard can make the same ones."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

Words: TypeAlias = tuple[jax.Array, jax.Array]  # 64 bits, as two uint32s.

STREAMS = 8  # Of random numbers, for each row. A draw uses one, and a row makes at most six.
SECOND_DRAW, RULES = 6, 7  # The other two seed a draw among the tokens that rules keep, and rules.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_SERIES_BELOW = 2.0**-5  # Where four terms of the series for -log(1 - u) reach float32 precision.


class Key(NamedTuple):
    """A PRNG key's words. Rows that share them differ in the first stream that they use."""

    words: jax.Array  # uint32[..., 2]
    first_stream: jax.Array | None = None  # uint32[..., 1]

    def bits(self, stream: jax.Array | int, positions: jax.Array) -> Words:
        """64 bits for each of one row's `positions`."""
        counter = positions.astype(jnp.uint32)  # A bitcast would stay signed in Mosaic GPU.
        stream = jnp.asarray(stream).astype(jnp.uint32)
        if self.first_stream is not None:
            stream += self.first_stream[0]
        return threefry((self.words[0], self.words[1]), counter, (counter & 0) + stream)

    def derived(self, stream: int, position: jax.Array | int) -> "Key":
        """An independent key for one row."""
        return Key(jnp.stack(self.bits(stream, jnp.asarray(position))))


@jax.jit
def threefry(key: Words, x: jax.Array, y: jax.Array) -> Words:
    """Threefry-2x32 with 20 rounds, the hash behind `jax.random`, of the counter `(x, y)`."""
    schedule = (*key, key[0] ^ key[1] ^ jnp.uint32(_PARITY))
    x, y = x + schedule[0], y + schedule[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x = x + schedule[block % 3]
        y = y + (schedule[(block + 1) % 3] + block)
    return x, y


def exponential(high: jax.Array, low: jax.Array) -> jax.Array:
    """A positive, finite Exp(1) variate from 64 random bits.

    An unlikely token wins a race only with a variate near zero. 24 bits there would round every
    probability under 6e-8, and a large vocabulary has many of those.
    """
    u = (high.astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32) * 2.0**-32
    u = jnp.minimum(u, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))  # Mosaic GPU has no log1p.
    return jnp.where(u < _SERIES_BELOW, series, -jnp.log(1 - u))


def speeds(key: Key, stream: jax.Array, ids: jax.Array) -> jax.Array:
    """For a race: `weights * speeds` is largest at each entry in proportion to its weight."""
    return 1 / exponential(*key.bits(stream, ids))
