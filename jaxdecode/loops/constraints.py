"""The constraints of `generate`, `beam_search` and `Request`, and what they do at each step."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_penalties, is_literal
from jaxdecode.loops.forcing import Forced
from jaxdecode.ops.bans import MAX_NGRAM, bad_word_ends, newest_first, ngram_ends
from jaxdecode.ops.penalties import check_optional_bias, needed_edits
from jaxdecode.sampling.edits import Edits, Penalties
from jaxdecode.sampling.transforms import any_row

# An output with room for more than this is searched only as far as it has got, in strides of 8.
_SHORT_OUTPUT = 4096

# How many trailing axes of each field belong to one row. The rows may share any of them.
_RANKS = {
    **dict.fromkeys(("penalties", "no_repeat_ngram", "thinking_limit", "thinking_end"), 0),
    **dict.fromkeys(("prompt_tokens", "bias_ids", "bias", "forced_tokens"), 1),
    **dict.fromkeys(("bad_words", "banned_tokens", "banned_pairs"), 2),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraints:
    """The loops' keywords of the same names. One that is off is None, and compiles to nothing."""

    penalties: Penalties = dataclasses.field(default_factory=Penalties)
    prompt_tokens: jax.Array | None = None
    bias_ids: jax.Array | None = None
    bias: jax.Array | None = None
    no_repeat_ngram: jax.Array | None = None
    bad_words: jax.Array | None = None
    forced_tokens: jax.Array | None = None
    banned_tokens: jax.Array | None = None
    # A batcher's `banned_tokens`: each a step and an id, which take less room than a table.
    banned_pairs: jax.Array | None = None
    thinking_limit: jax.Array | None = None
    thinking_end: jax.Array | None = None

    def __bool__(self) -> bool:
        return bool(jax.tree.leaves(dataclasses.replace(self, prompt_tokens=None)))

    def in_range(self, size: int) -> jax.Array | bool:
        """Whether each row's integers are valid, for a vocabulary of `size`."""
        valid: jax.Array | bool = True
        if self.no_repeat_ngram is not None:
            valid &= (self.no_repeat_ngram >= 0) & (self.no_repeat_ngram <= MAX_NGRAM)
        if self.forced_tokens is not None:
            valid &= ((self.forced_tokens >= -1) & (self.forced_tokens < size)).all(-1)
        if (limit := self.thinking_limit) is not None and (end := self.thinking_end) is not None:
            valid &= (limit == -1) | (limit >= 0) & (end >= 0) & (end < size)
        return valid

    def for_each_row(self, rows: int) -> "Constraints":
        def broadcast(name: str, rank: int) -> Any:
            return jax.tree.map(
                lambda x: jnp.broadcast_to(x, (rows, *x.shape[x.ndim - rank :])),
                getattr(self, name),
            )

        return Constraints(**{name: broadcast(name, rank) for name, rank in _RANKS.items()})

    def edits(
        self, tokens: jax.Array, lengths: jax.Array, eos_ids: jax.Array, minimums: jax.Array | None
    ) -> Edits:
        """What to do to the logits of rows whose output so far is `tokens[rows, N]`."""
        bans = self.no_repeat_ngram, self.bad_words, self.banned_tokens, self.banned_pairs
        banned = None
        if jax.tree.leaves((bans, minimums)):
            banned = _banned_ids(tokens, lengths, self.prompt_tokens, *bans, eos_ids, minimums)
        edits = Edits(None, self.bias_ids, self.bias, self.prompt_tokens, tokens, banned)
        return needed_edits(edits, self.penalties)

    def forced(self, tokens: jax.Array, lengths: jax.Array) -> Forced | None:
        """The token that each row must take next. It is None if no row ever has one."""
        rules = self.forced_tokens, self.thinking_limit, self.thinking_end
        return _forced_ids(tokens, lengths, *rules) if jax.tree.leaves(rules) else None


def check_constraints(
    check: Checks,
    *,
    prompt_tokens: ArrayLike | None = None,
    bias_ids: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    no_repeat_ngram: ArrayLike | None = None,
    bad_words: ArrayLike | None = None,
    forced_tokens: ArrayLike | None = None,
    banned_tokens: ArrayLike | None = None,
    thinking_limit: ArrayLike | None = None,
    thinking_end: ArrayLike | None = None,
    **penalties: ArrayLike | None,
) -> Constraints:
    """Checks them against the batch and the vocabulary that `check` has seen."""
    an_id: Any = {"low": -1, "high": check.sizes["V"] - 1}
    on: dict[str, jax.Array] = {}
    if prompt_tokens is not None:
        on["prompt_tokens"] = check.ints("prompt_tokens", prompt_tokens, "... P")
    ids, amounts = check_optional_bias(check, bias_ids, bias)
    if ids is not None and amounts is not None and ids.size:
        on["bias_ids"], on["bias"] = ids, amounts
    if no_repeat_ngram is not None and not is_literal(no_repeat_ngram, 0):
        on["no_repeat_ngram"] = check.ints(
            "no_repeat_ngram", no_repeat_ngram, low=0, high=MAX_NGRAM
        )
    if bad_words is not None:
        on["bad_words"] = check.sequences("bad_words", bad_words, "... words length")
    if forced_tokens is not None:
        on["forced_tokens"] = check.sequences("forced_tokens", forced_tokens, "... F", **an_id)
    if banned_tokens is not None:
        on["banned_tokens"] = check.sequences("banned_tokens", banned_tokens, "... steps ids")
    if thinking_limit is not None and not is_literal(thinking_limit, -1):
        if thinking_end is None:
            raise check.error("thinking_end", "None", "a token id, since thinking_limit is set")
        on["thinking_limit"] = check.ints("thinking_limit", thinking_limit, low=-1)
        on["thinking_end"] = check.ints("thinking_end", thinking_end, **an_id)
    arrays = {name: array for name, array in on.items() if array.size}
    return Constraints(check_penalties(check, **penalties), **arrays)


# The functions below get `[rows, ...]` arrays. All but the first may have one row for all.


def _find_bans(
    tokens: jax.Array,
    lengths: jax.Array,
    prompt: jax.Array | None,
    n: jax.Array | None,
    words: jax.Array | None,
    table: jax.Array | None,
    pairs: jax.Array | None,
    eos_ids: jax.Array,
    minimums: jax.Array | None,
) -> jax.Array:
    def side_by_side(lists: list[jax.Array]) -> jax.Array:
        return jnp.hstack([jnp.broadcast_to(ids, (len(tokens), ids.shape[1])) for ids in lists])

    def from_history(tokens: jax.Array) -> jax.Array:
        history = newest_first(tokens if prompt is None else side_by_side([prompt, tokens]))
        ends = [] if words is None else [bad_word_ends(history, words)]
        return side_by_side(ends if n is None else [*ends, ngram_ends(history, n)])

    def within(size: int) -> jax.Array:
        """`from_history`, for outputs no longer than `size`."""

        def searched() -> jax.Array:
            spare = 0 if n is None else tokens.shape[1] - size
            return jnp.pad(from_history(tokens[:, :size]), ((0, 0), (0, spare)), constant_values=-1)

        if size <= _SHORT_OUTPUT:
            return searched()
        shorter = functools.partial(within, size // 8)
        return lax.cond(any_row((lengths > size // 8).any()), searched, shorter)

    lists = []
    if table is not None:
        lists.append(_at_step(table, lengths))
    if pairs is not None:
        lists.append(jnp.where(pairs[..., 0] == lengths[:, None], pairs[..., 1], -1))
    if minimums is not None:
        lists.append(jnp.where((lengths < minimums)[:, None], eos_ids, -1))
    if n is not None or words is not None:  # Last, so that a long list ends in its padding.
        lists.append(within(tokens.shape[1]))
    return side_by_side(lists)


def _find_forced(
    tokens: jax.Array,
    lengths: jax.Array,
    forced_tokens: jax.Array | None,
    limit: jax.Array | None,
    end: jax.Array | None,
) -> Forced:
    given = overdue = jnp.full_like(tokens[:, 0], -1)
    if forced_tokens is not None:
        given = jnp.maximum(given, _at_step(forced_tokens, lengths))
    if limit is not None and end is not None:
        # At least and not exactly, since it may have had to wait.
        is_due = (limit >= 0) & (lengths >= limit) & (tokens != end[:, None]).all(-1)
        overdue = jnp.where(is_due & (given < 0), end, overdue)
    return Forced(given, overdue)


def _at_step(table: jax.Array, lengths: jax.Array) -> jax.Array:
    """`table[rows, steps, ...]` at each row's step, or -1 past its end."""
    index = lengths.reshape(-1, *[1] * (table.ndim - 1))
    return jnp.take_along_axis(table, index, axis=1, mode="fill", fill_value=-1)[:, 0]


_banned_ids = Op("banned_ids", (1, 0, 1, 0, 2, 2, 2, 1, 0), _find_bans, shares=True)
_forced_ids = Op("forced_ids", (1, 0, 1, 0, 0), _find_forced, shares=True)
