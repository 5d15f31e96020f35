"""Calls the function that `token_loss` was given, and checks that it takes each token alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdecode.core import launch
from jaxdecode.core.checks import Checks
from jaxdecode.scoring.result import Score, map_fields

# A number of tokens that no other axis is likely to have, to tell theirs by.
_TELLTALE = 7919


def check_per_token(check: Checks, tokens: jax.Array, per_token: tuple[Any, ...]) -> Any:
    """Gives each array the axes of `tokens[..., N]`, with a size of 1 for any that it lacks."""
    several = tokens.shape[-1] != 1
    shape = (*check.batch[:-1], tokens.shape[-1]) if several else check.batch

    def aligned(path: Any, value: Any) -> jax.Array:
        name = "per_token" + jax.tree_util.keystr(path)
        if jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            raise check.type_error(name, "PRNG keys", "numbers: draw them before the call")
        x = Checks(check.op).data(name, value, "...")
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        if any(own not in (1, size) for own, size in zip(x.shape, shape, strict=False)):
            need = f"of a shape that broadcasts to that of the tokens, {shape}"
            raise check.error(name, f"shape {jnp.shape(jnp.asarray(value))}", need)
        return jnp.expand_dims(x, len(shape) - several)

    return jax.tree.map_with_path(aligned, per_token, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=lambda x: not isinstance(x, list))
    return isinstance(value, list) and all(isinstance(x, int | float) for x in leaves)


def check_loss_fn(check: Checks, loss_fn: Callable[..., Any], *one_token: Any) -> None:
    """Traces it on arrays whose last axes are those of `one_token`, which are shapes and dtypes."""

    def trace(count: int) -> core.ClosedJaxpr:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), one_token)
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

    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in trace(1).consts):
        raise check.error(
            "loss_fn",
            "one that closes over a JAX array",
            "given its arrays as arguments on an Explicit mesh, where it runs inside shard_map. "
            "Pass them after tokens: a scalar broadcasts",
        )
    if name := _mixes_tokens(trace(_TELLTALE).jaxpr):
        raise check.error(
            "loss_fn",
            f"one with a {name} over tokens",
            "a function of each token's values alone, since it gets a few tokens at a time. "
            "Normalise its arguments before the call, or divide the total after it",
        )


def _mixes_tokens(jaxpr: core.Jaxpr) -> str | None:
    """The name of an operation that takes an axis of tokens and leaves none, if there is one."""

    def has_tokens(variables: Any) -> bool:
        return any(_TELLTALE in getattr(x.aval, "shape", ()) for x in variables)

    for equation in jaxpr.eqns:
        if has_tokens(equation.invars) and equation.outvars and not has_tokens(equation.outvars):
            return equation.primitive.name
    return next(filter(None, map(_mixes_tokens, core.subjaxprs(jaxpr))), None)


def total_loss(
    loss_fn: Callable[..., jax.Array], score: Score, tokens: jax.Array, per_token: tuple[Any, ...]
) -> jax.Array:
    """Over the `tokens[rows, N]` that are not -1."""
    real = tokens.ravel() != -1
    is_first = real & (real.cumsum() == 1)

    def of_each_token(x: jax.Array) -> jax.Array:
        x = launch.fold(jnp.broadcast_to(x, tokens.shape + x.shape[2:]), 2)
        column = len(x), *[1] * (x.ndim - 1)
        # Padding may hold anything, and 0 times NaN would spoil a gradient. A real token stands in.
        first = x.sum(0, x.dtype, keepdims=True, where=is_first.reshape(column))
        return jnp.where(real.reshape(column), x, lax.stop_gradient(first))

    score = map_fields(score, of_rows=lambda x: x[:, None])
    losses = loss_fn(*jax.tree.map(of_each_token, (score, *per_token)))
    return jnp.where(real, losses.astype(jnp.float32), 0.0).sum()
