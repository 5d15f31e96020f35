"""Times several functions in turns, on inputs that are not in the cache."""

import dataclasses
import functools
import itertools
import math
import statistics
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# A function that has used this many times its share of a round sits the later rounds out.
_SLOW = 20
_MIN_ROUNDS = 2
# Bounds on the dispatches that tiny inputs and fast functions would otherwise ask for.
_MAX_COPIES = 512
_MAX_CALLS = 100
# Idle time around each turn, in case the GPU's clock and the host's differ slightly.
_GUARD_SECONDS = 1e-3
CHAIN = 100
# A loop's counter is a launch of its own on a GPU, so this many calls share each turn of the loop.
# To unroll the whole chain would compile the op a hundred times.
UNROLLED = 10
_TURN = "jaxdecode_bench_turn"


@dataclasses.dataclass(frozen=True)
class Effort:
    """How long to measure. The default `cache_bytes` is five times an H100's L2 cache."""

    rounds: int = 5
    turn_seconds: float = 0.05
    cache_bytes: int = 256 << 20
    pick: Callable[[list[float]], float] = statistics.median  # Of a function's turns.

    def warm(self) -> "Effort":
        """Six times the turns, of one call each on the same inputs, of which the fastest counts."""
        return Effort(6 * self.rounds, 0, 1, min)


class Timings(NamedTuple):
    seconds: list[float]  # per call
    clock: str  # "device" or "host"


class _Turn(NamedTuple):
    function: int
    calls: int
    seconds: float


def copies_of(args: tuple[Any, ...], effort: Effort) -> list[tuple[Any, ...]]:
    """Enough copies of `args` on the device to overflow the cache, each with other random keys."""
    args = jax.device_put(args)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(args))
    count = min(math.ceil(effort.cache_bytes / size), _MAX_COPIES)
    return [args, *jax.block_until_ready([_copy(args, index) for index in range(1, count)])]


def jax_call(
    fn: Callable[..., Any], rotation: Iterator[tuple[Any, ...]], *, eager: bool = False
) -> Callable[[], Any]:
    """A function that runs `fn` on the next inputs and waits for it."""
    run = fn if eager else jax.jit(fn)
    return lambda: jax.block_until_ready(run(*next(rotation)))


def first_call_seconds(fn: Callable[..., Any], args: tuple[Any, ...]) -> float:
    """From the call to its result, with nothing traced or compiled yet."""
    call = jax_call(fn, iter([jax.block_until_ready(jax.device_put(args))]))
    jax.clear_caches()
    return timeit.timeit(call, number=1)


def chained_seconds(fn: Callable[..., Any], args: tuple[Any, ...], effort: Effort) -> float:
    """The wall time per call, when one compiled loop makes many calls on the same inputs.

    Unlike the profiler's time, it includes the gaps between launches and any waits for the host.
    """
    seconds = timeit.repeat(
        lambda: jax.block_until_ready(chain(fn)(args)), number=1, repeat=1 + effort.rounds
    )
    return statistics.median(seconds[1:]) / CHAIN  # The first call compiles.


@functools.lru_cache(maxsize=4)
def chain(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function of `args` that calls `fn(*args)` `CHAIN` times, one after another.

    It returns the last `UNROLLED` results.
    """

    def run(args: tuple[Any, ...]) -> Any:
        def turn(_: jax.Array, carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            # Every result is carried, or XLA would drop the calls that nothing reads.
            args, results = carry[0], []
            for _call in range(UNROLLED):
                # Passing through the barrier with the result, the inputs look new to each call.
                args, result = lax.optimization_barrier((args, fn(*args)))
                results.append(result)
            return args, results

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *args))
        return lax.fori_loop(0, CHAIN // UNROLLED, turn, (args, [blank] * UNROLLED))[1]

    return jax.jit(run)


def seconds_by_key(
    fn: Callable[..., Any],
    keys: Sequence[jax.Array],
    copies: Sequence[tuple[Any, ...]],
    effort: Effort,
) -> Timings:
    """The time of a call with each of `keys` in place of its first argument."""
    rotation = itertools.cycle(copies)

    def call_with(key: jax.Array) -> Callable[[], Any]:
        return jax_call(fn, ((key, *args[1:]) for args in rotation))

    one_call_a_turn = dataclasses.replace(effort, turn_seconds=0)
    return interleaved([call_with(key) for key in keys], one_call_a_turn)


def interleaved(
    functions: Sequence[Callable[[], Any]], effort: Effort, *, wall: bool = False
) -> Timings:
    """Times the functions round by round, so that a drift in speed affects them all alike.

    On a GPU it is the time during which a kernel or a copy ran, from the profiler: most ops take
    less than Python needs to dispatch them. Elsewhere, with no profiler or with `wall`, it is the
    wall time.
    """
    for function in functions:
        function()  # The first call compiles.
    turns: list[_Turn] = []
    busy: list[float] = []
    if jax.default_backend() == "gpu" and not wall:
        try:
            turns, profile = _profiled(lambda: _take_turns(functions, effort))
            busy = device_seconds(profile)
        except Exception as error:  # If a function is at fault, it raises again below.
            warnings.warn(f"Profiling failed, so times are the host's: {error}", stacklevel=1)
    turns = turns or _take_turns(functions, effort)
    on_device = len(busy) == len(turns) and all(busy)
    per_call: list[list[float]] = [[] for _ in functions]
    for index, turn in enumerate(turns):
        per_call[turn.function].append((busy[index] if on_device else turn.seconds) / turn.calls)
    return Timings([effort.pick(s) for s in per_call], "device" if on_device else "host")


def device_seconds(profile: Any) -> list[float]:
    """How long the GPU worked during each turn that a `jax.profiler.ProfileData` recorded."""
    turns, work = [], []
    for plane in profile.planes:
        for line in plane.lines:
            # A GPU's other lines repeat the same work, grouped by op or by module.
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                work += [(event.start_ns, event.end_ns) for event in line.events]
            elif plane.name.startswith("/host:"):
                turns += [(e.start_ns, e.end_ns) for e in line.events if e.name == _TURN]
    return [
        _covered(span for span in work if start <= span[0] < end) * 1e-9
        for start, end in sorted(turns)
    ]


def copy_bandwidth(effort: Effort) -> float:
    """The bytes read plus the bytes written, per second, by a copy that overflows the cache."""
    source = jnp.ones(effort.cache_bytes // 4, jnp.float32)
    target = jnp.zeros_like(source)
    # Reusing the target keeps the cost of allocating it out of the measurement.
    copy = jax.jit(lambda old, new: jnp.copy(new), donate_argnums=0, keep_unused=True)

    def run() -> None:
        nonlocal target
        target = copy(target, source).block_until_ready()

    return 2 * source.nbytes / interleaved([run], effort).seconds[0]


@jax.jit
def _copy(args: Any, index: int) -> Any:
    def copy(leaf: jax.Array) -> jax.Array:
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.fold_in(leaf, index) if is_key else jnp.copy(leaf)

    return jax.tree.map(copy, args)


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union. A kernel may start before another ends, as in FlashInfer."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _repeat(function: Callable[[], Any], seconds: float) -> tuple[int, float]:
    """Calls `function` for about that long. Returns the number of calls, and their wall time."""
    start = time.perf_counter()
    calls, elapsed = 0, 0.0
    while not calls or (elapsed < seconds and calls < _MAX_CALLS):
        function()
        calls, elapsed = calls + 1, time.perf_counter() - start
    return calls, elapsed


def _take_turns(functions: Sequence[Callable[[], Any]], effort: Effort) -> list[_Turn]:
    turns: list[_Turn] = []
    guard = _GUARD_SECONDS if jax.default_backend() == "gpu" else 0
    for round_, index in itertools.product(range(effort.rounds), range(len(functions))):
        spent = sum(turn.seconds for turn in turns if turn.function == index)
        if round_ >= _MIN_ROUNDS and spent > _SLOW * effort.turn_seconds > 0:
            continue
        with jax.profiler.TraceAnnotation(_TURN):
            time.sleep(guard)
            turns.append(_Turn(index, *_repeat(functions[index], effort.turn_seconds)))
            time.sleep(guard)
    return turns


def _profiled(run: Callable[[], list[_Turn]]) -> tuple[list[_Turn], Any]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            turns = run()
        (path,) = Path(folder).rglob("*.xplane.pb")
        return turns, jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())
