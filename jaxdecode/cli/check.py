"""`jaxdecode check`: the native call and the kernels against XLA, or a TPU against the CPU."""

import argparse
import dataclasses
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench.suites.next_token import every_edit
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import Checks
from jaxdecode.native import library

_DTYPES = ("float32", "bfloat16", "float16")
# The dtype of each width, short of `--full`. The benchmark's width gets the one that servers use.
_USUAL_DTYPE = {
    1: "float32",
    129: "float16",
    1000: "bfloat16",
    50257: "float32",
    151936: "bfloat16",
    262144: "float16",
}
_WIDTHS = tuple(_USUAL_DTYPE)
# Compiling is most of the time, so by default the slow kernels get one width of each kind:
# short, ragged and aligned. The interpreter is slower still.
_SAMPLER_WIDTHS = (129, 50257, 151936)
_STEP_WIDTHS = (50257, 151936)
_INTERPRETED_WIDTHS = (129, 50257)
_ROWS, _INTERPRETED_ROWS = 32, 4
# Temperature, top-k, top-p and min-p. Rows take them in turn, and so take every path.
_SETTINGS = (
    (0.8, 50, 0.9, 0.0),
    (1.0, 0, 0.5, 0.0),
    (1.0, 0, 1.0, 0.05),
    (0.0, 0, 1.0, 0.0),
    (2.0, 256, 1.0, 0.001),
    (3.0, 1000, 0.8, 0.0),
    (1.0, 0, 1.0, 0.0),
    (5.0, 20000, 0.5, 0.0),
)
_MASS_TOLERANCE = 2e-5  # Each side may be 1e-5 from the true boundary of top-p.


def _identical(got: Any, expected: Any) -> bool:
    return _close(got, expected, tolerance=0)


def _close(got: Any, expected: Any, tolerance: float = 2e-5) -> bool:
    return all(
        np.allclose(a.astype(float), b.astype(float), rtol=0, atol=tolerance, equal_nan=True)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)
    )


def _same_survivors(got: np.ndarray, expected: np.ndarray) -> bool:
    a, b = np.exp(got.astype(float)), np.exp(expected.astype(float))
    disputed = np.nansum(np.abs(a - b), axis=-1)
    within = disputed <= _MASS_TOLERANCE * np.nansum(b, axis=-1)
    return bool(within.all() and (np.isnan(a) == np.isnan(b)).all())


def _sampling(x: jax.Array) -> dict[str, Any]:
    rows = [_SETTINGS[row % len(_SETTINGS)] for row in range(len(x))]
    names = "temperature", "top_k", "top_p", "min_p"
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def _whole_step(x: jax.Array, **how: Any) -> Any:
    how |= every_edit(*x.shape) | _sampling(x)
    return jaxdecode.next_token(jax.random.key(0), x, top_n=min(5, x.shape[1]), max_kept=64, **how)


def _raw_step(x: jax.Array, **how: Any) -> Any:
    key, n = jax.random.key(0), min(5, x.shape[1])
    return jaxdecode.next_token(key, x, temperature=0.8, report="raw", top_n=n, **how)


def _same_step(got: jaxdecode.NextToken, expected: jaxdecode.NextToken) -> bool:
    """Of thousands of survivors, rounding may decide the last few."""
    counts = np.asarray(got.kept_count), np.asarray(expected.kept_count)
    got, expected = (dataclasses.replace(result, kept_count=None) for result in (got, expected))
    return np.allclose(*counts, rtol=1e-3) and _close(got, expected, tolerance=1e-4)


def _replay(x: jax.Array, **how: Any) -> Any:
    """The first row overflowed its list, which is when a replay runs the kernels."""
    kept = np.where(np.arange(len(x))[:, None] > 0, np.arange(8)[None], -1)
    return jaxdecode.logprobs(x, 0, kept=kept, **how), jaxdecode.entropy(x, kept=kept, **how)


def _beams(x: jax.Array, **how: Any) -> Any:
    return jaxdecode.beam_top_k(x.reshape(-1, 2, x.shape[1]), [-1.5, 0.0], 8, **how)


def _long_top_k(x: jax.Array, **how: Any) -> Any:
    return jaxdecode.top_k(x, min(1000, x.shape[1]), **how)


def _shard(x: jax.Array, **how: Any) -> Any:
    """The summary of a vocabulary shard, on a mesh of one device."""

    def sample(x: jax.Array) -> jax.Array:
        return jaxdecode.sample(jax.random.key(0), x, min_p=0.01, axis_name="v", **how)

    mesh = jax.make_mesh((1,), ("v",), (jax.sharding.AxisType.Auto,), devices=list(x.devices()))
    return jax.jit(jax.shard_map(sample, mesh=mesh, in_specs=jax.P(None, "v"), out_specs=jax.P()))(
        x
    )


def _round_trip(x: jax.Array, **how: Any) -> Any:
    lengths = np.arange(len(x) // 2)[::-1] % 3
    packed = jaxdecode.remove_padding(x.reshape(-1, 2, x.shape[1]), lengths, **how)
    return packed, jaxdecode.restore_padding(packed.values, lengths, max_len=2, **how)


class _Side(NamedTuple):
    """One of the two that are compared."""

    implementation: Implementation
    device: Any

    def run(self, call: Callable[..., Any], x: np.ndarray) -> Any:
        with jax.default_device(self.device):
            return jax.device_get(call(jnp.asarray(x), implementation=self.implementation))


@dataclasses.dataclass(frozen=True)
class _Check:
    call: Callable[..., Any]  # Of logits, and `implementation`.
    agree: Callable[[Any, Any], bool] = _identical
    widths: tuple[int, ...] = _WIDTHS
    has_native: bool = True

    def verdict(self, x: np.ndarray, ours: _Side, reference: _Side) -> str:
        try:
            got, expected = ours.run(self.call, x), reference.run(self.call, x)
        except Exception as error:  # The other checks may still tell something.
            return f"FAILED: {type(error).__name__}: {error}".splitlines()[0]
        return "ok" if self.agree(got, expected) else "MISMATCH"


_CHECKS = {
    "rebuild_padding": _Check(
        lambda x, **how: jaxdecode.rebuild_padding(x, np.arange(len(x) - 1) % 3, **how),
        has_native=False,
    ),
    "remove_padding": _Check(_round_trip, has_native=False),
    "min_p_filter": _Check(lambda x, **how: jaxdecode.min_p_filter(jax.nn.relu(x), 0.6, **how)),
    "top_k": _Check(lambda x, **how: jaxdecode.top_k(x, min(50, x.shape[1]), **how)),
    "long_top_k": _Check(_long_top_k, widths=_SAMPLER_WIDTHS),
    "beam_top_k": _Check(_beams, _close),
    "sample": _Check(
        lambda x, **how: jaxdecode.sample(jax.random.key(0), x, **_sampling(x), **how),
        widths=_SAMPLER_WIDTHS,
    ),
    "filter_logits": _Check(
        lambda x, **how: jaxdecode.filter_logits(x, **_sampling(x), **how),
        _same_survivors,
        _SAMPLER_WIDTHS,
    ),
    "greedy": _Check(
        lambda x, **how: jaxdecode.sample(jax.random.key(0), x, temperature=0, **how),
        widths=_SAMPLER_WIDTHS,
    ),
    "next_token": _Check(_whole_step, _same_step, _STEP_WIDTHS),
    "raw_report": _Check(_raw_step, _close, _STEP_WIDTHS),
    "replay": _Check(_replay, _close, _STEP_WIDTHS),
    "shard_summary": _Check(_shard, widths=_SAMPLER_WIDTHS, has_native=False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  jaxdecode check\n  jaxdecode check --op top_k --width 1000"
    parser.add_argument("--op", choices=_CHECKS, action="append", help="check only this op")
    parser.add_argument(
        "--width", choices=_WIDTHS, type=int, action="append", help="check only this width"
    )
    parser.add_argument(
        "--full", action="store_true", help="check every op at every width in every dtype"
    )
    parser.add_argument(
        "--native", action="store_true", help="check only the CPU's native call, which is quick"
    )
    parser.add_argument(
        "--xla", action="store_true", help="check XLA on a GPU against the CPU, as on a TPU"
    )


def run(args: argparse.Namespace) -> int:
    """Prints a line for each check. Returns 1 if any fails, and 2 if none can run."""
    print(f"jaxdecode {jaxdecode.__version__}, JAX {jax.__version__}, ", end="")
    print(f"NumPy {np.__version__}, Python {platform.python_version()}")
    sections = [_kernels, _native]
    if args.native:
        sections = [_native]
    elif args.xla:
        sections = [_xla]
    elif jax.default_backend() == "tpu":
        sections = [_xla, _native]
    elif jax.default_backend() == "cpu":
        sections.reverse()  # What this machine runs comes first.

    results: list[bool] = []
    for section in sections:
        try:
            title, ours, reference = section()
        except ValueError as error:
            print(f"\nNot checked: {error}")
        else:
            results += _compare(args, title, ours, reference)
    print(f"\n{sum(results)} of {len(results)} agree." if results else "Nothing was checked.")
    return 2 if not results else 0 if all(results) else 1


def _compare(args: argparse.Namespace, title: str, ours: _Side, reference: _Side) -> Iterator[bool]:
    native, interpreted = ours.implementation == "native", ours.implementation == "interpret"
    names = [name for name in args.op or _CHECKS if _CHECKS[name].has_native or not native]
    if names:
        print(f"\n{title}.\n\n{'op':<17}{'shape':<15}{'dtype':<10}seconds  result")
    for name in names:
        check = _CHECKS[name]
        usual = _INTERPRETED_WIDTHS if interpreted else check.widths
        for width in args.width or (_WIDTHS if args.full else usual):
            for dtype in _DTYPES if args.full else [_USUAL_DTYPE[width]]:
                x = _logits(_INTERPRETED_ROWS if interpreted else _ROWS, width, dtype)
                start = time.perf_counter()
                verdict = check.verdict(x, ours, reference)
                seconds = time.perf_counter() - start
                print(f"{name:<17}{x.shape!s:<15}{dtype:<10}{seconds:7.1f}  {verdict}", flush=True)
                yield verdict == "ok"


# Each of these gives what is compared, in words, and the two sides. A ValueError says why not.


def _native() -> tuple[str, _Side, _Side]:
    cpu = _cpu()
    with jax.default_device(cpu):
        Backend.resolve(Checks("the native call"), "native")
    title = f"The native call on the CPU, with {library.vector_bits()}-bit vectors, against XLA"
    return title, _Side("native", cpu), _Side("xla", cpu)


def _kernels() -> tuple[str, _Side, _Side]:
    device, has_gpu = jax.local_devices()[0], jax.default_backend() == "gpu"
    kernel: Implementation = "pallas" if has_gpu else "interpret"
    Backend.resolve(Checks("the kernels"), kernel)
    where = f"on {device.device_kind}" if has_gpu else "in the interpreter (no GPU)"
    return f"Kernels {where}, against XLA", _Side(kernel, device), _Side("xla", device)


def _xla() -> tuple[str, _Side, _Side]:
    if jax.default_backend() == "cpu":
        raise ValueError("--xla compares a GPU or a TPU with the CPU, and JAX found neither.")
    device = jax.local_devices()[0]
    title = f"XLA on {device.device_kind}, against XLA on the CPU"
    return title, _Side("xla", device), _Side("xla", _cpu())


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[-1]
    except RuntimeError:
        raise ValueError("JAX has no CPU to compare with. Add cpu to JAX_PLATFORMS.") from None


def _logits(rows: int, width: int, dtype: str) -> np.ndarray:
    """Rows that peak at the ragged end, tie, or are mostly banned. The last one is bad."""
    rng = np.random.default_rng(width)
    x = rng.normal(scale=3, size=(rows, width))
    x[0::4, -1] += 14
    x[1::4] = x[1::4].round() - 30
    x[2::4, 1:][rng.random(x[2::4, 1:].shape) < 0.9] = -np.inf
    x[-1, width // 2] = np.nan
    return x.astype(jnp.dtype(dtype))
