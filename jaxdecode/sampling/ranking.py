"""The order of tokens (by value, descending, then by id) and cuts through that order.

An ordinal is a float32 as an int32 that sorts the same way. Unlike floats, ordinals compare alike
on every backend, NaN included, and can be bisected or cut into radix digits.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")

GROUP = 128  # Tokens per entry of a row's summary: one for each thread of a block.
MAX_K = 1024  # The most tokens that a kernel returns in order.
MAX_WIDTH = 2**20  # Of a kernel's row. A block keeps its summary in registers, 64 to a thread.
INT_MIN, INT_MAX = -(2**31), 2**31 - 1

INF_ORDINAL = 0x7F800000
NAN_ORDINAL = 0x7F810000  # Above infinity, and a value that bfloat16 can hold.
MIN_ORDINAL = 1 - INF_ORDINAL  # The lowest finite value.
ABSENT = -INT_MAX  # The ordinal of a lane that holds no token: below -inf.
TINY = float(jnp.finfo(jnp.float32).tiny)  # The least normal float32.
TINY_ORDINAL = 0x00800000

# The small functions here are jitted so that a kernel, which calls them often, traces them once.


@jax.jit
def to_ordinal(values: jax.Array) -> jax.Array:
    """int32s that order as the floats do, with -0 equal to +0 and every NaN first."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    magnitude = bits & INT_MAX
    # The constant goes last. Mosaic GPU makes `where(vector, scalar, ...)` unsigned, silently.
    return jnp.where(
        magnitude <= INF_ORDINAL, jnp.where(bits < 0, -magnitude, magnitude), NAN_ORDINAL
    )


@jax.jit
def from_ordinal(ordinals: jax.Array) -> jax.Array:
    bits = jnp.where(ordinals < 0, INT_MIN - ordinals, ordinals)
    return lax.bitcast_convert_type(bits, jnp.float32)


@jax.jit
def logit_ordinal(logits: jax.Array) -> jax.Array:
    """`to_ordinal` for a row with no NaN. Subnormals are zero, as a float maximum may make them."""
    logits = logits.astype(jnp.float32)
    bits = lax.bitcast_convert_type(logits, jnp.int32)
    return jnp.where(bits >= TINY_ORDINAL, bits, jnp.where(logits <= -TINY, INT_MIN - bits, 0))


def flushed(logits: jax.Array) -> jax.Array:
    """As float32, with subnormals made zero, as `logit_ordinal` ranks them."""
    logits = logits.astype(jnp.float32)
    return jnp.where(jnp.abs(logits) < TINY, 0.0, logits)


class Cut(NamedTuple):
    """A prefix of the order: ordinals above `ordinal`, and its ties up to id `last`.

    A group reaches a cut if the cut keeps the group's maximum at the group's first id.
    """

    ordinal: jax.Array
    last: jax.Array

    @classmethod
    def at(cls, ordinal: jax.Array | int) -> "Cut":
        """The cut that keeps every tie."""
        return cls(jnp.asarray(ordinal, jnp.int32), jnp.int32(INT_MAX))

    @jax.jit
    def keeps(self, ordinals: jax.Array, ids: jax.Array) -> jax.Array:
        return ordinals >= self.ordinal + (ids > self.last).astype(jnp.int32)


class Tally(NamedTuple):
    """How many tokens a cut keeps, and their total weight."""

    tokens: jax.Array
    mass: jax.Array

    @classmethod
    def empty(cls) -> "Tally":
        return cls(jnp.int32(0), jnp.float32(0))


class Goal(NamedTuple):
    """Where a prefix ends: at so many `tokens`, at so much `mass`, or at the ordinal `floor`."""

    tokens: jax.Array
    mass: jax.Array
    floor: jax.Array

    @jax.jit
    def is_met(self, tally: Tally) -> jax.Array:
        return (tally.tokens >= self.tokens) | ((tally.tokens > 0) & (tally.mass >= self.mass))

    def ends(self, through: Tally, following: jax.Array) -> jax.Array:
        """Whether it has ended by each token, given the tally through it and the next ordinal."""
        return self.is_met(through) | (following < self.floor)


def cdiv(a: int, b: int) -> int:
    """Division, rounded up."""
    return -(-a // b)


def midpoint(low: jax.Array, high: jax.Array) -> jax.Array:
    """Rounded down, with no overflow."""
    return (low >> 1) + (high >> 1) + (low & high & 1)


def select(condition: jax.Array | bool, if_true: T, if_false: T) -> T:
    """`jnp.where` on pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)
