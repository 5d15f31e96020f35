"""Runs a case, and judges what it measured against the targets."""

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
class Target:
    """A bound on a measured ratio. `measured` comes from the worst of the case's inputs."""

    quantity: str  # "speedup", "cost", "bandwidth", "memory" or "first call"
    bound: float
    measured: float
    met: bool

    @classmethod
    def at_least(cls, quantity: str, bound: float, measured: float) -> "Target":
        return cls(quantity, bound, measured, measured >= bound)

    @classmethod
    def at_most(cls, quantity: str, bound: float, measured: float) -> "Target":
        return cls(quantity, bound, measured, measured <= bound)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A rival's seconds per call, and the library's speedup over it, by kind of input."""

    rival: str
    seconds: dict[str, float]
    speedup: dict[str, float]
    target: Target | None


@dataclasses.dataclass(frozen=True)
class Result:
    """One case. `seconds` is per call, by kind of input or of key, the typical kind first."""

    op: str
    setting: str
    batch: int
    dtype: str
    clock: str
    seconds: dict[str, float]
    bandwidth_share: float | None
    comparisons: list[Comparison]
    targets: list[Target]  # those that need no rival's time
    not_run: dict[str, str]  # peers, each with the reason
    # On an accelerator, the wall time per call in a long compiled chain.
    chained_seconds: dict[str, float] = dataclasses.field(default_factory=dict)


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
                    calls[rival.name] = _started(call)
                except Exception as error:  # Not installed, or it cannot build its kernels.
                    not_run[rival.name] = one_line(error)
            elif rival.inputs is None:
                calls[rival.name] = timing.jax_call(rival.fn, rotation)
            else:
                own = itertools.cycle(timing.copies_of(rival.inputs(), effort))
                calls[rival.name] = timing.jax_call(rival.fn, own)
        timings = timing.interleaved([timing.jax_call(case.fn, rotation), *calls.values()], effort)
        clocks.add(timings.clock)
        ours[kind] = timings.seconds[0]
        if jax.default_backend() != "cpu":
            chained[kind] = timing.chained_seconds(case.fn, copies[0], effort)
        for name, seconds in zip(calls, timings.seconds[1:], strict=True):
            theirs.setdefault(name, {})[kind] = seconds

    share = case.bytes_moved / max(ours.values()) / bandwidth if case.bytes_moved else None
    return Result(
        case.op,
        case.setting,
        case.batch,
        case.dtype,
        "host" if "host" in clocks else "device",
        ours,
        share,
        [compare(rival, ours, theirs[rival.name]) for rival in rivals if rival.name in theirs],
        _other_targets(case, share),
        not_run,
        chained,
    )


def compare(rival: Rival, ours: dict[str, float], theirs: dict[str, float]) -> Comparison:
    speedup = {kind: seconds / ours[kind] for kind, seconds in theirs.items()}
    worst = min(speedup.values())
    target = None
    if rival.speedup is not None:
        target = Target.at_least("speedup", rival.speedup, worst)
    elif rival.cost is not None:
        target = Target.at_most("cost", rival.cost, 1 / worst)
    return Comparison(rival.name, theirs, speedup, target)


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
    return Result(
        case.op,
        case.setting,
        case.batch,
        case.dtype,
        clock,
        seconds,
        bandwidth_share=None,
        comparisons=[],
        targets=[],
        not_run={},
        chained_seconds=chained,
    )


def _widened(args: tuple[Any, ...]) -> tuple[Any, ...]:
    def widen(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(widen, args)


def _started(call: Callable[[], None]) -> Callable[[], None]:
    call()
    return call


def _other_targets(case: Case, share: float | None) -> list[Target]:
    targets = []
    if case.bandwidth is not None and share is not None:
        targets.append(Target.at_least("bandwidth", case.bandwidth, share))
    if case.memory is not None:
        make, rival = next(iter(case.inputs.values())), case.rivals[0]
        ratio = _memory(case.fn, make) / _memory(rival.fn, rival.inputs or make)
        targets.append(Target.at_most("memory", case.memory, ratio))
    if case.first_call is not None:
        seconds = timing.first_call_seconds(case.fn, next(iter(case.inputs.values()))())
        targets.append(Target.at_most("first call", case.first_call, seconds))
    return targets


def _memory(fn: Callable[..., Any], make: Inputs) -> int:
    """The bytes of the compiled program's arguments, results and scratch."""
    sizes: Any = jax.jit(fn).lower(*make()).compile().memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
