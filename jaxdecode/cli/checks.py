"""What `jaxdecode check` runs: a call of each op, on hard rows, and what counts as agreement."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench.suites.next_token import every_edit

# The dtype of each width, short of `--full`. The benchmark's width gets the one that servers use.
USUAL_DTYPE = {
    151936: "bfloat16",
    50257: "float32",
    129: "float16",
    1: "float32",
    1000: "bfloat16",
    262144: "float16",
}
# Compiling is most of the time, so by default the slow kernels get one width of each kind:
# aligned, ragged and short.
_SAMPLER_WIDTHS = (151936, 50257, 129)
_STEP_WIDTHS = (151936, 50257)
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


def _sample(x: jax.Array, **how: Any) -> Any:
    return jaxdecode.sample(jax.random.key(0), x, **_sampling(x), **how)


def _greedy(x: jax.Array, **how: Any) -> Any:
    return jaxdecode.sample(jax.random.key(0), x, temperature=0, **how)


def _python_top_k(x: jax.Array, **how: Any) -> Any:
    """A small k that is no array has a program of its own."""
    return jaxdecode.sample(jax.random.key(0), x, top_k=50, top_p=0.9, **how)


def _filter(x: jax.Array, **how: Any) -> Any:
    return jaxdecode.filter_logits(x, **_sampling(x), **how)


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


def _many_beams(x: jax.Array, **how: Any) -> Any:
    """They take another route. The second request has the bad row."""
    beams = jnp.stack([jnp.resize(x[:-1], (32, x.shape[1])), jnp.resize(x, (32, x.shape[1]))])
    return jaxdecode.beam_top_k(beams, np.linspace(0, -3, 32), 64, **how)


def _top_k(k: int, x: jax.Array, **how: Any) -> Any:
    return jaxdecode.top_k(x, min(k, x.shape[1]), **how)


def _min_p(x: jax.Array, **how: Any) -> Any:
    return jaxdecode.min_p_filter(jax.nn.relu(x), 0.6, **how)


def _last_rows(x: jax.Array, **how: Any) -> Any:
    return jaxdecode.rebuild_padding(x, np.arange(len(x) - 1) % 3, **how)


def _chunks(x: jax.Array, implementation: str) -> Any:
    """It has no kernel, so the device is held against the CPU. The prompt is as long as a row."""
    length, cpu = x.shape[1], jax.local_devices(backend="cpu")[-1]
    starts = np.arange(5, length - 64, 1000)
    with jax.default_device(cpu if implementation == "xla" else x.device):
        return jaxdecode.split_fuse(length, starts, 0 * starts + 64, budget=512, max_chunks=600)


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


class Check(NamedTuple):
    """It is sent to another process, so it holds no `lambda`."""

    call: Callable[..., Any]  # Of logits, and `implementation`.
    agree: Callable[[Any, Any], bool] = _identical
    widths: tuple[int, ...] = tuple(USUAL_DTYPE)
    has_native: bool = True


# The most important come first, in case the run is cut short.
CHECKS = {
    "sample": Check(_sample, widths=_SAMPLER_WIDTHS),
    "next_token": Check(_whole_step, _same_step, _STEP_WIDTHS),
    "min_p_filter": Check(_min_p),
    "rebuild_padding": Check(_last_rows, has_native=False),
    "beam_top_k": Check(_beams, _close),
    "split_fuse": Check(_chunks, widths=_STEP_WIDTHS[:1], has_native=False),
    "raw_report": Check(_raw_step, _close, _STEP_WIDTHS),
    "filter_logits": Check(_filter, _same_survivors, _SAMPLER_WIDTHS),
    "replay": Check(_replay, _close, _STEP_WIDTHS),
    "python_top_k": Check(_python_top_k, widths=_STEP_WIDTHS),
    "greedy": Check(_greedy, widths=_SAMPLER_WIDTHS),
    "many_beams": Check(_many_beams, _close, (151936, 1000)),
    "top_k": Check(partial(_top_k, 50)),
    "long_top_k": Check(partial(_top_k, 1000), widths=_SAMPLER_WIDTHS),
    "shard_summary": Check(_shard, widths=_SAMPLER_WIDTHS, has_native=False),
    "remove_padding": Check(_round_trip, has_native=False),
}


def hard_logits(rows: int, width: int, dtype: str) -> np.ndarray:
    """Rows that peak at the ragged end, tie, or are mostly banned. The last one is bad."""
    rng = np.random.default_rng(width)
    x = rng.normal(scale=3, size=(rows, width))
    x[0::4, -1] += 14
    x[1::4] = x[1::4].round() - 30
    x[2::4, 1:][rng.random(x[2::4, 1:].shape) < 0.9] = -np.inf
    x[-1, width // 2] = np.nan
    return x.astype(jnp.dtype(dtype))
