"""The constraints of one call together, and what they come to at a step."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import ArrayLike, Checks, never_empty
from jaxdecode.core.settings import check_penalties
from jaxdecode.ops.penalties import needed_edits
from jaxdecode.rules.base import Constraint
from jaxdecode.rules.forcing import Forced
from jaxdecode.rules.history import History
from jaxdecode.rules.registry import CONSTRAINTS
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.xla.edits import allows_only, totalled

T = TypeVar("T")


class Effects(NamedTuple):
    """What the constraints make of a history. A kind that none of them has is None."""

    edits: Edits  # Only `added_ids`, `added` and `banned_ids`.
    forced: Forced | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraints:
    """Those that are on. Their arrays have a row for each of the batch, or one for all."""

    rules: tuple[Constraint, ...]
    penalties: Penalties
    prompt: jax.Array  # [rows, P]
    vocab_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(
        cls,
        check: Checks,
        given: Mapping[str, Any],
        prompt_tokens: ArrayLike | None,
        **penalties: ArrayLike | None,
    ) -> "Constraints":
        """Against the batch and the vocabulary that `check` has seen."""
        prompt = check.ints(
            "prompt_tokens", () if prompt_tokens is None else prompt_tokens, "... P"
        )
        rules = _present(rule.checked(check, given) for rule in CONSTRAINTS)
        checked = check_penalties(check, **penalties)
        return cls(tuple(rules), checked, never_empty(prompt), check.sizes["V"])

    def is_valid(self) -> jax.Array | bool:
        """For each row. A bad penalty shows in the logits."""
        valid: jax.Array | bool = True
        for rule in self.rules:
            valid &= rule.is_valid(self.vocab_size)
        return valid

    def for_each_row(self, rows: int) -> "Constraints":
        def broadcast(x: jax.Array, rank: int) -> jax.Array:
            return jnp.broadcast_to(x, (rows, *x.shape[x.ndim - rank :]))

        def each(rule: Constraint) -> Constraint:
            arrays = {
                name: broadcast(vars(rule)[name], k.rank) for name, k in rule.keywords().items()
            }
            return dataclasses.replace(rule, **arrays)

        penalties = jax.tree.map(lambda x: broadcast(x, 0), self.penalties)
        rules = tuple(map(each, self.rules))
        return Constraints(rules, penalties, broadcast(self.prompt, 1), self.vocab_size)

    def edits(self, effects: Effects, output: jax.Array) -> Edits:
        """All of a step's edits: its `effects`, the biases, and the history for the penalties."""
        edits = dataclasses.replace(effects.edits, prompt_tokens=self.prompt, output_tokens=output)
        for ids, amounts in _present(rule.biases() for rule in self.rules):
            assert edits.bias is None, "only one constraint may have biases"
            edits = dataclasses.replace(edits, bias_ids=ids, bias=amounts)
        return needed_edits(edits, self.penalties)

    # The methods below see one row.

    def history(
        self,
        output: jax.Array,
        length: jax.Array,
        eos_ids: jax.Array,
        bitmask: jax.Array | None = None,
        *,
        shares_prompt: bool = False,
    ) -> History:
        """`bitmask` has what a grammar allows on this step."""
        ending = eos_ids, jnp.bool_(False) if bitmask is None else allows_only(bitmask, eos_ids)
        return History(self.prompt, output, length, *ending, self.vocab_size, shares_prompt)

    def effects(self, history: History) -> Effects:
        def from_each(method: Callable[[Constraint], T | None]) -> list[T]:
            return _present(map(method, self.rules))

        edits, forced = Edits(), None
        if amounts := from_each(lambda rule: rule.amounts(history)):
            ids, added = map(jnp.concatenate, zip(*amounts, strict=True))
            ids, added = (ids, added) if len(amounts) == 1 else totalled(ids, added)
            edits = dataclasses.replace(edits, added_ids=ids, added=added)
        if bans := from_each(lambda rule: rule.bans(history)):
            edits = dataclasses.replace(edits, banned_ids=jnp.concatenate(bans))
        given = from_each(lambda rule: rule.forces(history))
        overdue = from_each(lambda rule: rule.forces_when_allowed(history))
        if given or overdue:
            none = jnp.full_like(history.length, -1)
            first, second = (functools.reduce(_or_else, ids, none) for ids in (given, overdue))
            forced = Forced(first, jnp.where(first >= 0, -1, second))
        return Effects(edits, forced)

    def may_stop(self, history: History) -> jax.Array:
        holds = _present(rule.holds_stops(history) for rule in self.rules)
        return ~functools.reduce(jnp.logical_or, holds, jnp.bool_(False))


def _present(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def _or_else(token: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(token >= 0, token, other)
