"""Calls a handler with arrays by name, and tells XLA that their rows are independent.

`jax.ffi.ffi_call` cannot say that, and an Auto mesh would gather the rows. So this is a primitive.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

_custom_call_p = Primitive("jaxdecode_custom_call")
_custom_call_p.multiple_results = True


def custom_call(
    handler: str,
    arguments: Mapping[str, jax.Array | bool | None],
    results: Mapping[str, jax.ShapeDtypeStruct | jax.Array | None],
    shared: Collection[str] = (),
) -> dict[str, jax.Array]:
    """Runs a handler of `src/handlers.cc` on some rows.

    Args:
      handler: Its name, less the prefix.
      arguments: Arrays with an entry for each row, or one for all, and flags. The first has all
        the rows. None is left out.
      results: The shape and dtype of each result. None is left out.
      shared: Arguments that are too large to copy for each row. An Auto mesh then gathers the rows.
    """
    operands, attributes = dict[str, jax.Array](), dict[str, bool | str]()
    rows = next(x for x in arguments.values() if isinstance(x, jax.Array)).shape[0]
    for name, x in arguments.items():
        if isinstance(x, bool):
            attributes[name] = x
        elif x is not None:
            operands[name] = x if name in shared else jnp.broadcast_to(x, (rows, *x.shape[1:]))
    types = {name: (x.shape, x.dtype) for name, x in results.items() if x is not None}
    attributes["operands"] = "".join(f"{name} " for name in operands)
    attributes["results"] = "".join(f"{name} " for name in types)
    outputs = _custom_call_p.bind(
        *operands.values(),
        target=f"jaxdecode_{handler}",
        types=tuple(types.values()),
        attributes=tuple(attributes.items()),
    )
    return dict(zip(types, outputs, strict=True))


@_custom_call_p.def_abstract_eval
def _types(first: Any, *_: Any, types: Sequence[tuple[Any, Any]], **__: Any) -> list[Any]:
    whole = first.sharding.update(spec=jax.P())
    return [
        first.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
        for shape, dtype in types
    ]


def _lower(ctx: Any, *operands: Any, target: str, types: Any, attributes: Any) -> Any:
    by_rows = {"sdy.sharding_rule": ir.Attribute.parse(_sharding_rule(ctx.avals_in, ctx.avals_out))}
    if len({x.shape[0] for x in ctx.avals_in}) == 1:
        by_rows["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": "1"})
    return jax.ffi.ffi_lowering(target, extra_attributes=by_rows)(
        ctx, *operands, **dict(attributes)
    )


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any]) -> str:
    """In Shardy's syntax: the rows are the factor `i`, and each other axis has one of its own."""
    names = itertools.chain("jklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    sizes = {"i": operands[0].shape[0]}

    def factors(x: Any) -> str:
        rows = ["i"] if x.shape[0] == sizes["i"] else []
        own = {next(names): size for size in x.shape[len(rows) :]}
        sizes.update(own)
        return f"[{', '.join([*rows, *own])}]"

    mapping = "->".join(f"({', '.join(map(factors, side))})" for side in (operands, results))
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    whole = ", ".join(list(sizes)[1:])
    return f"#sdy.op_sharding_rule<{mapping} {{{listed}}} need_replication={{{whole}}}, custom>"


mlir.register_lowering(_custom_call_p, _lower, platform="cpu")
