"""Logprobs, entropy and a divergence from hidden states, without storing the logits."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxdecode.core import custom_vmap, launch
from jaxdecode.core.backend import Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.settings import suggests_keywords
from jaxdecode.sampling.settings import SamplingKeywords
from jaxdecode.sampling.split import AxisName
from jaxdecode.scoring import chunks
from jaxdecode.scoring.call import check_call, on_mesh
from jaxdecode.scoring.chunks import Floats, Heads
from jaxdecode.scoring.logprobs import as_given
from jaxdecode.scoring.result import Score, map_fields, shielded
from jaxdecode.scoring.rows import Plan, Rows, blank
from jaxdecode.scoring.teacher import Teacher


@suggests_keywords
def score(
    hidden: ArrayLike,
    head: ArrayLike,
    tokens: ArrayLike,
    *,
    head_bias: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    bitmask: ArrayLike | None = None,
    kept: ArrayLike | None = None,
    teacher: Teacher | None = None,
    beta: float = 0.0,
    raw: bool = False,
    top_n: int = 0,
    chunk: int | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = "auto",
    **sampling: Unpack[SamplingKeywords],
) -> Score:
    """What `logprobs` and `entropy` give for the logits `hidden @ head`, a chunk of rows at a time.

    The logits are summed in float32, biased, capped and then masked. Reverse-mode gradients reach
    `hidden`, `head`, `head_bias`, `soft_cap` and `temperature`. The head's is summed in float32.
    It has no forward mode and no second derivatives. Its gradient makes the logits a second time,
    which `token_loss` avoids.

    Args:
      hidden: `[..., D]`. A row whose token is -1 or -100 is skipped, and may hold anything.
      head: `[D, V]`.
      tokens: `[...]`, one id per row. For N ids a row, pass `hidden[..., None, :]` and
        `tokens[..., N]`.
      head_bias: `[V]`, added to the logits.
      soft_cap: Positive. The logits become `soft_cap * tanh(logits / soft_cap)`, but -inf stays.
      bitmask: int32 or uint32 `[..., W]`, as in `apply_token_mask`.
      kept: int `[..., K]`, the tokens that an earlier draw kept, as in `logprobs`. A row that lists
        few of them multiplies only those columns of the head, unless there is a `teacher`, `raw` or
        `top_n`.
      teacher: A `Teacher`, for the `divergence`. The temperature and the bitmask apply to both
        models, and the filters and `kept` to neither.
      beta: Which divergence, for the teacher's distribution p and the student's q. 0 is KL(p, q),
        and 1 is KL(q, p). Between them it is `beta * KL(p, m) + (1 - beta) * KL(q, m)`, where
        `m = beta * p + (1 - beta) * q`. Static.
      raw: Whether to give `raw_logprob` and `rank`. Static.
      top_n: How many of the model's likeliest tokens to give, from 0 to V. Static.
      chunk: The most rows that have logits at one time, on each device. The default is D / 2,
        but at least 256 and at most 2,048. Static.
      axis_name: The `jax.shard_map` axis that splits the vocabulary of the heads, their biases and
        a teacher's logits, if one does. Ids and the bitmask cover the whole vocabulary.
      implementation: `"auto"`, `"xla"`, `"native"`, `"pallas"` or `"interpret"`, for the filters.
      **sampling: The settings of `sample`. With `kept`, only `temperature`.

    Returns:
      A `Score`. As in `logprobs`, a row of bad logits or an id outside the vocabulary gets NaN. A
      value that is not finite has zero gradient.

    Example:
      >>> import jax.numpy as jnp, jaxdecode
      >>> hidden, head = jnp.ones((2, 4)), jnp.zeros((4, 8))
      >>> result = jaxdecode.score(hidden, head, [3, -1], kept=[3, 5])
      >>> jnp.exp(result.logprob).tolist(), jnp.exp(result.entropy).tolist()
      ([0.5, 1.0], [2.0, 1.0])
    """
    plan, rows, heads = check_call(
        Checks("score"),
        hidden,
        head,
        tokens,
        sampling,
        head_bias=head_bias,
        soft_cap=soft_cap,
        bitmask=bitmask,
        kept=kept,
        teacher=teacher,
        beta=beta,
        raw=raw,
        top_n=top_n,
        chunk=chunk,
        axis_name=axis_name,
        implementation=implementation,
    )
    leaves, tree = jax.tree.flatten((rows, heads))
    fields = jax.tree.structure(jax.eval_shape(lambda: blank(plan, rows, 1, 1)))
    results = custom_vmap.call(_Call(plan, tree), *leaves)
    return map_fields(jax.tree.unflatten(fields, results), as_given)


@dataclasses.dataclass(frozen=True)
class _Call:
    """From the leaves of the rows and the heads to those of a `Score`."""

    plan: Plan
    tree: launch.Tree

    def __call__(self, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(_on_mesh(self.plan, *self.tree.unflatten(leaves)))

    def mapped(self, is_mapped: Sequence[bool], *leaves: jax.Array) -> Sequence[jax.Array]:
        """The new axis joins the rows, unless each index has a head of its own."""
        count = self.tree.children()[0].num_leaves
        if any(is_mapped[count:]):
            return jax.vmap(self, tuple(0 if m else None for m in is_mapped))(*leaves)
        rows = (x if m else x[None] for x, m in zip(leaves[:count], is_mapped, strict=False))
        return custom_vmap.call(self, *rows, *leaves[count:])


@functools.partial(jax.jit, static_argnums=0)
def _on_mesh(plan: Plan, rows: Rows, heads: Heads) -> Score:
    return on_mesh(lambda *operands: (_scores(*operands), None), plan, rows, heads)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(plan: Plan, rows: Rows, heads: Heads) -> Score:
    return chunks.scores(plan, rows, heads)


def _forward(plan: Plan, *operands: Any) -> tuple[Score, tuple[Rows, Heads, Any]]:
    rows, heads = jax.custom_derivatives.custom_vjp_primal_tree_values(operands)
    score = _scores(plan, rows, heads)
    # Saved, since the backward pass would not make them again unless they are differentiated.
    return score, (rows, heads, (score.divergence, score.raw_logprob))


def _backward(plan: Plan, saved: tuple[Rows, Heads, Any], weights: Score) -> tuple[Rows, Heads]:
    """Makes each chunk's logits again. A field that the caller did not use costs nothing."""
    rows, heads, fields = saved
    used = {
        name: x
        for name, x in vars(weights).items()
        if not (x is None or isinstance(x, SymbolicZero) or x.dtype == jax.dtypes.float0)
    }

    def objective(score: Score, tokens: jax.Array, extra: Any) -> jax.Array:
        weights, fields = extra
        score = shielded(score, score.logprob, *fields)
        real = (tokens != -1).any(1, keepdims=True)
        weights = {
            k: jnp.where(real if x.ndim > 1 else real[:, 0], x, 0) for k, x in weights.items()
        }
        return sum(((getattr(score, k) * x).sum() for k, x in weights.items()), jnp.float32(0))

    weighted = rows._replace(extra=(used, fields))
    _, parts = chunks.with_gradient(plan, weighted, heads, objective, rounded=True)
    gradient: Floats = jax.tree.map(chunks.gradient_of, Floats.of(rows, heads), parts)
    nothing: Rows = jax.tree.map(lambda _: None, rows)
    settings = dataclasses.replace(nothing.settings, temperature=gradient.temperature)
    of_rows = nothing._replace(
        hidden=gradient.hidden, soft_cap=gradient.soft_cap, settings=settings
    )
    return of_rows, Heads(gradient.head, None)


_scores.defvjp(_forward, _backward, symbolic_zeros=True)
