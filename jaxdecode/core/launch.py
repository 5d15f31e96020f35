"""Runs a kernel on batched operands: compiled and partitioned by rows, or interpreted."""

import dataclasses
import functools
import math
import pkgutil
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdecode.sampling.split import WHOLE, vary

# The interpreter keeps its simulated memory in a global, and shards call it from several threads.
_INTERPRETER_LOCK = threading.Lock()


# A tree's structure. JAX's own name for it does not work as a type.
Tree: TypeAlias = Any


def fold(x: jax.Array, batch_rank: int) -> jax.Array:
    return x.reshape(math.prod(x.shape[:batch_rank]), *x.shape[batch_rank:])


class Layout(NamedTuple):
    """How an op's operands nest, and how many trailing axes of each leaf belong to one row."""

    tree: Tree
    ranks: tuple[int, ...]

    def on_rows(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Lets a function of `[rows, ...]` operands take their leaves, with any batch axes.

        A leaf has the batch axes of the first, or none, and then gets one row.
        """

        def batched(*leaves: jax.Array) -> Any:
            batch = leaves[0].shape[: leaves[0].ndim - self.ranks[0]]
            rows = (fold(x, x.ndim - rank) for x, rank in zip(leaves, self.ranks, strict=True))
            result = function(*self.tree.unflatten(rows))
            return jax.tree.map(lambda y: y.reshape(batch + y.shape[1:]), result)

        return batched


def can_partition() -> bool:
    """False under a `shard_map` that leaves Auto axes, where `custom_partitioning` fails."""
    mesh = jax.sharding.get_abstract_mesh()
    return not (mesh.manual_axes and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel, or a native call, with its static arguments."""

    op: str
    path: str
    layout: Layout
    static: tuple[tuple[str, Hashable], ...]

    def __call__(self, *operands: jax.Array) -> Any:
        kernel = functools.partial(pkgutil.resolve_name(self.path), **dict(self.static))
        with jax.enable_x64(False):
            return self.layout.on_rows(kernel)(*operands)

    def compiled(self, *operands: jax.Array) -> Any:
        if not can_partition():
            raise ValueError(
                f"{self.op}: implementation='pallas' cannot run under a shard_map that leaves "
                "Auto mesh axes. Map over every axis, or use implementation='auto' or 'xla'."
            )
        manual = jax.sharding.get_abstract_mesh().manual_axes
        result = _jitted(self)(*operands) if manual else self._partitioned(*operands)
        return vary_like(result, operands)

    def interpreted(self, *operands: jax.Array) -> Any:
        # A callback, because the interpreter's ordered effects break vmap of loops and conds.
        result = jax.pure_callback(self._interpret, self._result_shapes(operands), *operands)
        mesh = jax.typeof(operands[0]).sharding.mesh
        if mesh.explicit_axes:  # The result has no mesh, so vmap could not split it over an axis.
            result = jax.reshard(result, NamedSharding(mesh, PartitionSpec()))
        return vary_like(result, operands)

    def _interpret(self, *operands: jax.Array) -> Any:
        with _INTERPRETER_LOCK, pkgutil.resolve_name("pallas_kernels.inline:interpreted")():
            return jax.device_get(_unoptimised(self)(*map(np.asarray, operands)))

    def _result_shapes(self, operands: tuple[jax.Array, ...]) -> Any:
        def plain(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype)

        return jax.tree.map(plain, jax.eval_shape(_jitted(self), *map(plain, operands)))

    def _partitioned(self, *operands: jax.Array) -> Any:
        """Tells XLA that rows are independent, so that it need not gather them on an Auto mesh."""
        from jax.experimental.custom_partitioning import custom_partitioning

        batch_rank = operands[0].ndim - self.layout.ranks[0]
        results, tree = jax.tree.flatten(self._result_shapes(operands))
        ranks = *self.layout.ranks, *(y.ndim - batch_rank for y in results)
        batches = [x.ndim - rank for x, rank in zip([*operands, *results], ranks, strict=True)]
        cores = [[f"c{n}_{i}" for i in range(rank)] for n, rank in enumerate(ranks)]
        terms = [
            " ".join([f"b{i}" for i in range(batch)] + core)
            for batch, core in zip(batches, cores, strict=True)
        ]

        def local(*operands: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(jax.tree.leaves(_jitted(self)(*operands)))

        def partition(mesh: Any, operands: Any, results: Any) -> Any:
            spec = operands[0].sharding.spec
            rows = tuple(NamedSharding(mesh, PartitionSpec(*spec[:batch])) for batch in batches)
            return mesh, local, rows[len(operands) :], rows[: len(operands)]

        kernel = custom_partitioning(local)
        kernel.def_partition(
            partition,
            sharding_rule=f"{', '.join(terms[: len(operands)])} -> "
            + ", ".join(terms[len(operands) :]),
            need_replication_factors=tuple(factor for core in cores for factor in core),
        )
        return jax.tree.unflatten(tree, kernel(*operands))


@functools.lru_cache(maxsize=256)
def _jitted(kernel: Kernel) -> Callable[..., Any]:
    """Shares one trace of a kernel among all that ask for it."""
    return jax.jit(kernel.__call__)


@functools.lru_cache(maxsize=256)
def _unoptimised(kernel: Kernel) -> Callable[..., Any]:
    """For the interpreter, whose time goes to compiling and to callbacks, not to arithmetic."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return jax.jit(kernel.__call__, compiler_options=options)


def vary_like(result: Any, operands: tuple[jax.Array, ...]) -> Any:
    """Kernels and callbacks forget which mesh axes their results vary over."""
    return vary(result, WHOLE.row_axes(*operands))
