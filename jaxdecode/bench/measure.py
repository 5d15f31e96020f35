"""Times a case beside its rivals."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.bench import peers, timing
from jaxdecode.bench.case import Case, Inputs, Rival
from jaxdecode.bench.output import one_line


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A rival's seconds per call, and the library's speedup over it, by kind of input."""

    rival: str
    seconds: dict[str, float]
    speedup: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Result:
    """One case. `seconds` is per call, by kind of input or of key, the typical kind first."""

    op: str
    setting: str
    batch: int
    dtype: str
    clock: str
    seconds: dict[str, float]
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    not_run: dict[str, str] = dataclasses.field(default_factory=dict)  # Peers, with the reasons.
    # On an accelerator, the wall time per call in a long compiled chain.
    chained_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    bandwidth_share: float | None = None
    memory_ratio: float | None = None
    first_call_seconds: float | None = None


def measure(case: Case, effort: timing.Effort, bandwidth: float, with_peers: bool) -> Result:
    """Times the library and its rivals in turns, on each of the case's inputs."""
    if case.keys:
        return _over_keys(case, effort)
    rivals = [rival for rival in case.rivals if with_peers or not rival.peer]
    ours: dict[str, float] = {}
    theirs: dict[str, dict[str, float]] = {}
    not_run, chained = {}, {}
    clocks = set()
    if case.warm:
        effort = effort.warm()
    if case.on_host:  # Its own arrays stay in the cache, so its rivals' must too.
        effort = dataclasses.replace(effort, cache_bytes=1)
    for kind, make in case.inputs.items():
        copies = timing.copies_of(make(), effort)
        # One rotation for all, so that no call reads what the one before left in the cache.
        rotation = itertools.cycle(copies)
        wide = timing.copies_of(_widened(make()), effort) if any(r.widened for r in rivals) else []
        calls = {}
        for rival in rivals:
            if rival.peer:
                try:
                    call = peers.call(rival.fn, wide if rival.widened else copies)
                    call()
                    calls[rival.name] = call
                except Exception as error:  # Not installed, or it cannot build its kernels.
                    not_run[rival.name] = one_line(error)
            elif rival.inputs is None:
                calls[rival.name] = timing.jax_call(rival.fn, rotation, eager=case.on_host)
            else:
                own = itertools.cycle(timing.copies_of(rival.inputs(), effort))
                calls[rival.name] = timing.jax_call(rival.fn, own)
        own_call = timing.jax_call(case.fn, rotation, eager=case.eager)
        timings = timing.interleaved([own_call, *calls.values()], effort, wall=case.on_host)
        clocks.add(timings.clock)
        ours[kind] = timings.seconds[0]
        if jax.default_backend() != "cpu" and not case.on_host:
            chained[kind] = timing.chained_seconds(case.fn, copies[0], effort)
        for name, seconds in zip(calls, timings.seconds[1:], strict=True):
            theirs.setdefault(name, {})[kind] = seconds

    typical = next(iter(case.inputs.values()))
    return Result(
        *case.where,
        "host" if "host" in clocks else "device",
        ours,
        [compare(name, ours, seconds) for name, seconds in theirs.items()],
        not_run,
        chained,
        case.bytes_moved / max(ours.values()) / bandwidth if case.bytes_moved else None,
        _memory_ratio(case.fn, typical, rivals[0]) if case.memory else None,
        timing.first_call_seconds(case.fn, typical()) if case.first_call else None,
    )


def compare(rival: str, ours: dict[str, float], theirs: dict[str, float]) -> Comparison:
    return Comparison(rival, theirs, {kind: s / ours[kind] for kind, s in theirs.items()})


def _over_keys(case: Case, effort: timing.Effort) -> Result:
    """The median key and the slowest. A turn of many calls gives their mean, which hides a tail."""
    (make,) = case.inputs.values()
    copies = timing.copies_of(make(), effort)
    keys = list(jax.random.split(copies[0][0], case.keys))
    by_key, clock = timing.seconds_by_key(case.fn, keys, copies, effort)
    seconds = {"median key": statistics.median(by_key), "slowest key": max(by_key)}
    chained = {}
    if jax.default_backend() != "cpu":
        slowest = (keys[by_key.index(max(by_key))], *copies[0][1:])
        chained["slowest key"] = timing.chained_seconds(case.fn, slowest, effort)
    return Result(*case.where, clock, seconds, chained_seconds=chained)


def _widened(args: tuple[Any, ...]) -> tuple[Any, ...]:
    def widen(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(widen, args)


def _memory_ratio(fn: Callable[..., Any], make: Inputs, rival: Rival) -> float:
    return _memory(fn, make) / _memory(rival.fn, rival.inputs or make)


def _memory(fn: Callable[..., Any], make: Inputs) -> int:
    """The bytes of the compiled program's arguments, results and scratch."""
    sizes: Any = jax.jit(fn).lower(*make()).compile().memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
