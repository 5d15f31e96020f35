"""`score` on one device's rows, a chunk at a time.

Each row that is scored takes one of two routes: a product with the columns that it kept, or with
the whole head. A loop for each route gathers its rows into chunks, so padding costs nothing. The
backward pass runs the same loops, makes each chunk's logits again, and differentiates `sums.py`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.sampling.ranking import INT_MAX, cdiv
from jaxdecode.sampling.settings import SamplingSettings
from jaxdecode.sampling.split import vary, varying_axes
from jaxdecode.scoring.head import Head, Product
from jaxdecode.scoring.replay import count_ids, distinct, replayed_logits
from jaxdecode.scoring.sums import Sums, listed_sums, sums
from jaxdecode.xla import edits

T = TypeVar("T")
Scores = tuple[jax.Array, jax.Array]  # Logprobs [rows, N] and entropies [rows].

# A gathered column takes about as long as this many of a whole product. Tuned on the CPU.
_COLUMNS_PER_GATHERED = 64


class Rows(NamedTuple):
    hidden: jax.Array  # [rows, D]
    tokens: jax.Array  # [rows, N]
    kept: jax.Array | None  # [rows, K]
    mask_index: jax.Array | None  # [rows], since many may share one of the bitmasks.
    soft_cap: jax.Array | None  # [rows]
    settings: SamplingSettings  # [rows]


class Floats(NamedTuple):
    """The parts of `Rows` that have a gradient."""

    hidden: jax.Array
    soft_cap: jax.Array | None
    temperature: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is static in a call."""

    chunk: int
    backend: Backend
    precision: str | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def score_rows(plan: Plan, rows: Rows, head: Head, bitmasks: jax.Array | None) -> Scores:
    def score(chunk: _Chunk, scores: Scores) -> Scores:
        return chunk.written(scores, chunk.scores(chunk.logits(), chunk.floats))

    zeros = jnp.zeros_like(rows.tokens, jnp.float32)
    return _each_chunk(plan, rows, head, bitmasks, score, (zeros, zeros.sum(1)))


class _Saved(NamedTuple):
    rows: Rows
    head: Head
    bitmasks: jax.Array | None
    entropy: jax.Array


def _forward(
    plan: Plan, rows: Rows, head: Head, bitmasks: jax.Array | None
) -> tuple[Scores, _Saved]:
    scores = score_rows(plan, rows, head, bitmasks)
    return scores, _Saved(rows, head, bitmasks, scores[1])


def _backward(plan: Plan, saved: _Saved, weights: Scores) -> tuple[Rows, Head, None]:
    rows, head, bitmasks, entropy = saved

    def differentiate(chunk: _Chunk, totals: tuple[Floats, Head]) -> tuple[Floats, Head]:
        of_rows, of_head = totals
        scores = functools.partial(chunk.scores, entropy=chunk.read(entropy))
        slopes, others = jax.vjp(scores, chunk.logits(), chunk.floats)[1](chunk.read(weights))
        of_hidden, of_head = chunk.product.transposed(chunk.rows.hidden, chunk.ids, slopes, of_head)
        others = others._replace(hidden=_gradient_of(rows.hidden, of_hidden))
        return chunk.written(of_rows, others), of_head

    axes = varying_axes(rows.hidden) | varying_axes(head.columns)
    zeros = (
        jax.tree.map(jnp.zeros_like, _floats(rows)),
        vary(jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), head), axes),
    )
    of_rows, of_head = _each_chunk(plan, rows, head, bitmasks, differentiate, zeros)
    nothing: Rows = jax.tree.map(lambda _: None, rows)
    settings = dataclasses.replace(nothing.settings, temperature=of_rows.temperature)
    return (
        nothing._replace(hidden=of_rows.hidden, soft_cap=of_rows.soft_cap, settings=settings),
        jax.tree.map(_gradient_of, head, of_head),
        None,
    )


score_rows.defvjp(_forward, _backward)


def _floats(rows: Rows) -> Floats:
    return Floats(rows.hidden, rows.soft_cap, rows.settings.temperature)


def _gradient_of(x: jax.Array, part: jax.Array) -> jax.Array:
    """Sums the float32 parts of the devices that share `x`, before it rounds them."""
    shared = tuple(sorted(varying_axes(part) - varying_axes(x), key=str))
    return (lax.psum(part, shared) if shared else part).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """Rows that take the same route."""

    places: jax.Array  # [chunk], among all the rows. Past their end for a row that only fills up.
    rows: Rows
    ids: jax.Array | None  # [chunk, K + 1], the columns that they need, or None for all.
    bitmask: jax.Array | None  # [chunk, W]
    product: Product
    backend: Backend

    @property
    def floats(self) -> Floats:
        return _floats(self.rows)

    def read(self, tree: T) -> T:
        return jax.tree.map(lambda x: x.at[self.places].get(mode="fill", fill_value=0), tree)

    def written(self, tree: T, own: T) -> T:
        return jax.tree.map(lambda x, y: x.at[self.places].set(y, mode="drop"), tree, own)

    def logits(self) -> jax.Array:
        return self.product.logits(self.rows.hidden, self.ids)

    def scores(self, logits: jax.Array, floats: Floats, entropy: jax.Array | None = None) -> Scores:
        tokens, kept, ids = self.rows.tokens, self.rows.kept, self.ids
        settings = dataclasses.replace(self.rows.settings, temperature=floats.temperature)
        logits = self._masked(_capped(logits, floats.soft_cap))

        def whole(logits: jax.Array, tokens: jax.Array | None) -> Sums:
            return sums(logits, tokens, None, jnp.bool_(True), settings, self.backend)

        # The scored token joins the survivors for its logprob, but not for the entropy.
        if kept is None:
            scored = spread = whole(logits, tokens)
        elif ids is None:
            with_token, without = replayed_logits(logits, kept, tokens, self.backend)
            scored, spread = whole(with_token, tokens), whole(without, None)
        else:
            only_scored = (ids == tokens) & (kept != tokens).all(1, keepdims=True)
            scored, _ = listed_sums(logits, ids, tokens, settings)
            spread, _ = listed_sums(logits, jnp.where(only_scored, -1, ids), None, settings)
        return scored.logprobs(tokens, self.product.vocab_size), spread.entropy(entropy)

    def _masked(self, logits: jax.Array) -> jax.Array:
        if self.bitmask is None:
            return logits
        if self.ids is None:
            allowed = edits.unpack(self.bitmask, logits.shape[1], self.backend.vocabulary)
        else:
            allowed = jax.vmap(edits.is_set)(self.bitmask, self.ids)
        return jnp.where(allowed, logits, -jnp.inf)


def _capped(logits: jax.Array, soft_cap: jax.Array | None) -> jax.Array:
    if soft_cap is None:
        return logits
    valid = (soft_cap[:, None] > 0) & (soft_cap[:, None] < jnp.inf)
    cap = jnp.where(valid, soft_cap[:, None], 1.0)
    # What is not finite stays out of the quotient, whose gradient would be NaN.
    finite = jnp.isfinite(logits)
    unit = jnp.where(finite, jnp.tanh(jnp.where(finite, logits, 0.0) / cap), jnp.sign(logits))
    good = valid & ~jnp.isnan(logits)
    capped = jnp.where(logits == -jnp.inf, -jnp.inf, cap * jnp.where(good, unit, 0.0))
    return jnp.where(good, capped, jnp.nan)


def _each_chunk(
    plan: Plan,
    rows: Rows,
    head: Head,
    bitmasks: jax.Array | None,
    visit: Callable[[_Chunk, T], T],
    carry: T,
) -> T:
    count, vocabulary = len(rows.tokens), plan.backend.vocabulary
    if not rows.tokens.size:
        return carry
    height = max(min(plan.chunk, count), 2)  # XLA's CPU backend miscompiles some products of one.
    product = Product(head, vocabulary, plan.precision)
    size = product.vocab_size

    def route(takes: jax.Array, most_ids: int | None, carry: T) -> T:
        """Visits the rows that it `takes`, with so many columns each, or with the whole head."""
        order = jnp.flatnonzero(takes, size=cdiv(count, height) * height, fill_value=count)

        def one_chunk(i: jax.Array, carry: T) -> T:
            places = order.reshape(-1, height)[i]
            # The last chunk fills up with its first row, which is no slower than any other.
            own: Rows = jax.tree.map(
                lambda x: x[jnp.where(places < count, places, places[0])], rows
            )
            ids = None if most_ids is None else _needed_ids(own, most_ids, size)
            bitmask = None if bitmasks is None else bitmasks[own.mask_index]
            return visit(_Chunk(places, own, ids, bitmask, product, plan.backend), carry)

        return lax.fori_loop(0, (takes.sum() + height - 1) // height, one_chunk, carry)

    scored = (rows.tokens != -1).any(1)
    most = 0 if rows.kept is None else min(rows.kept.shape[1], size // _COLUMNS_PER_GATHERED)
    if rows.kept is not None and most:
        listed = count_ids(rows.kept, size)
        few = (listed > 0) & (listed <= most)
        carry, scored = route(scored & few, most + 1, carry), scored & ~few
    return route(scored, None, carry)


def _needed_ids(rows: Rows, most: int, size: int) -> jax.Array:
    """Each row's kept ids and its token, in order. A repeat leaves a -1, as do the places after."""
    assert rows.kept is not None
    ids = jnp.concatenate([rows.kept, rows.tokens], axis=1)
    return distinct(jnp.where(ids >= 0, ids, INT_MAX), size)[:, :most]
