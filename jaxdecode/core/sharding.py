"""How an op's operands are split over devices: by the caller's `axis_name`, or on a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxdecode.core.backend import Backend
from jaxdecode.sampling.split import AxisName, axis_names, varying_axes


def check_axis(op: str, axis_name: AxisName, x: jax.Array, *others: jax.Array) -> None:
    """Raises unless an enclosing `shard_map` splits `x`, and only `x`, over `axis_name`."""
    mesh = jax.sharding.get_abstract_mesh()
    for name in axis_names(axis_name):
        if any(name in varying_axes(other) for other in others):
            raise ValueError(
                f"{op}: an argument with no vocabulary axis must be the same on all shards of "
                f"axis_name={name!r}, and one varies over it. Pass it in with in_specs=P()."
            )
        if name not in mesh.manual_axes:
            problem = f"is not an axis of an enclosing shard_map, which has {mesh.manual_axes}"
        elif name in varying_axes(lax.axis_index(name)) - varying_axes(x):
            problem = "does not split the input, which is the same on all of its devices"
        else:
            continue
        raise ValueError(
            f"{op}: axis_name={name!r} {problem}. Call it inside jax.shard_map with the last axis "
            "split evenly over that mesh axis. If V does not divide, first pad the logits with "
            "-inf: jnp.pad(logits, ((0, 0), (0, -V % shards)), constant_values=-jnp.inf)."
        )


def vocabulary_size(backend: Backend, logits: jax.Array) -> int:
    """Over all the shards that the last axis of `logits` is one of."""
    check_axis(backend.caller, backend.vocabulary.axis_name, logits)
    return logits.shape[-1] * backend.vocabulary.shards


def row_specs(
    operands: Sequence[jax.Array], ranks: Sequence[int], taken: AxisName
) -> tuple[list[AxisName], list[PartitionSpec]]:
    """The Explicit mesh axes of each batch dimension, and each operand's share of them.

    An operand's last `rank` axes belong to one row. Where two disagree, the earlier one decides.
    """
    batches = [x.shape[: x.ndim - rank] for x, rank in zip(operands, ranks, strict=True)]
    rows: list[AxisName] = [None] * max(map(len, batches))
    used = set(axis_names(taken))
    for x, batch in zip(operands, batches, strict=True):
        own = tuple(jax.typeof(x).sharding.spec)[: len(batch)]
        for i, axes in enumerate(own, len(rows) - len(batch)):
            if rows[i] is None and used.isdisjoint(axis_names(axes)):
                rows[i] = axes
                used.update(axis_names(axes))

    def share(batch: tuple[int, ...]) -> PartitionSpec:
        pairs = zip(batch, rows[len(rows) - len(batch) :], strict=True)
        return PartitionSpec(*(axes if size > 1 else None for size, axes in pairs))

    return rows, list(map(share, batches))


def on_each_shard(
    fn: Callable[..., Any],
    mesh: AbstractMesh,
    in_specs: tuple[Any, ...],
    out_specs: Any,
    check_vma: bool = True,
) -> Callable[..., Any]:
    """`jax.shard_map` over Explicit axes, after moving the operands to where `in_specs` say."""
    axes = set(jax.tree.leaves([tuple(spec) for spec in jax.tree.leaves(in_specs)]))
    if axes:
        # Callbacks need every axis mapped. An empty set asks for all that no vmap has taken.
        names = axes if mesh.auto_axes or mesh.manual_axes else set()
        fn = jax.shard_map(
            fn,
            mesh=mesh,
            axis_names=names,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=check_vma,
        )
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), in_specs)
    return lambda *operands: fn(*jax.reshard(operands, shardings))
