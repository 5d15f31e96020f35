"""All the rules of one call of a loop: those that its keywords make, and then the caller's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import ArrayLike, Checks, never_empty
from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule, checked_rules
from jaxdecode.core.settings import check_penalties
from jaxdecode.ops.penalties import needed_edits
from jaxdecode.rules.keywords.base import KeywordRule
from jaxdecode.rules.keywords.registry import KEYWORD_RULES
from jaxdecode.sampling.edits import Edits, Penalties


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RuleSet:
    """With the penalties, which the fused step applies itself, and the prompt that all read."""

    rules: tuple[Rule, ...]
    penalties: Penalties
    prompt: jax.Array  # [rows, P], or one for all.
    vocab_size: int = dataclasses.field(metadata={"static": True})
    prompt_len: jax.Array | None = None  # [rows], if no padding comes before a token.

    @classmethod
    def checked(
        cls,
        check: Checks,
        keywords: Mapping[str, Any],
        rules: Sequence[Rule | None] | None,
        prompt_tokens: ArrayLike | None,
        penalties: Mapping[str, ArrayLike | None],
        lacks: Sequence[str] = (),
    ) -> "RuleSet":
        """Against the batch and the vocabulary that `check` has seen."""
        prompt = check.ints(
            "prompt_tokens", () if prompt_tokens is None else prompt_tokens, "... P"
        )
        ours = filter(None, (rule.checked(check, keywords) for rule in KEYWORD_RULES))
        every = *ours, *checked_rules(check, rules, lacks=lacks)
        return cls(
            every, check_penalties(check, **penalties), never_empty(prompt), check.sizes["V"]
        )

    def is_valid(self) -> jax.Array | bool:
        """For each row, whether its keywords are in range. A bad penalty shows in the logits."""
        valid: jax.Array | bool = True
        for rule in self.rules:
            if isinstance(rule, KeywordRule):
                valid &= rule.is_valid(self.vocab_size)
        return valid

    def history(
        self, output: jax.Array, length: jax.Array, eos_ids: jax.Array, **private: Any
    ) -> History:
        """Of all rows."""
        prompt, private["_prompt_len"] = jnp.atleast_2d(self.prompt), self.prompt_len
        return History(prompt, output, length, eos_ids, self.vocab_size, **private)

    def edits(self, output: jax.Array, bitmask: jax.Array | None = None) -> Edits:
        """Those that a step has before any rule acts."""
        edits = Edits(bitmask, prompt_tokens=self.prompt, output_tokens=output)
        return needed_edits(edits, self.penalties)
