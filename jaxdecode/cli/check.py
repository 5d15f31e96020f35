"""`jaxdecode check`: the native call and the kernels against XLA, or a TPU against the CPU.

This process never touches a device. A TPU serves one process at a time, and a fault on a GPU
spoils the process in which it happened.
"""

import argparse
import dataclasses
import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode
from jaxdecode.bench.case import DTYPES, cores
from jaxdecode.cli import processes
from jaxdecode.cli.bench import positive
from jaxdecode.cli.checks import CHECKS, USUAL_DTYPE, Check, hard_logits
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import Checks
from jaxdecode.native import library

_ROWS, _INTERPRETED_ROWS = 32, 4
_INTERPRETED_WIDTHS = (50257, 129)  # The interpreter takes seconds a row.
_MOST_PROCESSES = 16  # Each holds a JAX runtime of its own, on the host and on the GPU.
_START_SECONDS = 120  # To import JAX and find its devices.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  jaxdecode check\n  jaxdecode check --op top_k --width 1000"
    add = parser.add_argument
    add("--op", choices=CHECKS, action="append", help="check only this op")
    add("--width", choices=sorted(USUAL_DTYPE), type=int, action="append", help="only this width")
    add("--full", action="store_true", help="check every op at every width in every dtype")
    add("--native", action="store_true", help="check only the CPU's native call, which is quick")
    add("--xla", action="store_true", help="check XLA on a GPU against the CPU, as on a TPU")
    add("--jobs", type=positive, metavar="N", help="processes (default: one a core, up to 16)")
    add("--timeout", type=positive, default=300, metavar="S", help="for one check (default: 300)")


def run(args: argparse.Namespace) -> int:
    """Prints a line for each check. Returns 1 if any fails, and 2 if none can run."""
    print(f"jaxdecode {jaxdecode.__version__}, JAX {jax.__version__}, ", end="")
    print(f"NumPy {np.__version__}, Python {platform.python_version()}", flush=True)
    [(_, found)] = processes.each([partial(_sections, args.native, args.xla)], 1, _START_SECONDS)
    if isinstance(found, processes.Failure):
        print(f"\nJAX could not start. {found}")
        return 1
    backend, sections = found
    count = 1 if backend == "tpu" else args.jobs or min(cores(), _MOST_PROCESSES)
    results: list[bool] = []
    for section in sections:
        if isinstance(section, ValueError):
            print(f"\nNot checked: {section}")
        elif trials := list(_trials(args, section)):
            print(f"\n{section.title}.\n\n{'op':<17}{'shape':<15}{'dtype':<10}seconds  result")
            for trial, result in processes.each(trials, count, args.timeout):
                failed = isinstance(result, processes.Failure)
                seconds, verdict = ("", result) if failed else result
                print(f"{trial.name:<17}{trial.shape!s:<15}{trial.dtype:<10}", end="")
                print(f"{seconds:>7}  {verdict}", flush=True)
                results.append(verdict == "ok")
    print(f"\n{sum(results)} of {len(results)} agree." if results else "Nothing was checked.")
    return 2 if not results else 0 if all(results) else 1


class _Side(NamedTuple):
    """One of the two that are compared."""

    implementation: Implementation
    platform: str

    def run(self, call: Callable[..., Any], x: np.ndarray) -> Any:
        with jax.default_device(self.platform):
            return jax.device_get(call(jnp.asarray(x), implementation=self.implementation))


class _Section(NamedTuple):
    title: str
    ours: _Side
    reference: _Side


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One check at one size."""

    name: str
    check: Check
    shape: tuple[int, int]
    dtype: str
    section: _Section

    def __call__(self) -> tuple[str, str]:
        """Its seconds and its verdict."""
        x, start = hard_logits(*self.shape, self.dtype), time.perf_counter()
        sides = self.section.ours, self.section.reference
        agree = self.check.agree(*(side.run(self.check.call, x) for side in sides))
        return f"{time.perf_counter() - start:.1f}", "ok" if agree else "MISMATCH"


def _trials(args: argparse.Namespace, section: _Section) -> Iterator[_Trial]:
    implementation = section.ours.implementation
    rows = _INTERPRETED_ROWS if implementation == "interpret" else _ROWS
    for name in args.op or CHECKS:
        check = CHECKS[name]
        if implementation == "native" and not check.has_native:
            continue
        usual = _INTERPRETED_WIDTHS if implementation == "interpret" else check.widths
        for width in args.width or (USUAL_DTYPE if args.full else usual):
            for dtype in DTYPES if args.full else [USUAL_DTYPE[width]]:
                yield _Trial(name, check, (rows, width), dtype, section)


def _sections(only_native: bool, only_xla: bool) -> tuple[str, list[_Section | ValueError]]:
    """The machine's backend, and what to compare on it or why not. What it runs comes first."""
    backend = jax.default_backend()
    usual = {"cpu": [_native, _kernels], "tpu": [_xla, _native]}.get(backend, [_kernels, _native])
    sections: list[_Section | ValueError] = []
    for section in [_native] if only_native else [_xla] if only_xla else usual:
        try:
            sections.append(section(backend))
        except ValueError as error:
            sections.append(error)
    return backend, sections


def _native(backend: str) -> _Section:
    with jax.default_device(_cpu()):
        Backend.resolve(Checks("the native call"), "native")
    title = f"The native call on the CPU, with {library.vector_bits()}-bit vectors, against XLA"
    return _Section(title, _Side("native", "cpu"), _Side("xla", "cpu"))


def _kernels(backend: str) -> _Section:
    kernel: Implementation = "pallas" if backend == "gpu" else "interpret"
    Backend.resolve(Checks("the kernels"), kernel)
    where = f"on {_device_kind()}" if backend == "gpu" else "in the interpreter (no GPU)"
    return _Section(f"Kernels {where}, against XLA", _Side(kernel, backend), _Side("xla", backend))


def _xla(backend: str) -> _Section:
    if backend == "cpu":
        raise ValueError("--xla compares a GPU or a TPU with the CPU, and JAX found neither.")
    title = f"XLA on {_device_kind()}, against XLA on the CPU"
    return _Section(title, _Side("xla", backend), _Side("xla", _cpu().platform))


def _device_kind() -> str:
    return jax.local_devices()[0].device_kind


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise ValueError("JAX has no CPU to compare with. Add cpu to JAX_PLATFORMS.") from None
