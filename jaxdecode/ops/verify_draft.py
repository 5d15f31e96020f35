"""Speculative decoding: which drafted tokens to keep."""

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, OpChecks
from jaxdecode.core.op import Op, dispatch
from jaxdecode.core.settings import check_sampling, suggests_keywords
from jaxdecode.ops.cutoff import find_cutoff, scaled_logits
from jaxdecode.ops.draft_probs import are_probabilities, at, draw_residual
from jaxdecode.ops.sample import row_keys, sample_rows
from jaxdecode.sampling import noise
from jaxdecode.sampling.settings import SamplingKeywords, SamplingSettings
from jaxdecode.sampling.split import WHOLE

_KEY_STREAM, _COIN_STREAM = range(2)


class VerifiedDraft(NamedTuple):
    """The result of `verify_draft`.

    `tokens` has the accepted draft tokens and one more, padded with -1. `count` is their number.
    """

    tokens: jax.Array
    count: jax.Array  # type: ignore[assignment]  # Hides `tuple.count`.


@suggests_keywords
def verify_draft(
    key: jax.Array,
    target_logits: ArrayLike,
    draft_tokens: ArrayLike,
    draft_probs: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> VerifiedDraft:
    """Accepts a prefix of a chain of drafted tokens, and adds a corrected or bonus token.

    The output is distributed exactly as if `sample` had drawn each token from the target. A
    greedy row accepts exactly the prefix that matches.

    Args:
      key: One PRNG key, or one per row with shape `[...]`.
      target_logits: `[..., n + 1, V]`. Entry `i` follows the first `i` drafted tokens.
      draft_tokens: `[..., n]`. A draft ends at its first id outside the vocabulary, such as -1.
      draft_probs: `[..., n, V]`, the distributions that the draft was drawn from, after its own
        filters. None, which is cheaper, for a deterministic draft.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`.
      **sampling: The settings of `sample`, with one value for all the positions of a row.

    Returns:
      int32 `tokens[..., n + 1]` and `count[...]`, which is from 1 to `n + 1`. A row whose chain
      reaches bad logits or probabilities has no tokens, and a count of 0. So does one that reaches
      a token to which `draft_probs` gives 0, since that cannot have been drawn from them.

    Example:
      >>> import jax, jax.numpy as jnp, jaxdecode
      >>> target = jnp.eye(4)[jnp.array([2, 0, 3])]  # The target would say 2, 0, 3.
      >>> tokens, count = jaxdecode.verify_draft(jax.random.key(0), target, [2, 1], temperature=0)
      >>> tokens.tolist(), int(count)
      ([2, 0, -1], 2)
    """
    check = OpChecks("verify_draft")
    logits = check.logits("target_logits", target_logits, "... n+1 V")
    if logits.shape[-2] == 0:
        raise check.error("target_logits", f"shape {logits.shape}", "[..., n + 1, V] with n >= 0")
    check.sizes["n"] = logits.shape[-2] - 1
    draft = check.ints("draft_tokens", draft_tokens, "... n")
    settings = check_sampling(check, logits.shape[-1], sampling)
    key, backend = check.keys("key", key), Backend.resolve(check, implementation, logits)
    probs = None if draft_probs is None else check.floats("draft_probs", draft_probs, "... n V")
    return _verify(key, logits, draft, settings, probs, backend=backend)


@dispatch
def _verify(
    key: jax.Array,
    logits: jax.Array,
    draft: jax.Array,
    settings: SamplingSettings,
    probs: jax.Array | None,
    *,
    backend: Backend,
) -> VerifiedDraft:
    operands = logits, row_keys(key, logits.shape[:-2]), draft, settings
    if probs is None:
        return _verify_fixed(*operands, backend=backend)
    return _verify_drawn(*operands, probs, backend=backend)


def _fixed_rows(
    logits: jax.Array,
    keys: noise.Key,
    draft: jax.Array,
    settings: SamplingSettings,
    *,
    backend: Backend,
) -> VerifiedDraft:
    # Sampling the target and keeping what matches accepts a draft with probability p, and
    # otherwise draws from the rest: rejection sampling, at the price of `sample` alone.
    keys = _position_keys(keys, logits.shape[1])
    drawn = sample_rows(logits, keys, _at_every_position(settings), backend=backend)
    accepted = _prefix_length((drawn[:, :-1] == draft) & (draft >= 0))
    return _chain(draft, accepted, at(drawn, accepted))


def _drawn_rows(
    logits: jax.Array,
    keys: noise.Key,
    draft: jax.Array,
    settings: SamplingSettings,
    draft_probs: jax.Array,
    *,
    backend: Backend,
) -> VerifiedDraft:
    logits, draft_probs, settings = jax.lax.stop_gradient((logits, draft_probs, settings))
    positions, size = logits.shape[1:]
    if positions == 1:  # No entry is read, but an empty axis cannot be indexed.
        draft_probs = jnp.zeros_like(logits)
    cutoff = find_cutoff(logits, _at_every_position(settings), backend=backend)
    # The bonus position is one more at which nothing was drafted.
    tokens = jnp.pad(draft, ((0, 0), (0, 1)), constant_values=-1)
    drafted = (tokens >= 0) & (tokens < size)
    ids = tokens[..., None]
    scaled = jax.vmap(scaled_logits, (1, None, 1, 1), 1)(
        cutoff, settings, WHOLE.take(logits, ids), ids
    )
    p_token = jnp.exp(scaled[..., 0]) / cutoff.mass
    q_token = WHOLE.take(draft_probs, ids[:, : draft_probs.shape[1]])[..., 0].astype(jnp.float32)
    q_token = jnp.where(are_probabilities(draft_probs, backend=backend), q_token, 0.0)
    q_token = jnp.pad(q_token, ((0, 0), (0, positions - q_token.shape[1])))
    # A token that q could not have drawn would always be accepted, however unlikely it is.
    spoilt = drafted & (q_token == 0)

    # An Exp(1) variate is under -log(1 - r) with probability r, however small r is.
    coins = noise.exponential(*_derive(keys, positions, _COIN_STREAM))
    lucky = (p_token >= q_token) | (coins < -jnp.log1p(-p_token / q_token))
    accepted = _prefix_length(drafted & ~spoilt & (p_token > 0) & lucky)

    keys = noise.Key(_position_keys(keys, 1).words[:, 0])
    cutoff = jax.tree.map(lambda x: at(x, accepted), cutoff)
    token = draw_residual(
        logits,
        draft_probs,
        accepted,
        at(drafted, accepted),
        keys,
        cutoff,
        settings,
        backend=backend,
    )
    return _chain(draft, accepted, jnp.where(at(spoilt, accepted), -1, token))


def _at_every_position(settings: SamplingSettings) -> SamplingSettings:
    return jax.tree.map(lambda x: x[:, None], settings)


def _derive(keys: noise.Key, count: int, stream: int) -> noise.Words:
    """64 fresh bits for each of `count` positions of each row.

    The counters are negative, as those of `sample`, `split` and `fold_in` are not. So it does no
    harm if the draft was drawn with the same key.
    """
    positions = ~jnp.arange(count, dtype=jnp.int32)
    return jax.vmap(lambda key: key.bits(stream, positions))(keys)


def _position_keys(keys: noise.Key, count: int) -> noise.Key:
    return noise.Key(jnp.stack(_derive(keys, count, _KEY_STREAM), axis=-1))


def _prefix_length(mask: jax.Array) -> jax.Array:
    length = mask.shape[1]
    return jnp.where(mask, length, jnp.arange(length, dtype=jnp.int32)).min(1, initial=length)


def _chain(draft: jax.Array, accepted: jax.Array, token: jax.Array) -> VerifiedDraft:
    count = jnp.where(token >= 0, accepted + 1, 0)
    position = jnp.arange(draft.shape[1] + 1, dtype=jnp.int32)[None]
    tokens = jnp.where(
        position < accepted[:, None], jnp.pad(draft, ((0, 0), (0, 1))), token[:, None]
    )
    return VerifiedDraft(jnp.where(position < count[:, None], tokens, -1), count)


_OPERANDS = "logits[n+1 V] keys[words] draft[n] settings[]"
_verify_fixed = Op("verify_draft", _OPERANDS, _fixed_rows)
_verify_drawn = Op("verify_draft", f"{_OPERANDS} draft_probs[n V]", _drawn_rows)
