"""What the sampler needs from a backend: a view of one row of logits.

A token's weight is `exp((logit - max) / temperature)`, and a mass is a sum of weights. A group is
128 tokens with consecutive ids. A row's summary is the best logit and the mass of each group.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from jaxdecode.sampling.ranking import Cut, Goal, Tally


class Prefix(Protocol):
    """A search's result: a pytree that may also hold work for the next search to reuse."""

    @property
    def cut(self) -> Cut: ...

    @property
    def tally(self) -> Tally: ...


T = TypeVar("T")


class Groups(NamedTuple):
    """The mass of each group of a row, and of them all."""

    masses: jax.Array  # [height, 128]
    whole: jax.Array


class Row(abc.ABC):
    """One row of logits, already summarised.

    Arrays over its groups are `[height, 128]`, in order of id. A `wanted` argument is False for a
    row whose result is not used, but which runs on beside others under `vmap`.

    Attributes:
      size: The vocabulary's.
      maxima: The ordinal of each group's best logit, and that of -inf past the last group.
      top: The ordinal of the best logit, or at least `INF_ORDINAL` if any is NaN.
      listed: Whether a row that races has its best tokens in a list already. Static.
      branches: Whether `when` skips the work that is not wanted. Static.
    """

    branches = True
    size: int
    maxima: jax.Array
    top: jax.Array
    listed: bool = False

    @abc.abstractmethod
    def weight(self, ordinals: jax.Array) -> jax.Array:
        """Unnormalised probabilities: 1 for the best token."""

    @abc.abstractmethod
    def groups(self, wanted: jax.Array) -> Groups:
        """The groups' masses, with no token cut."""

    def unweighed(self) -> Groups:
        """In place of masses that nothing needs."""
        return Groups(jnp.zeros(self.maxima.shape, jnp.float32), jnp.float32(1))

    @abc.abstractmethod
    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        """What `cut` keeps: in all, and of each group's mass."""

    @abc.abstractmethod
    def load(self, group: jax.Array) -> jax.Array:
        """The 128 ordinals of a group, `ABSENT` past the end of the row."""

    @abc.abstractmethod
    def find(self, goal: Goal, earlier: Prefix, wanted: jax.Array) -> Prefix:
        """The shortest prefix that meets `goal`.

        It may reuse the work in `earlier`: `nothing_found()`, or a prefix that is no shorter.
        """

    def find_listed(self, goal: Goal) -> Prefix:
        """`find`, if `listed`, for a goal of at most `MAX_RACE` tokens."""
        return self.find(goal, self.nothing_found(), jnp.bool_(True))

    @abc.abstractmethod
    def nothing_found(self) -> Prefix:
        """A result of `find` whose cut keeps everything."""

    @abc.abstractmethod
    def best_listed(self, found: Prefix, score: Callable[..., jax.Array]) -> jax.Array:
        """The id with the highest `score(ordinals, ids)`, in a list that holds the prefix found.

        The prefix's goal must have been at most `MAX_RACE` tokens.
        """

    @abc.abstractmethod
    def lanes(self) -> jax.Array:
        """0 to 127."""

    @abc.abstractmethod
    def positions(self, rows: int) -> jax.Array:
        """0, 1, 2... as `[rows, 128]`."""

    @abc.abstractmethod
    def column(self, masses: jax.Array, index: jax.Array) -> jax.Array:
        """`masses[:, index]`, filled out with zeros to `[n, 128]`."""

    @abc.abstractmethod
    def tally(self, chosen: jax.Array, masses: jax.Array) -> Tally:
        """How many groups are `chosen`, and the sum of their `masses`."""

    @abc.abstractmethod
    def pick(self, ordinals: jax.Array, lane: jax.Array) -> jax.Array:
        """`ordinals[lane]`."""

    @abc.abstractmethod
    def first(self, mask: jax.Array) -> jax.Array:
        """The position of the first True."""

    @abc.abstractmethod
    def argmax(self, scores: jax.Array) -> jax.Array:
        """The position of the highest score. None is negative."""

    @abc.abstractmethod
    def when(self, condition: jax.Array, then: Callable[[], T], otherwise: T) -> T:
        """`lax.cond`. Where rows run together, `then` runs on all if any of them needs it."""

    @abc.abstractmethod
    def while_loop(self, condition: Callable[[T], jax.Array], body: Callable[[T], T], init: T) -> T:
        """`lax.while_loop`."""
