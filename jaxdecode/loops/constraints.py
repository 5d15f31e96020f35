"""The constraints of `generate`, `beam_search` and `Request`, and what they do at each step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.op import Op
from jaxdecode.core.settings import check_penalties, is_literal
from jaxdecode.core.vocabulary import WHOLE, Vocabulary
from jaxdecode.ops.bans import bad_word_ends, newest_first, ngram_ends
from jaxdecode.ops.penalties import check_optional_bias, edit_rows, needed_edits
from pallas_kernels.portable.edits import Edits, Penalties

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
            valid &= self.no_repeat_ngram >= 0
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

    def forced(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array | None:
        """The token that each row must take next, or -1. It is None if no row ever has one."""
        rules = self.forced_tokens, self.thinking_limit, self.thinking_end
        return _forced_ids(tokens, lengths, *rules) if jax.tree.leaves(rules) else None

    def apply(self, logits: jax.Array, edits: Edits, forced: jax.Array | None) -> jax.Array:
        """Stores the result of `edits` and `forced`, for a processor or a beam search to read."""
        if jax.tree.leaves((edits, self.penalties)):
            logits = edit_rows(logits, edits, self.penalties)
        return logits if forced is None else _force(logits, forced)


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
        on["no_repeat_ngram"] = check.ints("no_repeat_ngram", no_repeat_ngram, low=0)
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

    history = newest_first(tokens if prompt is None else side_by_side([prompt, tokens]))
    lists = []
    if n is not None:
        lists.append(ngram_ends(history, n))
    if words is not None:
        lists.append(bad_word_ends(history, words))
    if table is not None:
        lists.append(_at_step(table, lengths))
    if pairs is not None:
        lists.append(jnp.where(pairs[..., 0] == lengths[:, None], pairs[..., 1], -1))
    if minimums is not None:
        lists.append(jnp.where((lengths < minimums)[:, None], eos_ids, -1))
    return side_by_side(lists)


def _find_forced(
    tokens: jax.Array,
    lengths: jax.Array,
    forced_tokens: jax.Array | None,
    limit: jax.Array | None,
    end: jax.Array | None,
) -> jax.Array:
    forced = jnp.full_like(tokens[:, 0], -1)
    if limit is not None and end is not None:
        # At least and not exactly, since one of `forced_tokens` may have taken its turn.
        overdue = (limit >= 0) & (lengths >= limit) & (tokens != end[:, None]).all(-1)
        forced = jnp.where(overdue, end, forced)
    if forced_tokens is not None:
        given = _at_step(forced_tokens, lengths)
        forced = jnp.where(given >= 0, given, forced)
    return forced


def _at_step(table: jax.Array, lengths: jax.Array) -> jax.Array:
    """`table[rows, steps, ...]` at each row's step, or -1 past its end."""
    index = lengths.reshape(-1, *[1] * (table.ndim - 1))
    return jnp.take_along_axis(table, index, axis=1, mode="fill", fill_value=-1)[:, 0]


def _only_forced(
    logits: jax.Array, forced: jax.Array, *, vocabulary: Vocabulary = WHOLE
) -> jax.Array:
    is_forced = vocabulary.ids(logits.shape[1])[None] == forced[:, None]
    certain = jnp.where(is_forced, 0.0, -jnp.inf).astype(logits.dtype)
    return jnp.where(forced[:, None] >= 0, certain, logits)


_banned_ids = Op("banned_ids", (1, 0, 1, 0, 2, 2, 2, 1, 0), _find_bans, shares=True)
_forced_ids = Op("forced_ids", (1, 0, 1, 0, 0), _find_forced, shares=True)
_force = Op("force", (1, 0), _only_forced, sharded=_only_forced, keeps_vocabulary=True)
