"""What the sampler needs from a backend: a view of one row of logits."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdecode.sampling.ranking import Cut, Goal, Tally


class Groups(NamedTuple):
    """The mass of each group of a row, and of them all."""

    masses: jax.Array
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
    """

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

    @abc.abstractmethod
    def within(self, cut: Cut) -> tuple[Tally, jax.Array]:
        """What `cut` keeps: in all, and of each group's mass."""

    @abc.abstractmethod
    def load(self, group: jax.Array) -> jax.Array:
        """The 128 ordinals of a group, `ABSENT` past the end of the row."""

    @abc.abstractmethod
    def find(self, goal: Goal, earlier: Any, wanted: jax.Array) -> Any:
        """The shortest prefix that meets `goal`, as a pytree that has its `cut` and `tally`.

        It may reuse the work in `earlier`: `nothing_found()`, or a prefix that is no shorter.
        """

    def find_listed(self, goal: Goal) -> Any:
        """`find`, if `listed`, for a goal of at most `MAX_RACE` tokens."""
        return self.find(goal, self.nothing_found(), jnp.bool_(True))

    @abc.abstractmethod
    def nothing_found(self) -> Any:
        """A result of `find` whose cut keeps everything."""

    @abc.abstractmethod
    def best_listed(self, found: Any, score: Callable[..., jax.Array]) -> jax.Array:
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
    def when(self, condition: jax.Array, then: Callable[[], Any], otherwise: Any) -> Any:
        """`lax.cond`. Where rows run together, `then` runs on all if any of them needs it."""

    @abc.abstractmethod
    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
        """`lax.while_loop`."""
