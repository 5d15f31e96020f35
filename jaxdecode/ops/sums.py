"""The sums over a row's survivors that give a logprob or an entropy.

The survivors are those of a cut, or a list of ids that an earlier draw kept. Either way the
logits' gradient is one elementwise function of them, so it stores nothing as wide as they are.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.rules import any_row, differentiated_as
from jaxdecode.core.vocabulary import Vocabulary, vary
from jaxdecode.ops.cutoff import find_cutoff, scaled_logits, weigh
from jaxdecode.xla import edits, summary
from pallas_kernels.portable.fields import declared, in_range
from pallas_kernels.portable.ranking import (
    INF_ORDINAL,
    INT_MAX,
    MIN_ORDINAL,
    Cut,
    flushed,
    from_ordinal,
    select,
    to_ordinal,
)
from pallas_kernels.portable.sampler import Cutoff
from pallas_kernels.portable.settings import Settings


class Sums(NamedTuple):
    """For each row. A scaled logit is `(logit - max) / temperature`, and a weight is its `exp`."""

    mass: jax.Array  # Of the survivors' weights.
    own: jax.Array | None = None  # The scaled logit of the scored token, if there is one.
    moment: jax.Array | None = None  # If not, the sum of weights times scaled logits.


def check_kept(check: Checks, kept: ArrayLike | None, settings: Settings) -> jax.Array | None:
    if kept is None:
        return None
    for name in declared(settings, "range"):
        if name != "temperature" and getattr(settings, name) is not None:
            need = "left out when kept is given, since kept already says which tokens survive"
            raise check.error(name, f"{name} and kept", need)
    return check.ints("kept", kept, "... K")


def sums(
    logits: jax.Array,
    tokens: jax.Array | None,
    kept: jax.Array | None,
    wanted: jax.Array,
    settings: Settings,
    *,
    vocabulary: Vocabulary,
    implementation: str,
) -> Sums:
    """The sums of `logits[rows, V]`. They mean nothing in a row that is not `wanted`."""
    x, fixed = lax.stop_gradient((logits, settings))
    measure = functools.partial(_measure, x, tokens, fixed, vocabulary, implementation)
    if kept is None:
        (values, cutoff), replayed = measure(), None
    else:
        kept = jnp.broadcast_to(kept, (len(x), kept.shape[-1]))
        size = x.shape[-1] * vocabulary.shards
        ids = _distinct(kept, tokens, size)
        overflowed = wanted & ~((kept >= 0) & (kept < size)).any(-1)
        listed = vary(_measure_list(x, tokens, fixed, ids, vocabulary), vocabulary.row_axes(x))

        def with_whole_rows() -> tuple[Sums, Cutoff]:
            # `jnp.where` fails here under a `vmap` over an Explicit mesh axis.
            return jax.tree.map(functools.partial(lax.select, overflowed), measure(), listed)

        values, cutoff = lax.cond(any_row(overflowed.any()), with_whole_rows, lambda: listed)
        replayed = ids, overflowed
    formula = jax.checkpoint(functools.partial(_formula, vocabulary))
    return differentiated_as(formula, values, logits, tokens, settings, cutoff, replayed)


def _measure(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: Settings,
    vocabulary: Vocabulary,
    implementation: str,
) -> tuple[Sums, Cutoff]:
    """The sums over what the filters keep, and its cutoff."""
    how: Any = {"axis_name": vocabulary.axis_name, "implementation": implementation}
    cutoff = find_cutoff(logits, settings, **how)
    if tokens is None:
        ids = vocabulary.ids(logits.shape[-1])[None]
        weights, scaled = weigh(scaled_logits(cutoff, settings, logits, ids))
        mass, moment = vocabulary.sum(summary.row_sums(weights, weights * scaled))
        return Sums(mass, moment=moment), cutoff
    ids = jnp.broadcast_to(tokens[:, None], (len(logits), 1))
    own = scaled_logits(cutoff, settings, vocabulary.take(logits, ids), ids)
    return Sums(cutoff.mass, own[:, 0]), cutoff


def _distinct(kept: jax.Array, tokens: jax.Array | None, size: int) -> jax.Array:
    """The ids in `kept` and the scored one, with -1 for a repeat or one outside the vocabulary."""
    scored = jnp.full(len(kept), -1 if tokens is None else tokens, jnp.int32)
    ids = lax.sort(jnp.concatenate([kept, scored[:, None]], axis=1), is_stable=False)
    previous = jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    return jnp.where((ids > previous) & (ids >= 0) & (ids < size), ids, -1)


def _measure_list(
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: Settings,
    ids: jax.Array,
    vocabulary: Vocabulary,
) -> tuple[Sums, Cutoff]:
    """`_measure`, for the distribution over `ids` alone. It reads no other logit."""
    values = jnp.where(ids >= 0, flushed(vocabulary.take(logits, ids)), -jnp.inf)
    ordinals = to_ordinal(values)
    top = ordinals.max(-1)
    best = jnp.where(ordinals == top[:, None], ids, INT_MAX).min(-1)
    greedy = settings.greedy | (settings.limit(INT_MAX) == 1)
    good = (top > -INF_ORDINAL) & (top < INF_ORDINAL) & in_range(settings)
    cut = select(greedy, Cut(top, best), Cut.at(MIN_ORDINAL))
    cutoff = select(good, Cutoff(from_ordinal(top), cut, jnp.float32(1)), Cutoff.of_bad_row())
    return _add_up(cutoff, ids, values, tokens, settings), cutoff


def _formula(
    vocabulary: Vocabulary,
    logits: jax.Array,
    tokens: jax.Array | None,
    settings: Settings,
    cutoff: Cutoff,
    replayed: tuple[jax.Array, jax.Array] | None,
) -> Sums:
    """The sums as JAX differentiates them, with the survivors held fixed."""
    rows, width = logits.shape
    ids = vocabulary.ids(width)
    if replayed is None:
        return vocabulary.sum(_add_up(cutoff, ids[None], logits, tokens, settings))

    def one_row(x: jax.Array, listed: jax.Array, overflowed: jax.Array, shared: Any) -> Sums:
        # A mask, since the gradient of a gather is a scatter, which would need a row of its own.
        local = jnp.where(listed >= 0, listed - vocabulary.offset(width), -1)
        counts = edits.bits(edits.pack(local, width)) | overflowed
        # The row takes the mask's shape, since XLA's GPU compiler stores a mask that is reshaped.
        x = jnp.where(counts, edits.by_word(x, -jnp.inf), -jnp.inf)
        cutoff, token, settings = jax.tree.map(lambda value: value[None], shared)
        return jax.tree.map(jnp.sum, _add_up(cutoff, edits.by_word(ids, -1), x, token, settings))

    shared = jax.tree.map(lambda value: jnp.broadcast_to(value, rows), (cutoff, tokens, settings))
    return vocabulary.sum(jax.vmap(one_row)(logits, *replayed, shared))


def _add_up(
    cutoff: Cutoff, ids: jax.Array, logits: jax.Array, tokens: jax.Array | None, settings: Settings
) -> Sums:
    scaled = scaled_logits(cutoff, settings, logits, ids)
    weights, finite = weigh(scaled)
    if tokens is None:
        return Sums(weights.sum(-1), moment=(weights * finite).sum(-1))
    # A mask and not a gather, so that the token's gradient is `1 - p` before it is rounded.
    return Sums(weights.sum(-1), jnp.where(ids == tokens[:, None], scaled, 0.0).sum(-1))
