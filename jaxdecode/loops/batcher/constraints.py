"""A request's constraints as a slot holds them: in arrays of the batcher's fixed sizes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdecode.core.checks import Checks
from jaxdecode.loops.batcher.limits import Limits
from jaxdecode.loops.constraints import Constraints, check_constraints


def no_constraints(limits: Limits) -> Constraints:
    """Those of an idle slot. A list that the batcher has no room for is left out."""
    arrays: dict[str, Any] = {
        "bias_ids": np.full(limits.max_biases, -1, np.int32),
        "bias": np.zeros(limits.max_biases, np.float32),
        "no_repeat_ngram": np.zeros((), np.int32),
        "bad_words": np.full((limits.max_bad_words, limits.max_bad_word_len), -1, np.int32),
        "forced_tokens": np.full(limits.max_len, -1, np.int32),
        "banned_pairs": np.full((limits.max_banned_tokens, 2), -1, np.int32),
        "thinking_limit": np.full((), -1, np.int32),
        "thinking_end": np.full((), -1, np.int32),
    }
    return Constraints(**{name: array for name, array in arrays.items() if array.size})


def request_constraints(request: Any, limits: Limits, idle: Constraints) -> Constraints:
    """Checks a request's constraints. The result is `idle` itself if it has none."""
    check = Checks("Batcher.submit")
    check.ints("max_new_tokens", int(request.max_new_tokens))  # Fixes the batch's shape as ().
    check.sizes["V"] = limits.vocab_size
    bias_ids, bias = _biases(check, request.bias, limits)
    checked = check_constraints(
        check,
        bias_ids=bias_ids,
        bias=bias,
        bad_words=limits.table(
            check, "bad_words", request.bad_words, "max_bad_words", "max_bad_word_len"
        ),
        no_repeat_ngram=check.static_int("no_repeat_ngram", request.no_repeat_ngram),
        forced_tokens=jax.device_get(request.forced_tokens),
        thinking_limit=check.static_int("thinking_limit", request.thinking_limit, low=-1),
        thinking_end=jax.device_get(request.thinking_end),
    )
    on_host = jax.device_get(checked)
    if not on_host.in_range(limits.vocab_size):  # All else has been refused by now.
        raise check.error("thinking_end", "-1", "a token id, since thinking_limit is set")
    given: dict[str, Any] = {k: v for k, v in vars(on_host).items() if isinstance(v, np.ndarray)}
    if "forced_tokens" in given:
        given["forced_tokens"] = given["forced_tokens"][: request.max_new_tokens]
    steps = limits.lists(check, "banned_tokens", request.banned_tokens)
    if pairs := [(step, token) for step, ids in enumerate(steps) for token in ids]:
        limits.check_room(check, "banned_tokens", len(pairs), "max_banned_tokens")
        given["banned_pairs"] = np.array(pairs, np.int32)
    return dataclasses.replace(idle, **given) if given else idle


def _biases(check: Checks, bias: Any, limits: Limits) -> tuple[Any, Any]:
    if not isinstance(bias, Mapping | None):
        raise check.type_error("bias", type(bias).__name__, "a mapping from token id to bias")
    if not bias:
        return None, None
    limits.check_room(check, "bias", len(bias), "max_biases")
    ids = limits.ids(check, "the keys of bias", list(bias))
    amounts = jax.device_get(list(bias.values()))
    amounts = jax.device_get(Checks(check.op).floats("bias", amounts, "M"))
    if not (valid := amounts < np.inf).all():
        raise check.error("bias", str(amounts[~valid][0]), "finite, or -inf to ban a token")
    return ids, amounts.astype(np.float32)
