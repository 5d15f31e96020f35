"""The loop over one device's rows, a chunk at a time, that `score` and `token_loss` share.

Each row that is scored takes one of two routes: a product with the columns that it kept, or with
the whole head. A loop for each route gathers its rows into chunks, so padding costs nothing. Given
an objective, the loop takes its gradient too, while a chunk's logits are at hand.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdecode.sampling.ranking import INT_MAX, cdiv
from jaxdecode.sampling.split import vary, varying_axes
from jaxdecode.sampling.transforms import any_row
from jaxdecode.scoring.head import Head, Product
from jaxdecode.scoring.replay import count_ids, distinct
from jaxdecode.scoring.result import Score
from jaxdecode.scoring.rows import Plan, Rows, blank, from_all_logits, from_listed_logits

T = TypeVar("T")
# A scalar from the scores of some rows, their tokens and their `extra`.
Objective: TypeAlias = Callable[[Score, jax.Array, Any], jax.Array]

# A gathered column takes about as long as this many of a whole product. Tuned on the CPU.
_COLUMNS_PER_GATHERED = 64
# A CPU scores this many logits at a time, so that the passes over them find them in its cache.
_CACHED_LOGITS = 2**19
_ROW_MULTIPLE = 8  # Of a chunk's rows, for a matrix unit.


class Heads(NamedTuple):
    student: Head
    teacher: Head | None


class Shared(NamedTuple):
    """An operand that rows may share. Broadcast, it could take gigabytes."""

    values: jax.Array
    places: jax.Array  # [rows], into `values`.


class Floats(NamedTuple):
    """The operands that have a gradient, or their gradients."""

    hidden: jax.Array
    soft_cap: jax.Array | None
    temperature: jax.Array | None
    head: Head

    @classmethod
    def of(cls, rows: Rows, heads: Heads) -> "Floats":
        return cls(rows.hidden, rows.soft_cap, rows.settings.temperature, heads.student)


def gradient_of(x: jax.Array, part: jax.Array) -> jax.Array:
    """Sums the float32 parts of the devices that share `x`, before it rounds them."""
    shared = tuple(sorted(varying_axes(part) - varying_axes(x), key=str))
    return (lax.psum(part, shared) if shared else part).astype(x.dtype)


def scores(plan: Plan, rows: Rows, heads: Heads) -> Score:
    return _partitioned(functools.partial(_run, plan, None, False), rows, heads)[0]


def with_gradient(
    plan: Plan, rows: Rows, heads: Heads, objective: Objective, *, rounded: bool
) -> tuple[Score, Floats]:
    """The scores, and the gradient of the sum of `objective` over all rows.

    The head's is this device's part, in float32. That of `hidden` may be `rounded` to its dtype.
    """
    return _partitioned(functools.partial(_run, plan, objective, rounded), rows, heads)


def _partitioned(function: Callable[..., T], *operands: Any) -> T:
    """Leaves to the compiler any Explicit axis that a `vmap` may have: JAX cannot type a gather."""
    if axes := jax.sharding.get_abstract_mesh().explicit_axes:
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=jax.P())
    return function(*operands)


def _run(
    plan: Plan, objective: Objective | None, rounded: bool, rows: Rows, heads: Heads
) -> tuple[Score, Any]:
    vocabulary, ids_a_row = plan.backend.vocabulary, rows.tokens.shape[1]
    size, most = heads.student.weights.shape[1] * vocabulary.shards, 0
    if rows.kept is not None and rows.teacher is None and not (plan.raw or plan.top_n):
        worth = size // _COLUMNS_PER_GATHERED
        most = min(rows.kept.shape[1], worth) if ids_a_row <= worth else 0
    product = Product.of(heads.student, vocabulary, plan.precision, gathers=most > 0)
    loop = _Loop(plan, rows, product, heads.teacher, objective, rounded)

    totals = loop.start()
    if rows.tokens.size:
        scored = (rows.tokens != -1).any(1)
        if most and rows.kept is not None:
            listed = count_ids(rows.kept, size)
            few = (listed > 0) & (listed <= most)
            totals, scored = loop.route(scored & few, most, totals), scored & ~few
        totals = loop.route(scored, None, totals)
    if totals.gradient is None:
        return totals.score, None
    return totals.score, totals.gradient._replace(head=product.as_given(totals.gradient.head))


class _Totals(NamedTuple):
    score: Score
    gradient: Floats | None


@dataclasses.dataclass(frozen=True)
class _Loop:
    plan: Plan
    rows: Rows
    product: Product
    teacher: Head | None
    objective: Objective | None
    rounded: bool

    def start(self) -> _Totals:
        plan, rows, head = self.plan, self.rows, self.product.head
        tokens = rows.tokens
        score = vary(blank(plan, rows, *tokens.shape), varying_axes(tokens))
        if self.objective is None:
            return _Totals(score, None)
        zeros = jax.tree.map(
            lambda x: vary(jnp.zeros(x.shape, jnp.float32), varying_axes(x) | varying_axes(tokens)),
            Floats(rows.hidden, rows.soft_cap, rows.settings.temperature, head),
        )
        axes = varying_axes(head.weights)
        zeros = zeros._replace(head=vary(zeros.head, axes))
        if self.rounded:
            zeros = zeros._replace(hidden=zeros.hidden.astype(rows.hidden.dtype))
        return _Totals(score, zeros)

    def route(self, takes: jax.Array, most_ids: int | None, totals: _Totals) -> _Totals:
        """Visits the rows that it `takes`, with so many kept ids each, or with the whole head."""
        count, most = len(takes), self.plan.chunk
        even = cdiv(cdiv(count, cdiv(count, most)), _ROW_MULTIPLE) * _ROW_MULTIPLE
        height = max(min(even, most, count), 2)  # XLA's CPU backend miscompiles products of one.
        order = jnp.flatnonzero(takes, size=cdiv(count, height) * height, fill_value=count)
        order, taken = order.reshape(-1, height), takes.sum(dtype=jnp.int32)

        def one_chunk(state: tuple[jax.Array, _Totals]) -> tuple[jax.Array, _Totals]:
            return state[0] + 1, self._visit(order[state[0]], most_ids, state[1])

        start = jnp.int32(0), totals
        return lax.while_loop(lambda s: any_row(s[0] * height < taken), one_chunk, start)[1]

    def _visit(self, places: jax.Array, most_ids: int | None, totals: _Totals) -> _Totals:
        rows, ids = _take(self.rows, places), None
        if most_ids is not None and rows.kept is not None:
            kept = distinct(jnp.where(rows.kept >= 0, rows.kept, INT_MAX), self.product.vocab_size)
            ids = jnp.concatenate([rows.tokens, kept[:, :most_ids]], axis=1)
        logits, hidden = self.product.logits(rows.hidden, ids), rows.hidden
        if self.teacher is not None and (teacher := rows.teacher) is not None:
            assert teacher.hidden is not None
            product = Product.of(self.teacher, self.product.vocabulary, self.plan.precision)
            theirs = product.logits(teacher.hidden, None)
            rows = rows._replace(teacher=teacher._replace(hidden=None, logits=theirs))

        height = max(_CACHED_LOGITS // logits.shape[1], 2) if self.plan.on_cpu else len(logits)
        score, gradient = _in_blocks(self._score, height, rows, ids, logits)

        def written(total: T, own: T) -> T:
            return jax.tree.map(
                lambda x, y: x.at[places].set(y.astype(x.dtype), mode="drop"), total, own
            )

        score = written(totals.score, score)
        if totals.gradient is None:
            return _Totals(score, None)
        slopes, of_cap, of_temperature = gradient
        of_hidden, of_head = self.product.transposed(hidden, ids, slopes, totals.gradient.head)
        of_hidden = gradient_of(hidden.astype(jnp.float32), of_hidden)
        of_rows = written(totals.gradient[:3], (of_hidden, of_cap, of_temperature))
        return _Totals(score, Floats(*of_rows, of_head))

    def _score(self, rows: Rows, ids: jax.Array | None, logits: jax.Array) -> tuple[Score, Any]:
        """The scores of some rows, and the gradient in their logits, caps and temperatures."""

        def score(logits: jax.Array, cap: jax.Array | None, temperature: jax.Array | None) -> Score:
            settings = dataclasses.replace(rows.settings, temperature=temperature)
            own = rows._replace(soft_cap=cap, settings=settings)
            if ids is None:
                return from_all_logits(self.plan, own, logits)
            return from_listed_logits(own, ids, logits, self.product.vocab_size)

        floats = logits, rows.soft_cap, rows.settings.temperature
        if (objective := self.objective) is None:
            return score(*floats), None

        def total(*floats: Any) -> tuple[jax.Array, Score]:
            result = score(*floats)
            return objective(result, rows.tokens, rows.extra), result

        return jax.grad(total, (0, 1, 2), has_aux=True)(*floats)[::-1]


def _take(rows: Rows, places: jax.Array) -> Rows:
    """A place past the last row only fills up a chunk. It is the first row, as padding.

    Its scores are dropped, and an objective gives it no weight.
    """
    real = places < len(rows.tokens)
    places = jnp.where(real, places, places[0])
    own: Rows = jax.tree.map(
        lambda x: x.values[x.places[places]] if isinstance(x, Shared) else x[places],
        rows,
        is_leaf=lambda x: isinstance(x, Shared),
    )
    return own._replace(tokens=jnp.where(real[:, None], own.tokens, -1))


def _in_blocks(function: Callable[..., T], height: int, *operands: Any) -> T:
    """`function` of `height` rows at a time. The last block overlaps the one before."""
    count = len(operands[-1])
    if count <= height:
        return function(*operands)

    def block(start: jax.Array) -> T:
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, height), operands)
        return function(*lax.optimization_barrier(own))

    def step(i: jax.Array, results: T) -> T:
        start = jnp.minimum(i * height, count - height)
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, start, 0), results, block(start)
        )

    block = jax.jit(block)  # So that it is traced once.
    zeros = jax.tree.map(
        lambda x: jnp.zeros_like(x, shape=(count, *x.shape[1:])), block(jnp.int32(0))
    )
    return lax.fori_loop(jnp.int32(0), jnp.int32(cdiv(count, height)), step, zeros)
