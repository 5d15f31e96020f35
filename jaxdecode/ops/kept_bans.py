"""Writes into the rows of `kept` that overflowed the bans that a replay would bring back.

Such a row replays as its n best tokens, on logits that may lack the rollout's bans. Only a ban that
outranks a survivor can get among those. It is rare enough for plain JAX, in a branch for the batch.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.core.op import Op
from jaxdecode.ops.cutoff import find_cutoff
from jaxdecode.ops.top_k import largest
from jaxdecode.sampling.edits import WORD, Edits, Penalties
from jaxdecode.sampling.kept import Overflow
from jaxdecode.sampling.ranking import ABSENT, GROUP, MIN_ORDINAL, Cut, flushed, select, to_ordinal
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import WHOLE, VocabularySplit, vary
from jaxdecode.sampling.transforms import any_row
from jaxdecode.xla import summary
from jaxdecode.xla.batch import among_all_groups, shard_phase
from jaxdecode.xla.edits import edit, unpack

# Bans that weigh no more than this share of the survivors move no logprob by more.
_NEGLIGIBLE = 1e-5


def with_bans(
    kept: jax.Array,
    count: jax.Array,
    logits: jax.Array,
    edits: Edits,
    penalties: Penalties,
    settings: SamplingSettings,
    backend: Backend,
    reranked: jax.Array | None = None,
    grammar: jax.Array | None = None,
) -> jax.Array:
    """`kept`, for a draw with `count` survivors from `logits` under these edits.

    A row is `reranked` if something else changed its logits too. Where its bans would then have
    ranked is unknown, so they all count. `grammar` is the caller's own bitmask, if that of `edits`
    has other bans too.
    """
    if settings.greedy or not jax.tree.leaves((edits.bitmask, edits.banned_ids, edits.bias)):
        return kept
    if grammar is None and jax.tree.leaves((edits.banned_ids, edits.bias)):
        grammar = edits.bitmask
    operands = (
        logits,
        kept,
        count,
        reranked,
        grammar,
        edits,
        penalties,
        SamplingSettings(temperature=settings.temperature),
    )
    return _with_bans(*lax.stop_gradient(operands), backend=backend)


def _rows_with_bans(
    logits: jax.Array,
    kept: jax.Array,
    count: jax.Array,
    reranked: jax.Array | None,
    grammar: jax.Array | None,
    edits: Edits,
    penalties: Penalties,
    settings: SamplingSettings,
    *,
    backend: Backend,
) -> jax.Array:
    room, vocabulary = kept.shape[1], backend.vocabulary
    if room >= logits.shape[1] * vocabulary.shards:
        return kept
    kept = jnp.broadcast_to(kept, (len(logits), room))
    overflowed = jnp.broadcast_to(count > room, len(logits))
    ids = vocabulary.ids(logits.shape[1])[None]

    def rewritten() -> jax.Array:
        allowed = edit(logits, edits, penalties, vocabulary)
        unbanned = flushed(edit(logits, _without_bans(edits), penalties, vocabulary))
        survivors = jnp.where(overflowed, count, 1)
        cutoff = find_cutoff(
            allowed, dataclasses.replace(settings, top_k=survivors), backend=backend
        )
        cut = _through_last_survivor(cutoff.cut, allowed, ids, vocabulary)
        cut = cut if reranked is None else select(reranked, Cut.at(MIN_ORDINAL), cut)
        bans = jnp.where((allowed == -jnp.inf) & _keeps(cut, unbanned, ids), unbanned, -jnp.inf)

        # The first entry holds the count, so the last of these is the best ban that does not fit.
        values, best = largest(bans, room, backend)
        fits = _keeps(Cut(to_ordinal(values[:, -1]), best[:, -1] - 1), bans, ids)
        scale = jnp.asarray(settings.scale(), jnp.float32).reshape(-1, 1)
        weights = jnp.where(fits, 0.0, jnp.exp((bans - cutoff.top[:, None]) * scale))
        needs_mask = ~(vocabulary.sum(weights.sum(1)) <= _NEGLIGIBLE * cutoff.mass)
        if reranked is not None:
            needs_mask |= reranked & (values[:, -1] != -jnp.inf)
        listed = jnp.roll(jnp.where(values == -jnp.inf, -1, best), 1, axis=1)
        if grammar is not None:
            # A grammar's bans may fill the list, and a trainer who has only its mask would then
            # pass the test. The last place then goes to the best of the others, if they matter.
            is_other = unpack(grammar, ids.shape[1], vocabulary) & (bans > -jnp.inf)
            others = jnp.where(is_other, weights, 0.0)
            other = largest(others, 1, backend).indices[:, 0]
            matters = needs_mask & (vocabulary.sum(others.sum(1)) > _NEGLIGIBLE * cutoff.mass)
            matters &= vocabulary.sum((is_other & fits).sum(1)) == 0
            listed = listed.at[:, -1].set(jnp.where(matters, other, listed[:, -1]))
        rows = Overflow(survivors, needs_mask, listed).written()
        return vary(jnp.where(overflowed[:, None], rows, kept), vocabulary.row_axes(logits))

    return lax.cond(any_row(overflowed.any()), rewritten, lambda: kept)


def _without_bans(edits: Edits) -> Edits:
    bias = None if edits.bias is None else jnp.where(edits.bias == -jnp.inf, 0, edits.bias)
    return dataclasses.replace(edits, bitmask=None, banned_ids=None, bias=bias)


def _keeps(cut: Cut, logits: jax.Array, ids: jax.Array) -> jax.Array:
    return Cut(cut.ordinal[:, None], cut.last[:, None]).keeps(to_ordinal(flushed(logits)), ids)


def _through_last_survivor(
    cut: Cut, logits: jax.Array, ids: jax.Array, vocabulary: VocabularySplit
) -> Cut:
    """A backend may end a cut anywhere between the last survivor and the next token."""
    negated = jnp.where(_keeps(cut, logits, ids), -to_ordinal(flushed(logits)), ABSENT)
    lowest = vocabulary.max(negated.max(1))
    return Cut(-lowest, vocabulary.max(jnp.where(negated == lowest[:, None], ids, -1).max(1)))


def _finite_bits(logits: jax.Array, *, vocabulary: VocabularySplit = WHOLE) -> jax.Array:
    width = logits.shape[1]
    groups = summary.in_groups(logits, shard_phase(vocabulary, width))
    finite = (groups > -jnp.inf).reshape(*groups.shape[:2], GROUP // WORD, WORD)
    bits = jnp.uint32(1) << lax.broadcasted_iota(jnp.uint32, finite.shape, 3)
    words = jnp.where(finite, bits, 0).sum(-1, jnp.uint32).mT
    # Shards that share a word set different bits of it.
    return lax.collapse(vocabulary.sum(among_all_groups(words, 0, vocabulary, width)).mT, 1)


# The bitmask that allows the tokens whose logits are above -inf.
bitmask_of = Op("bitmask_of", "logits[V]", _finite_bits, sharded=_finite_bits)
_with_bans = Op(
    "kept_bans",
    "logits[V] kept[K] count[] reranked[] grammar[W] edits[ids] penalties[] settings[]",
    _rows_with_bans,
    sharded=_rows_with_bans,
    shares=True,
    folds_vmap=True,
)
