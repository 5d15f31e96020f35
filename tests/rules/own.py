"""Rules as a user would write them, with one for each method."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdecode import Rule


class Never(Rule):
    ids: jax.Array = dataclasses.field(metadata={"pad": -1})

    def bans(self, history):
        return self.ids


class Before(Rule):
    ids: jax.Array = dataclasses.field(metadata={"pad": -1})
    amount: float

    def biases(self, history):
        return self.ids, self.amount


class Echo(Rule):
    """Adds to each of the newest tokens, twice if it is there twice."""

    amount: float
    count: int = dataclasses.field(default=3, metadata={"static": True})

    def amounts(self, history):
        return history.newest(self.count), self.amount


class At(Rule):
    step: int
    token: int

    def forces(self, history):
        return jnp.where(history.length == self.step, self.token, -1)


class Noisy(Rule):
    scale: float

    def logits(self, history, logits):
        return logits + self.scale * jax.random.normal(history.key, logits.shape)


class Scaled(Rule):
    factor: float

    def logits(self, history, logits):
        # A loop whose carry starts as a constant, which `shard_map` would refuse.
        return logits * jax.lax.fori_loop(
            0, history.length * 0 + 1, lambda _, x: x * self.factor, 1.0
        )


class Parity(Rule):
    odd: int

    def keeps(self, history, ids, logprobs):
        return ids % 2 == self.odd


class Until(Rule):
    token: int

    def stops(self, history):
        return history.newest(1)[0] == self.token
