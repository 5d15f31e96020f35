"""A loss that is a sum over tokens, and its gradient, from one product with the head.

The loop over chunks takes the gradient as it goes, and `_with_gradient` hands that to JAX. The
total itself is added up afterwards from the scores, by plain JAX, which so gives the gradients of
`per_token` and of whatever `loss_fn` closes over.
"""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxdecode.core.backend import Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.settings import suggests_keywords
from jaxdecode.sampling.settings import SamplingKeywords
from jaxdecode.sampling.split import AxisName
from jaxdecode.scoring import chunks
from jaxdecode.scoring.call import check_call, on_mesh
from jaxdecode.scoring.chunks import Floats, Heads
from jaxdecode.scoring.logprobs import as_given
from jaxdecode.scoring.loss_fn import check_loss_fn, check_per_token, device_total, total_loss
from jaxdecode.scoring.result import Score, map_fields, shielded
from jaxdecode.scoring.rows import Plan, Rows, blank
from jaxdecode.scoring.teacher import Teacher


@suggests_keywords
def token_loss(
    loss_fn: Callable[..., jax.Array],
    hidden: ArrayLike,
    head: ArrayLike,
    tokens: ArrayLike,
    *per_token: Any,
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
) -> tuple[jax.Array, Score]:
    """The sum of `loss_fn(score(...), *per_token)` over the tokens that are not padding.

    Its gradients are those of that sum, but it makes the logits once where `score` makes them
    twice: it takes a chunk's gradient while that chunk's logits are at hand. Call it under `jit`,
    which drops the gradients that you do not use. Outside `jit`, each call compiles. It has no
    forward mode and no second derivatives. The keywords are those of `score`.

    Args:
      loss_fn: `loss_fn(score, *per_token)` gives a loss for each token, from that token's values
        alone. It gets some of the tokens at a time, along one axis. It may close over scalars and
        parameters, which get their gradients. On an Explicit mesh, pass those in `per_token`.
      hidden: `[..., D]`, as in `score`.
      head: `[D, V]`.
      tokens: `[...]`, padded with -1 or -100.
      *per_token: Arrays, or pytrees of them. Each is a scalar, or has the axes of `tokens` with
        their sizes or 1, like advantages of `[B, 1]`. An array keeps any further axes.

    Returns:
      The float32 total, and the `Score`. The `Score` is for logging, and differentiating it is an
      error.

    Example:
      >>> import jax.numpy as jnp, jaxdecode
      >>> hidden, head = jnp.ones((3, 4)), jnp.zeros((4, 2))
      >>> total, _ = jaxdecode.token_loss(
      ...     lambda score, weight: weight * jnp.exp(score.logprob),
      ...     hidden, head, [0, 1, -1], jnp.float32([1, 2, 9]),
      ... )
      >>> total.tolist()
      1.5
    """
    check = Checks("token_loss")
    if not callable(loss_fn):
        raise check.type_error("loss_fn", type(loss_fn).__name__, "a function, which comes first")
    plan, rows, heads = check_call(
        check,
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
    rows = rows._replace(extra=check_per_token(check, rows.tokens, per_token))
    score = jax.eval_shape(lambda: map_fields(blank(plan, rows, 1, 1), jnp.squeeze, lambda x: x[0]))
    own = (
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rows.tokens.ndim :], x.dtype), x)
        for x in rows.extra
    )
    check_loss_fn(check, loss_fn, score, *own)

    @jax.jit  # A new function each time, since what `loss_fn` closes over may have changed.
    def run(rows: Rows, heads: Heads) -> tuple[jax.Array, Score]:
        on_device = functools.partial(_on_device, loss_fn)
        score, totals = on_mesh(on_device, plan, rows, heads)
        return totals.sum(), map_fields(score, as_given)

    total, score = run(rows, heads)
    return total, _for_logging(score, total)


def _on_device(
    loss_fn: Callable[..., jax.Array], plan: Plan, rows: Rows, heads: Heads
) -> tuple[Score, jax.Array]:
    def objective(score: Score, *others: Any) -> jax.Array:
        operands = shielded(score, score.logprob, score.divergence, score.raw_logprob), *others
        # The loop cannot be differentiated, so nothing in it may move with the caller's inputs.
        function, closed_over = jax.closure_convert(
            functools.partial(total_loss, loss_fn), *operands
        )
        return function(*operands, *lax.stop_gradient(closed_over))

    fixed = lax.stop_gradient((rows, heads))
    score, parts = chunks.with_gradient(plan, *fixed, objective, rounded=False)
    total = device_total(loss_fn, score, rows.tokens, rows.extra)
    return score, _with_gradient(total, Floats.of(rows, heads), parts)


@jax.custom_vjp
def _with_gradient(total: jax.Array, floats: Floats, parts: Floats) -> jax.Array:
    """`total`, with the gradient in `floats` of which this device has the `parts`."""
    return total


def _save_gradient(total: jax.Array, floats: Floats, parts: Floats) -> tuple[jax.Array, Any]:
    # Scalars of the same types as the floats, which are too large to keep for that alone.
    types = jax.tree.map(lambda x: jnp.zeros_like(x, shape=()), floats)
    return total, (types, _first_derivative(parts, floats))


def _scale_gradient(saved: tuple[Floats, Floats], weight: jax.Array) -> tuple[Any, Floats, None]:
    def scaled(like: jax.Array, part: jax.Array) -> jax.Array:
        return chunks.gradient_of(like, weight * part)

    return weight, jax.tree.map(scaled, *saved), None


_with_gradient.defvjp(_save_gradient, _scale_gradient)


@jax.custom_jvp
def _first_derivative(gradient: Floats, floats: Floats) -> Floats:
    return gradient


@_first_derivative.defjvp
def _refuse_second_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError("token_loss: it has no second derivatives. Use logprobs and entropy for those.")


@jax.custom_vjp
def _for_logging(score: Score, total: jax.Array) -> Score:
    """`score`, which seems to move with `total`, so that JAX asks for its gradient."""
    return score


def _refuse_gradient(_: None, weights: Score) -> tuple[None, None]:
    for name, x in vars(weights).items():
        if not (x is None or isinstance(x, SymbolicZero) or x.dtype == jax.dtypes.float0):
            raise TypeError(
                f"token_loss: the Score is for logging, and its {name} cannot be differentiated. "
                "Move that term into loss_fn, wrap it in jax.lax.stop_gradient, or call score."
            )
    return None, None


_for_logging.defvjp(
    lambda score, _: (custom_vjp_primal_tree_values(score), None),
    _refuse_gradient,
    symbolic_zeros=True,
)
