"""What XLA works out for all the rows of a batch together: summaries, and short lists."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.ranking import (
    ABSENT,
    GROUP,
    INF_ORDINAL,
    logit_ordinal,
)
from jaxdecode.sampling.settings import MAX_RACE, SHORT_LIST, SamplingSettings
from jaxdecode.sampling.split import WHOLE, VocabularySplit
from jaxdecode.xla import selector, summary


class Shard(NamedTuple):
    """This device's part of the vocabulary, and the kernel that summarises it, if one does."""

    vocabulary: VocabularySplit = WHOLE
    summarise: Callable[..., tuple[jax.Array, jax.Array]] | None = None


UNSPLIT = Shard()


class BatchSummary(NamedTuple):
    """What the sampler knows of each row before it starts on any."""

    groups: jax.Array | None  # This device's logits as `[rows, G, 128]`, unless ragged.
    own_maxima: jax.Array  # Of this device's groups.
    own_masses: jax.Array | None  # Likewise, from a kernel. XLA weighs groups only if it must.
    group_maxima: jax.Array  # The best ordinal in each group of the whole vocabulary, as tiles.
    listed: tuple[jax.Array, jax.Array] | None  # The ordinals and ids of the best tokens, in order.
    lengths: jax.Array | None  # The k of each row that races, and else 0, if any may race.


def summarise_batch(
    logits: jax.Array,
    settings: SamplingSettings,
    shard: Shard,
    *,
    least: int,
) -> BatchSummary:
    """It lists at least the `least` best tokens of every row."""
    width, vocabulary = logits.shape[1], shard.vocabulary
    phase = shard_phase(vocabulary, width)
    groups, masses = summary.in_groups(logits, phase), None
    if shard.summarise is None:
        maxima = summary.maxima(groups)
    else:
        scale = jnp.asarray(settings.scale(), jnp.float32)
        maxima, masses = shard.summarise(logits, scale, phase)
    group_maxima = vocabulary.max(
        among_all_groups(logit_ordinal(maxima), ABSENT, vocabulary, width)
    )
    tiles = as_tiles(group_maxima, -INF_ORDINAL)
    # Ragged rows are filled out anew for each pass, which a GPU fuses. Kept, they would be a copy.
    kept = None if vocabulary == WHOLE and width % GROUP else groups
    unlisted = BatchSummary(kept, maxima, masses, tiles, None, None)

    def shortlists(k: int) -> tuple[jax.Array, jax.Array]:
        room = max(least, MAX_RACE)
        one = functools.partial(shortlist, k=k, room=room, vocabulary=vocabulary, width=width)
        return jax.vmap(one)(groups, group_maxima)

    if settings.greedy or settings.top_k is None:
        return unlisted._replace(listed=shortlists(least) if least else None)
    k = jnp.broadcast_to(settings.limit(width * vocabulary.shards), len(logits))
    lengths = jnp.where(k <= MAX_RACE, k, 0)
    if settings.only_races:
        return unlisted._replace(listed=shortlists(max(least, settings.most)), lengths=lengths)
    sizes = sorted({max(least, size) for size in (0, SHORT_LIST, MAX_RACE)})
    # A greedy row needs no list.
    choice = sum(jnp.int32(lengths.max(initial=0) > max(size, 1)) for size in sizes[:-1])
    listed = lax.switch(choice, [functools.partial(shortlists, size) for size in sizes])
    return unlisted._replace(listed=listed, lengths=lengths)


def shortlist(
    groups: jax.Array,
    group_maxima: jax.Array,
    k: int,
    room: int,
    vocabulary: VocabularySplit,
    width: int,
) -> tuple[jax.Array, jax.Array]:
    """The ordinals and ids of a row's `k` best tokens, in order, filled out to `room`.

    `groups` are this device's part of the row.
    """
    ordinals = ids = jnp.zeros_like(group_maxima[:0])
    if k:
        first = vocabulary.offset(width) // GROUP
        ordinals, _, ids = selector.best_tokens(
            groups[None], group_maxima[None], k, lambda x, _: logit_ordinal(x), first=first
        )
    if k and vocabulary != WHOLE:
        ordinals, ids = vocabulary.concatenate(ordinals, ids)
        ordinals, found = selector.best(ordinals, k)
        ids = ids[found]
    padding = 0, room - len(ids)
    return jnp.pad(ordinals, padding, constant_values=ABSENT), jnp.pad(ids, padding)


def as_tiles(entries: jax.Array, blank: float) -> jax.Array:
    """An entry for each group, as `[..., height, 128]`."""
    *batch, groups = entries.shape
    padding = [(0, 0)] * len(batch) + [(0, -groups % GROUP)]
    return jnp.pad(entries, padding, constant_values=blank).reshape(
        *batch, -(-groups // GROUP), GROUP
    )


def shard_phase(vocabulary: VocabularySplit, width: int) -> jax.Array | None:
    """How far into a group this shard starts, unless every shard starts on one."""
    if vocabulary == WHOLE or width % GROUP == 0:
        return None
    return jnp.asarray(vocabulary.offset(width) % GROUP)


def among_all_groups(
    entries: jax.Array, blank: float, vocabulary: VocabularySplit, width: int
) -> jax.Array:
    """This device's groups among those of the whole vocabulary."""
    if vocabulary == WHOLE:
        return entries
    groups = -(-width * vocabulary.shards // GROUP)
    # One spare, since the last shard's last group may lie wholly past the end.
    whole = jnp.full_like(entries, blank, shape=(*entries.shape[:-1], groups + 1))
    first = vocabulary.offset(width) // GROUP
    return lax.dynamic_update_slice_in_dim(whole, entries, first, axis=-1)[..., :groups]
