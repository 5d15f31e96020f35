"""Calls the function that `token_loss` was given, and checks that it takes each token alone."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdecode.core import launch
from jaxdecode.core.checks import Checks
from jaxdecode.sampling.ranking import INT_MAX
from jaxdecode.sampling.split import varying_axes
from jaxdecode.scoring.result import Score, map_fields

# A number of tokens that no other axis is likely to have, to tell theirs by.
_TELLTALE = 7919
_FAILURES = TypeError, ValueError, AttributeError  # Of a function that computes with a None.


def check_per_token(check: Checks, tokens: jax.Array, per_token: tuple[Any, ...]) -> Any:
    """Gives each array the axes of `tokens[..., N]`, with a size of 1 for any that it lacks."""
    several = tokens.shape[-1] != 1
    shape = (*check.batch[:-1], tokens.shape[-1]) if several else check.batch

    def aligned(path: Any, value: Any) -> jax.Array:
        name = "per_token" + jax.tree_util.keystr(path)
        if jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            raise check.type_error(name, "PRNG keys", "numbers: draw them before the call")
        x = Checks(check.op).data(name, value, "...")
        if 0 < x.ndim < len(shape):  # NumPy's rule would spread a value per sequence along tokens.
            need = f"a scalar, or have all the axes of the tokens, {shape}. Add one as x[:, None]"
            raise check.error(name, f"shape {x.shape}", need)
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        if any(own not in (1, size) for own, size in zip(x.shape, shape, strict=False)):
            need = f"of a shape that broadcasts to that of the tokens, {shape}"
            raise check.error(name, f"shape {jnp.shape(jnp.asarray(value))}", need)
        return jnp.expand_dims(x, len(shape) - several)

    return jax.tree.map_with_path(aligned, per_token, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=lambda x: not isinstance(x, list))
    return isinstance(value, list) and all(isinstance(x, int | float) for x in leaves)


def check_loss_fn(check: Checks, loss_fn: Callable[..., Any], score: Score, *own: Any) -> None:
    """Traces it on arrays whose last axes are those of one token's shapes and dtypes."""

    def trace(count: int, score: Score = score) -> core.ClosedJaxpr:
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), (score, *own)
        )
        closed, result = jax.make_jaxpr(lambda *xs: loss_fn(*xs), return_shape=True)(*types)
        if getattr(result, "shape", None) != (count,):
            got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
            raise check.error(
                "loss_fn",
                f"{got} for {count} token{'s' * (count > 1)}",
                "a function that returns one value for each token, with no sum or mean. Pass it "
                "arrays that have a value for each token as arguments, and not by closure",
            )
        return closed

    try:
        consts = trace(1).consts
    except _FAILURES as error:
        if keywords := _keywords_needed(functools.partial(trace, 1), score):
            raise ValueError(
                f"{check.op}: loss_fn reads a field of the Score that is None. Pass {keywords}."
            ) from error
        raise
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in consts):
        raise check.error(
            "loss_fn",
            "one that closes over a JAX array",
            "given its arrays as arguments on an Explicit mesh, where it runs inside shard_map. "
            "Pass them after tokens: a scalar broadcasts",
        )
    many, more = trace(_TELLTALE), trace(_TELLTALE + 1)
    name = next((x.primitive.name for x in _equations(many.jaxpr) if _mixes_tokens(x)), None)
    if name or _constants(many) != _constants(more):
        raise check.error(
            "loss_fn",
            f"one with a {name} over tokens" if name else "one that uses the number of tokens",
            "a function of each token's values alone, since it gets a few tokens at a time. "
            "Prepare its arguments before the call, divide the total after it, or call score",
        )


def _keywords_needed(trace: Callable[[Score], Any], score: Score) -> str | None:
    """The fewest keywords whose fields let `trace` succeed, if any do."""
    shaped = jax.ShapeDtypeStruct
    real, reals = shaped((), jnp.float32), shaped((1,), jnp.float32)
    adds: dict[str, dict[str, Any]] = {
        "teacher=": {"divergence": real},
        "raw=True": {"raw_logprob": real, "rank": shaped((), jnp.int32)},
        "top_n=": {"top_logprobs": reals, "top_tokens": shaped((1,), jnp.int32)},
    }
    absent = [k for k, fields in adds.items() if getattr(score, min(fields)) is None]
    for count in range(1, len(absent) + 1):
        for keywords in itertools.combinations(absent, count):
            fields = {name: x for k in keywords for name, x in adds[k].items()}
            with contextlib.suppress(*_FAILURES, IndexError):
                trace(dataclasses.replace(score, **fields))
                return " and ".join(keywords)
    return None


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _constants(closed: core.ClosedJaxpr) -> list[Any]:
    """They differ between two numbers of tokens if the function reads that number."""
    operands = (x for equation in _equations(closed.jaxpr) for x in equation.invars)
    literals = [str(x.val) for x in operands if isinstance(x, core.Literal)]
    return [*literals, *map(jnp.shape, closed.consts)]


def _mixes_tokens(equation: core.JaxprEqn) -> bool:
    """Whether it drops the axis of tokens, pairs them up, works along it or tells them by place."""
    ins, outs = (
        [getattr(x.aval, "shape", ()) for x in xs] for xs in (equation.invars, equation.outvars)
    )
    taken, given = (max((x.count(_TELLTALE) for x in xs), default=0) for xs in (ins, outs))
    if given > 1 or (taken and outs and not given):
        return True
    name, params = equation.primitive.name, equation.params
    if name.startswith("cum"):
        along = [ins[0][params["axis"]]]
    elif name in ("sort", "iota"):
        along = [outs[0][params["dimension"]]]
    elif name == "rev":
        along = [ins[0][axis] for axis in params["dimensions"]]
    elif name == "gather":
        along = [ins[0][axis] for axis in params["dimension_numbers"].start_index_map]
    elif name.startswith("scatter"):
        along = [ins[0][axis] for axis in params["dimension_numbers"].scatter_dims_to_operand_dims]
    elif name == "pad":
        along = [n for n, pads in zip(ins[0], params["padding_config"], strict=True) if any(pads)]
    elif name == "scan":
        along = [params["length"]]
    elif name == "random_bits":
        along = list(params["shape"])
    else:
        return bool(taken) and name.startswith(("conv_general", "reduce_window", "fft"))
    return _TELLTALE in along


def total_loss(
    loss_fn: Callable[..., jax.Array],
    score: Score,
    tokens: jax.Array,
    per_token: tuple[Any, ...],
    axes: tuple[Any, ...] = (),
) -> jax.Array:
    """Over the `tokens[rows, N]` that are not -1. Devices along `axes` share their stand-in."""
    real = tokens.ravel() != -1
    is_first = real & (real.cumsum() == 1)
    if axes:
        device = lax.axis_index(axes)
        is_first &= device == lax.pmin(jnp.where(real.any(), device, INT_MAX), axes)

    def of_each_token(x: jax.Array) -> jax.Array:
        x = launch.fold(jnp.broadcast_to(x, tokens.shape + x.shape[2:]), 2)
        column = len(x), *[1] * (x.ndim - 1)
        # Padding may hold anything, and 0 times NaN would spoil a gradient. A real token stands in.
        first = lax.stop_gradient(x).sum(0, x.dtype, keepdims=True, where=is_first.reshape(column))
        first = lax.psum(first, axes).astype(x.dtype) if axes else first
        return jnp.where(real.reshape(column), x, first)

    score = map_fields(score, of_rows=lambda x: x[:, None])
    losses = loss_fn(*jax.tree.map(of_each_token, (score, *per_token)))
    return jnp.where(real, losses.astype(jnp.float32), 0.0).sum()


def device_total(
    loss_fn: Callable[..., jax.Array], score: Score, tokens: jax.Array, per_token: tuple[Any, ...]
) -> jax.Array:
    """`total_loss`, where a device of padding alone adds no gradient to what `loss_fn` closes over.

    `shard_map` sums that gradient over devices inside `loss_fn`, where it cannot be masked. So they
    share a real token, and the gradient is cut only if none of them has one.
    """
    operands = score, tokens, per_token
    function, closed_over = jax.closure_convert(functools.partial(total_loss, loss_fn), *operands)
    count = (tokens != -1).sum(dtype=jnp.int32)
    if closed_over and (axes := tuple(sorted(varying_axes(tokens), key=str))):
        shared = functools.partial(total_loss, loss_fn, axes=axes)
        function, closed_over = jax.closure_convert(shared, *operands)
        count = lax.psum(count, axes)
    gated = (jnp.where(count > 0, x, lax.stop_gradient(x)) for x in closed_over)
    return function(*operands, *gated)
