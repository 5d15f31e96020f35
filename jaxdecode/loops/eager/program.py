"""`jit`, for a function whose arguments hold the caller's callbacks.

`jit` itself would keep each callback alive, with whatever it closed over at its first call. Here
the function is traced, the arrays that it read become arguments, and the cache has the compiled
program of any equal trace. The trace is skipped only if every callback is jitted, or is a pytree
of arrays over plain functions, which are those that close over nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdecode.core.checks import Checks
from jaxdecode.core.launch import Tree
from jaxdecode.loops.callbacks import Callback, Static
from jaxdecode.loops.eager import cache
from jaxdecode.loops.eager.executable import Executable, detached

T = TypeVar("T")


class _Bound(NamedTuple):
    """A compiled program, with what one trace found."""

    run: Callable[..., list[Any]]
    results: Tree
    types: Hashable  # Of the operands that it was compiled for.
    compile: Callable[[], Any] = lambda: None  # `run` does that too, if it has yet to be done.


class Program(Generic[T]):
    """`fn`, which keeps the arrays that it finds at its first call with arguments of some types.

    The arguments at the places in `donates` are donated. `Static` makes an argument static.
    """

    def __init__(self, fn: Callable[..., T], donates: Collection[int] = ()) -> None:
        self._fn, self._donates = fn, tuple(donates)
        self._bound: dict[Tree, _Bound] = {}

    def __call__(self, *args: Any) -> T:
        leaves, tree = jax.tree.flatten(args)
        if (bound := self._bound.get(tree)) is not None:
            try:  # A program checks its operands far faster than Python could.
                return bound.results.unflatten(bound.run(*leaves))
            except (TypeError, ValueError):
                if bound.types == _types(leaves):
                    raise
        bound = self.prepare(*args)
        return bound.results.unflatten(bound.run(*leaves))

    def prepare(self, *args: Any) -> _Bound:
        """Does all that a call would, but run."""
        bound = self.lower(*args)
        bound.compile()
        return bound

    def lower(self, *args: Any) -> _Bound:
        """The part of that which depends on this thread's settings of JAX."""
        leaves, tree = jax.tree.flatten(args)
        types, bound = _types(leaves), self._bound.get(tree)
        if bound is not None and bound.types == types:
            return bound
        context = self._donates, types, _context()
        key, nodes = cache.Key(self._fn, tree), jax.tree.leaves(args, is_leaf=_is_callback)
        may_skip = key.is_whole and all(x.holds_its_arrays for x in filter(_is_callback, nodes))
        bound = cache.get(key, context) if may_skip else None
        if bound is None:
            bound, is_cached = self._traced(leaves, tree, types, context)
            # A function in the results' structure would be kept alive by its own entry.
            in_results = cache.Key(bound.results).mortals
            if may_skip and is_cached and all(isinstance(x, type) for x in in_results):
                cache.put(key, context, bound)
        self._bound[tree] = bound
        return bound

    def _traced(
        self, leaves: list[Any], tree: Tree, types: Hashable, context: Hashable
    ) -> tuple[_Bound, bool]:
        jaxpr, consts, results = _trace(functools.partial(_call, self._fn), tree, leaves)
        if has_tracers([leaves, consts]):  # Some transformation of the caller's is at work.
            inline = functools.partial(jax.core.eval_jaxpr, jaxpr, consts)
            return _Bound(inline, results, types), False

        key, context = cache.Key(jaxpr), (context, _types(consts))
        callbacks = list(key.callbacks.values())
        if (executable := cache.get(key, context)) is None:
            places = [i for i, arg in enumerate(tree.children()) for _ in range(arg.num_leaves)]
            donated = [leaf for leaf, place in enumerate(places) if place in self._donates]
            name = self._fn.__name__.lstrip("_")
            executable = Executable(name, jaxpr, callbacks, consts, leaves, donated)
            cache.put(key, context, executable)
        run = functools.partial(executable, callbacks, consts)
        return _Bound(run, results, types, executable.compile), True


def jit_when_eager(loop: Callable[..., T]) -> Callable[..., T]:
    """Compiles `loop` for an eager call, on the arrays of that moment, or inlines it."""

    @functools.wraps(loop)
    def call(*args: Any) -> T:
        if has_tracers(args) or jax.config.values["jax_disable_jit"]:
            return _call(loop, *args)
        return Program(loop)(*on_device(args))

    return call


def pinned(check: Checks, name: str, fn: Callable[..., Any]) -> Callback:
    """A callback that keeps the arrays which it closes over when it is first traced."""
    callback = Callback.of(check, name, fn)
    if callback.is_jitted:
        return callback
    return Callback.of(check, name, jax.tree_util.Partial(_Pinned(), callback))


class _Pinned:
    """Traced once for arguments of some types, however many programs call it."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, tuple[Any, ...]] = {}

    def __call__(self, callback: Callback, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten((callback, *args))
        if (key := (tree, *map(jax.typeof, leaves))) not in self._traces:
            jaxpr, *rest = _trace(_call, tree, leaves)
            self._traces[key] = detached(jaxpr, {}), *rest
        jaxpr, consts, results = self._traces[key]
        return results.unflatten(jax.core.eval_jaxpr(jaxpr, consts, *leaves))


def _trace(fn: Callable[..., Any], tree: Tree, leaves: list[Any]) -> tuple[Any, list[Any], Tree]:
    """A jaxpr, the arrays that `fn` closes over now, and the structure of its results."""
    # JAX's caches keep the structure of the arguments, and a trace for as long as its function.
    trace = jax.make_jaxpr(lambda *leaves: fn(*tree.unflatten(leaves)), return_shape=True)
    traced, shapes = trace(*leaves)
    if getattr(traced, "is_high", False) and not has_tracers([leaves, traced.consts]):
        # JAX 0.12's high-level primitives, such as `nonzero`, are new objects in every trace.
        high = functools.partial(jax.core.eval_jaxpr, traced.jaxpr, traced.consts)
        traced = jax.jit(high).trace(*leaves).lojax.jaxpr
    with jax.ensure_compile_time_eval():
        consts = on_device(list(traced.consts))
    without_consts = traced.jaxpr.replace(constvars=traced.jaxpr.constvars)
    return without_consts, consts, jax.tree.structure(shapes)


def _call(fn: Callable[..., T], *args: Any) -> T:
    return fn(*(x.value if isinstance(x, Static) else x for x in args))


def has_tracers(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_device(tree: T) -> T:
    """Uploads a copy of each NumPy array. JAX may go on reading the one that it is given."""
    return jax.tree.map(
        lambda x: jax.device_put(x.copy()) if isinstance(x, np.ndarray) else x, tree
    )


def _is_callback(node: object) -> bool:
    return isinstance(node, Callback)


def _types(leaves: list[Any]) -> Hashable:
    def place(x: Any) -> Hashable:
        return getattr(x, "committed", False) and getattr(x, "format", x.sharding)

    return tuple((jax.typeof(x), place(x)) for x in leaves)


@jax.jit
def _new_in_each_context() -> Static:
    return Static(object())


def _context() -> Hashable:
    """Differs wherever `jit` would trace or compile again, as under other flags or another mesh."""
    mesh = None
    with contextlib.suppress(ValueError):  # Under a transformation, JAX does not tell.
        mesh = jax.sharding.get_mesh()
    return _new_in_each_context.eval_shape(), jax.default_device.value, mesh
