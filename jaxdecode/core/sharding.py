"""Checks that `axis_name` splits the vocabulary, and nothing else."""

import jax
from jax import lax

from jaxdecode.core.backend import Backend
from jaxdecode.sampling.vocabulary import AxisName, axis_names, varying_axes


def check_axis(op: str, axis_name: AxisName, x: jax.Array, *others: jax.Array) -> None:
    """Raises unless an enclosing `shard_map` splits `x`, and only `x`, over `axis_name`."""
    mesh = jax.sharding.get_abstract_mesh()
    for name in axis_names(axis_name):
        if any(name in varying_axes(other) for other in others):
            raise ValueError(
                f"{op}: every argument but the logits must be the same on all shards of "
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
