"""From the arguments of `score` or `token_loss` to the rows that each device loops over."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxdecode.core import launch
from jaxdecode.core.backend import Backend, Implementation, target
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.settings import check_sampling
from jaxdecode.core.sharding import check_axis, on_each_shard, row_specs, vocabulary_size
from jaxdecode.ops.penalties import check_bitmask
from jaxdecode.sampling.split import WHOLE, AxisName, VocabularySplit, vary
from jaxdecode.scoring.chunks import Heads, Shared
from jaxdecode.scoring.head import Head
from jaxdecode.scoring.logprobs import as_rows, check_tokens
from jaxdecode.scoring.replay import check_kept
from jaxdecode.scoring.result import Score
from jaxdecode.scoring.rows import Plan, Rows
from jaxdecode.scoring.teacher import Teacher, check_teacher

# Of one device's `[rows, ...]` operands: their scores, and one scalar for them all or None.
OnDevice: TypeAlias = Callable[[Plan, Rows, Heads], tuple[Score, jax.Array | None]]

# A chunk of D / 2 rows takes half the memory of the head's gradient. Below this range the loop
# waits on the head's bytes, and above it nothing is gained.
_CHUNKS = 256, 2048


def check_call(
    check: Checks,
    hidden: ArrayLike,
    head: ArrayLike,
    tokens: ArrayLike,
    sampling: Mapping[str, Any],
    *,
    head_bias: ArrayLike | None,
    soft_cap: ArrayLike | None,
    bitmask: ArrayLike | None,
    kept: ArrayLike | None,
    teacher: Teacher | None,
    beta: float,
    raw: bool,
    top_n: int,
    chunk: int | None,
    axis_name: AxisName,
    implementation: Implementation,
) -> tuple[Plan, Rows, Heads]:
    """Every array in the `Rows` has as many batch axes as `hidden`."""
    hidden, head = check.floats("hidden", hidden, "... D"), check.logits("head", head, "D V")
    backend = Backend.resolve(check, implementation, hidden, axis_name)
    size = vocabulary_size(backend, head)
    tokens = as_rows(check_tokens(check, tokens), check.batch)
    settings = check_sampling(check, size, sampling)
    bias = None if head_bias is None else check.floats("head_bias", head_bias, "V")
    taught, teachers_head = (None, None) if teacher is None else check_teacher(check, teacher)
    if taught is not None and taught.tokens is not None and bitmask is not None:
        need = "left out with Teacher.from_top, whose unlisted tokens cannot be masked"
        raise check.error("bitmask", "both", need)
    if taught is not None and settings.greedy:
        need = "above 0 with a teacher, or the divergence has no gradient. Leave it out for 1"
        raise check.error("temperature", "0", need)
    lists = (
        hidden,
        tokens,
        check_kept(check, kept, settings),
        None if bitmask is None else check_bitmask(check, bitmask, size),
        taught,
        None if soft_cap is None else check.positive("soft_cap", soft_cap)[..., None],
    )
    rows = Rows._make(
        (*_with_rank(lists, hidden.ndim), _with_rank(settings, hidden.ndim - 1), None)
    )
    unsplit = rows._replace(teacher=None if taught is None else taught._replace(logits=None))
    check_axis(check.op, axis_name, head, *jax.tree.leaves(unsplit))

    if chunk is None:
        chunk = min(max(len(head) // 2, _CHUNKS[0]), _CHUNKS[1])
    plan = Plan(
        check.static_int("chunk", chunk, low=1),
        backend,
        # The products are traced again by `vmap` and `grad`, maybe outside the caller's setting.
        jax.config.values["jax_default_matmul_precision"],
        target(hidden) == "cpu",
        _check_beta(check, beta, teacher),
        check.flag("raw", raw),
        check.static_int("top_n", top_n, high=size),
    )
    return plan, rows, Heads(Head(head, bias), teachers_head)


def _check_beta(check: Checks, beta: Any, teacher: Teacher | None) -> float:
    if isinstance(beta, bool) or not isinstance(beta, numbers.Real):
        got = "a JAX array" if isinstance(beta, jax.Array) else repr(beta)
        raise check.type_error("beta", got, "a Python number, and static under jit")
    if not 0 <= (beta := float(beta)) <= 1:
        raise check.error("beta", str(beta), "from 0, the forward KL, to 1, the reverse KL")
    if beta and teacher is None:
        raise check.error("beta", str(beta), "left out when there is no teacher")
    return beta


def _with_rank(tree: Any, rank: int) -> Any:
    return jax.tree.map(lambda x: x.reshape((1,) * (rank - x.ndim) + x.shape), tree)


def on_mesh(function: OnDevice, plan: Plan, rows: Rows, heads: Heads) -> tuple[Score, Any]:
    """The scores, and an array of each device's scalar if `function` gives one.

    On an Explicit mesh, each device takes its own rows with its own part of the vocabulary.
    """
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves((rows, heads))]
    split = [s for s in shardings if any(axis is not None for axis in s.spec)]
    if not split:
        return _on_device(function, plan, rows, heads)
    axis_name = None
    if plan.backend.vocabulary == WHOLE:
        axis_name = jax.typeof(heads.student.weights).sharding.spec[1]
        backend = dataclasses.replace(plan.backend, vocabulary=VocabularySplit(axis_name))
        plan = dataclasses.replace(plan, backend=backend)
    (leaves, tree), rank = jax.tree.flatten(rows), rows.hidden.ndim - 1
    batch, specs = row_specs(leaves, [x.ndim - rank for x in leaves], taken=axis_name)
    of_rows = jax.tree.unflatten(tree, specs)
    if rows.teacher is not None and rows.teacher.logits is not None:
        logits = PartitionSpec(*of_rows.teacher.logits, axis_name)
        of_rows = of_rows._replace(teacher=of_rows.teacher._replace(logits=logits))
    of_heads = jax.tree.map(lambda x: PartitionSpec(*[None] * (x.ndim - 1), axis_name), heads)
    local = functools.partial(_on_device, function, plan)
    return on_each_shard(local, split[0].mesh, (of_rows, of_heads), PartitionSpec(*batch))(
        rows, heads
    )


def _on_device(function: OnDevice, plan: Plan, rows: Rows, heads: Heads) -> tuple[Score, Any]:
    rank = rows.hidden.ndim - 1
    batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(rows)))
    axes = plan.backend.vocabulary.row_axes(*jax.tree.leaves((rows, heads)))

    def spread(x: jax.Array) -> jax.Array:
        return vary(launch.fold(jnp.broadcast_to(x, batch + x.shape[rank:]), rank), axes)

    def share(x: jax.Array) -> Shared:
        index = jnp.arange(math.prod(x.shape[:rank]), dtype=jnp.int32).reshape(x.shape[:rank])
        return Shared(launch.fold(x, rank), spread(index))

    bitmask, teacher = jax.tree.map(share, (rows.bitmask, rows.teacher))
    rows = jax.tree.map(spread, rows._replace(bitmask=None, teacher=None))
    score, scalar = function(plan, rows._replace(bitmask=bitmask, teacher=teacher), heads)
    score = jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), score)
    return score, None if scalar is None else scalar.reshape((1,) * rank)
