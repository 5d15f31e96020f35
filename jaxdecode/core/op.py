"""Turns a function of `[rows, ...]` arrays, and its kernel, into an op that JAX can transform.

From the outside in, a call passes through:

    jit, named after the op
    shard_map over rows      when an operand is sharded on an Explicit mesh
    broadcast and pcast      so that all operands share their batch and varying axes
    custom_jvp               tangents come from plain JAX, so there are no backward kernels
    custom_vmap              a mapped axis becomes one more batch axis, and the call starts over
    fold, then the kernel, the native call or the XLA function

An op with no kernel or native call is plain JAX, and as a rule skips the two custom rules.
"""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxdecode.core import launch
from jaxdecode.core.backend import Backend, Path
from jaxdecode.core.native_call import native_or_xla
from jaxdecode.core.sharding import check_axis, on_each_shard, row_specs
from jaxdecode.native import library
from jaxdecode.sampling.split import WHOLE, VocabularySplit, vary
from jaxdecode.sampling.transforms import differentiated_as

F = TypeVar("F", bound=Callable[..., Any])


def dispatch(function: F) -> F:
    """Compiles what follows a function's `OpChecks`. Keyword-only arguments are static."""
    jitted = jax.jit(function, static_argnames=inspect.getfullargspec(function).kwonlyargs)

    def call(*args: Any, **static: Hashable) -> Any:
        # Python numbers and default arguments must pass the caller's `jax.transfer_guard`.
        with jax.transfer_guard_host_to_device("allow"):
            return jitted(*args, **static)

    return cast(F, call)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """An operation on independent rows.

    Call it as `op(*operands, backend=backend, **static)`, with checked arrays whose leading axes
    broadcast. An operand after the first may be a pytree of arrays of one rank. The functions below
    get `[rows, *core]` operands and `static`, and return a pytree of `[rows, ...]` arrays.

    Attributes:
      name: Shown in errors and profiles.
      operands: Each operand's name, and the axes of one row of it: `"logits[V] temperature[]"`.
      xla: The plain JAX implementation. If the op has no other and is called with a `backend`, it
        gets that too, to call other ops with.
      kernel: `"module:function"`, imported on first use because Pallas is slow to load.
      native: `"module:function"` of the CPU's custom call. Without one, `"native"` runs `xla`,
        and so do the kernels' paths without a `kernel`.
      limit: Given the operands and `static`, why the kernel does not cover them, or None.
      differentiable: Given the result, the operands and a `vocabulary`, the result again as a cheap
        function that JAX can differentiate. The default is to differentiate `xla`.
      sharded: Runs in place of the others when the last axis of the first operand is split over
        devices. It gets the `backend`, or only its `vocabulary` if the op is called with none.
      keeps_vocabulary: Whether the result has the core axes of the first operand.
      shares: Whether an array that is the same for all rows comes as `[1, *core]`. To broadcast it
        for a kernel would take a launch.
      checks_varying: Whether `shard_map` tracks the mesh axes that values vary over. A user's code
        would then need `pcast` for its loops, but only on a mesh.
      folds_vmap: For an op with no kernel and no gradient, whether a mapped axis joins its rows all
        the same. JAX cannot batch its gathers over a sharded axis.
    """

    name: str
    operands: str
    xla: Callable[..., Any]
    _: dataclasses.KW_ONLY
    kernel: str | None = None
    limit: Callable[..., str | None] | None = None
    differentiable: Callable[..., Any] | None = None
    sharded: Callable[..., Any] | None = None
    keeps_vocabulary: bool = False
    shares: bool = False
    checks_varying: bool = True
    folds_vmap: bool = False
    native: str | None = None

    def __call__(self, *operands: Any, backend: Backend | None = None, **static: Hashable) -> Any:
        arrays, tree = jax.tree.flatten(operands)
        vocabulary = backend.vocabulary if backend else WHOLE
        if backend and vocabulary != WHOLE:
            check_axis(backend.caller, vocabulary.axis_name, *arrays)
        if backend and self.limit:
            backend = backend.within(self.limit(*operands, **static))
        return self._jitted(
            *arrays, call=_Call(self, tree, backend, vocabulary, tuple(static.items()))
        )

    @functools.cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(len(axes.split()) for axes in re.findall(r"\[(.*?)\]", self.operands))

    @functools.cache  # noqa: B019  # Ops live as long as their module.
    def with_operands(self, operands: str) -> "Op":
        """The same op for operands of other core ranks."""
        return dataclasses.replace(self, operands=operands)

    @functools.cached_property
    def _jitted(self) -> Callable[..., Any]:
        def run(*operands: jax.Array, call: _Call) -> Any:
            return call.on_mesh(*operands)

        run.__name__ = run.__qualname__ = self.name
        return dispatch(run)


@dataclasses.dataclass(frozen=True)
class _Call:
    """An op with its static arguments. Each method is one layer, and calls the next."""

    op: Op
    tree: launch.Tree  # The methods take the operands' leaves.
    backend: Backend | None
    vocabulary: VocabularySplit  # The backend's, or the split that an Explicit mesh shows.
    static: tuple[tuple[str, Hashable], ...]

    @property
    def layout(self) -> launch.Layout:
        pairs = zip(self.op.ranks, self.tree.children(), strict=True)
        return launch.Layout(self.tree, tuple(r for r, t in pairs for _ in range(t.num_leaves)))

    def on_mesh(self, *operands: jax.Array) -> Any:
        shardings = [jax.typeof(x).sharding for x in operands]
        split = [s for s in shardings if any(axis is not None for axis in s.spec)]
        if not split:
            return self.aligned(*operands)

        # The vocabulary stays split if the op knows how; any other core axis is gathered.
        is_whole = self.vocabulary == WHOLE
        vocabulary = shardings[0].spec[-1] if self.op.sharded and is_whole else None
        rows, specs = row_specs(operands, self.layout.ranks, taken=vocabulary)
        core = *[None] * (self.op.ranks[0] - 1), vocabulary
        if vocabulary:
            specs[0] = PartitionSpec(*specs[0], *core)
        local = dataclasses.replace(
            self, vocabulary=VocabularySplit(vocabulary) if is_whole else self.vocabulary
        )
        result = PartitionSpec(*rows, *(core if self.op.keeps_vocabulary else ()))
        layout = split[0].mesh, tuple(specs), result
        return on_each_shard(local.aligned, *layout, check_vma=self.op.checks_varying)(*operands)

    def aligned(self, *operands: jax.Array) -> Any:
        if self.op.sharded:
            # Selection compares one reading of the logits with another. If XLA fused their
            # producer into the readers, each might round them differently.
            # Gradients go round the barrier, so that those of two ops are summed in one pass.
            stored = lax.optimization_barrier(lax.stop_gradient(operands[0]))
            operands = (differentiated_as(lambda x: x, stored, operands[0]), *operands[1:])
        pairs = list(zip(operands, self.layout.ranks, strict=True))
        batch = jnp.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs))
        axes = self.vocabulary.row_axes(*operands)

        def align(index: int, x: jax.Array, rank: int) -> jax.Array:
            core = x.shape[x.ndim - rank :]
            shared = self.op.shares and index > 0 and x.size == math.prod(core) > 0
            return vary(x.reshape(core) if shared else jnp.broadcast_to(x, batch + core), axes)

        operands = tuple(align(index, *pair) for index, pair in enumerate(pairs))
        if not (self.op.kernel or self.op.native or self.op.folds_vmap):
            return self.folded(*operands)

        batched = jax.custom_batching.custom_vmap(self.folded)
        batched.def_vmap(self.vmap_rule)
        if not self.op.kernel:
            return batched(*operands)
        differentiable = jax.custom_jvp(batched)
        differentiable.defjvp(functools.partial(self.jvp_rule, differentiable))
        return differentiable(*operands)

    def vmap_rule(self, size: int, mapped: Any, *operands: jax.Array) -> tuple[Any, Any]:
        del size  # Unmapped operands lack the leading axis, so they broadcast.
        batch_rank = operands[0].ndim - self.op.ranks[0] - mapped[0]
        operands = tuple(
            lax.expand_dims(x, range(1, batch_rank + 1)) if is_mapped and x.ndim == rank + 1 else x
            for x, rank, is_mapped in zip(operands, self.layout.ranks, mapped, strict=True)
        )
        result = self.op._jitted(*operands, call=self)
        return result, jax.tree.map(lambda _: True, result)

    def jvp_rule(self, forward: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
        result = forward(*primals)
        function = functools.partial(self.op.xla, **dict(self.static))
        if self.op.differentiable:
            rank = primals[0].ndim - self.op.ranks[0]
            known = jax.tree.map(lambda x: launch.fold(lax.stop_gradient(x), rank), result)
            extra = {"vocabulary": self.vocabulary} if self.op.sharded else {}
            function = functools.partial(
                self.op.differentiable, known, **extra, **dict(self.static)
            )
        return result, jax.jvp(self.layout.on_rows(function), primals, tangents)[1]

    def folded(self, *operands: jax.Array) -> Any:
        op, backend, static = self.op, self.backend, dict(self.static)
        if self.vocabulary != WHOLE and op.sharded:
            if backend:
                static["backend"] = dataclasses.replace(backend, vocabulary=self.vocabulary)
            else:
                static["vocabulary"] = self.vocabulary
            return self.layout.on_rows(functools.partial(op.sharded, **static))(*operands)
        if backend and not (op.kernel or op.native):
            return self.layout.on_rows(functools.partial(op.xla, backend=backend, **static))(
                *operands
            )

        empty = any(math.prod(x.shape) == 0 for x in operands)
        if not backend or backend.path is Path.XLA or empty:
            return self.xla(*operands)
        if backend.path is Path.NATIVE:
            return self.native(*operands)
        if not op.kernel:
            return self.xla(*operands)
        kernel = launch.Kernel(op.name, op.kernel, self.layout, self.static)
        if backend.path is Path.INTERPRET:
            return kernel.interpreted(*operands)
        if backend.required:
            return kernel.compiled(*operands)
        if not launch.can_partition():
            return self.xla(*operands)
        # A machine with a GPU can still have arrays on its CPU.
        return lax.platform_dependent(*operands, cuda=kernel.compiled, default=self.native)

    def native(self, *operands: jax.Array) -> Any:
        # Only an export has symbolic sizes. It runs XLA, and the native side branches on sizes.
        symbolic = any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape)
        if not self.op.native or library.MISSING or symbolic:
            return self.xla(*operands)
        kernel = launch.Kernel(self.op.name, self.op.native, self.layout, self.static)
        return native_or_xla(kernel, self.xla, *operands)

    def xla(self, *operands: jax.Array) -> Any:
        return self.layout.on_rows(functools.partial(self.op.xla, **dict(self.static)))(*operands)
