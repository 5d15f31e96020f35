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

from jaxdecode.core import launch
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
    product = Product(heads.student, vocabulary, plan.precision)
    loop = _Loop(plan, rows, product, heads.teacher, objective, rounded)
    if not rows.tokens.size:
        return loop.start()
    scored = (rows.tokens != -1).any(1)
    if not most or rows.kept is None:
        return loop.route(scored, None, loop.start())

    listed = count_ids(rows.kept, size)
    few = scored & (listed > 0) & (listed <= most)

    def gathered() -> _Totals:
        own = dataclasses.replace(loop, product=product.for_gathers())
        score, gradient = own.route(few, most, own.start())
        if gradient is not None:
            gradient = gradient._replace(head=gradient.head.transposed())
        return _Totals(score, gradient)

    # To transpose the head and its gradient takes as long as a few hundred rows do.
    return loop.route(scored & ~few, None, lax.cond(any_row(few.any()), gathered, loop.start))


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
        height = max(min(even, most), 2)  # XLA's CPU backend miscompiles products of one.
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
            product = Product(self.teacher, self.product.vocabulary, self.plan.precision)
            theirs = product.logits(teacher.hidden, None)
            rows = rows._replace(teacher=teacher._replace(hidden=None, logits=theirs))

        visit = self._score
        if self.plan.on_cpu and logits.size > _CACHED_LOGITS:
            visit = functools.partial(_in_blocks, visit)
        (score, of_cap, of_temperature), slopes = visit(logits, rows, ids)

        def written(total: T, own: T) -> T:
            return jax.tree.map(
                lambda x, y: x.at[places].set(y.astype(x.dtype), mode="drop"), total, own
            )

        score = written(totals.score, score)
        if totals.gradient is None:
            return _Totals(score, None)
        of_hidden, of_head = self.product.backward(hidden, ids, slopes, totals.gradient.head)
        of_hidden = gradient_of(hidden.astype(jnp.float32), of_hidden)
        of_rows = written(totals.gradient[:3], (of_hidden, of_cap, of_temperature))
        return _Totals(score, Floats(*of_rows, of_head))

    def _score(self, logits: jax.Array, rows: Rows, ids: jax.Array | None) -> tuple[Any, Any]:
        """Some rows' scores with the gradients of their caps and temperatures, and of `logits`."""

        def score(logits: jax.Array, cap: jax.Array | None, temperature: jax.Array | None) -> Score:
            settings = dataclasses.replace(rows.settings, temperature=temperature)
            own = rows._replace(soft_cap=cap, settings=settings)
            if ids is None:
                return from_all_logits(self.plan, own, logits)
            return from_listed_logits(own, ids, logits, self.product.vocab_size)

        floats = logits, rows.soft_cap, rows.settings.temperature
        if (objective := self.objective) is None:
            return (score(*floats), None, None), None

        def total(*floats: Any) -> tuple[jax.Array, Score]:
            result = score(*floats)
            return objective(result, rows.tokens, rows.extra), result

        (slopes, *others), result = jax.grad(total, (0, 1, 2), has_aux=True)(*floats)
        return (result, *others), slopes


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


def _in_blocks(
    function: Callable[..., tuple[T, jax.Array | None]], logits: jax.Array, *others: Any
) -> tuple[T, jax.Array]:
    """`function` of a few rows at a time. Their slopes, if it gives any, replace their logits."""
    count, most = len(logits), max(_CACHED_LOGITS // logits.shape[1], 1)
    height = max(n for n in range(1, min(most, count) + 1) if count % n == 0)

    def one_block(logits: jax.Array, block: tuple[jax.Array, Any]) -> tuple[jax.Array, T]:
        start, others = block
        # Without the barriers, XLA would do the work inside the copies, on one thread.
        own = lax.optimization_barrier(lax.dynamic_slice_in_dim(logits, start, height))
        results, slopes = function(own, *others)
        if slopes is not None:
            slopes = lax.optimization_barrier(slopes)
            logits = lax.dynamic_update_slice_in_dim(logits, slopes, start, 0)
        return logits, results

    starts = jnp.arange(0, count, height, dtype=jnp.int32)
    others = jax.tree.map(lambda x: x.reshape(len(starts), height, *x.shape[1:]), others)
    slopes, results = lax.scan(one_block, logits, (starts, others))
    return jax.tree.map(lambda x: launch.fold(x, 2), results), slopes
