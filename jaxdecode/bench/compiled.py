"""Compiles for an NVIDIA GPU that need not be present, and reads the result.

This needs JAX's CUDA plugin and `ptxas`, but no driver.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # The most that one block may use.


H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 227)
OTHER_GPUS = (
    Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163),
    Gpu("NVIDIA L4", (8, 9), 58, 99),
    Gpu("NVIDIA B200", (10, 0), 148, 227),
)

# The rates and sizes are the H100's. They steer only XLA's choice of fusions.
_TARGET = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared_per_core} core_count: {gpu.multiprocessors}
  fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{ major: {gpu.capability[0]} minor: {gpu.capability[1]} }}
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "{gpu.name}"
"""

_COMPUTATION = re.compile(r"^(?:ENTRY )?(%[\w.\-]+) .*\{\n((?:.*\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([a-z][a-z\-]*)\((.*)", re.MULTILINE)
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|all-to-all|ragged-all-to-all|reduce-scatter"
    r"|collective-broadcast|collective-permute)(-start)?"
)
_CONTROL_FLOW = ("while", "conditional")
# Everything else is a launch, so that an instruction unknown here is never missed.
_FREE = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|after-all|add-dependency|opt-barrier"
    r"|call|while|conditional|async-\w+|[\w\-]+-done"
)
# Loads from global memory, which the PTX may address through a generic pointer.
_LOAD = re.compile(r"\bld(?!\.(?:shared|param|local|const))\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_DUMP_FLAGS = "MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS", "MOSAIC_GPU_DUMP_HOST_LLVM"

# What the compiler printed, by kernel hash. From JAX 0.12 a process compiles each kernel only once.
_REPORTS: dict[str, list[str]] = {}
_FIRST_TARGET: list[str] = []


@dataclasses.dataclass(frozen=True)
class Program:
    """What the compiler made of a function.

    Attributes:
      launches: Kernels, fusions, copies and collectives. One inside a loop counts once.
      loops: XLA loops and branches, which may run their launches many times or never.
      host_reads: Those of them whose predicate the host must wait for, at each turn.
      scratch: Bytes of temporary device memory.
      registers: The most that a thread of any Pallas kernel uses. None if `kernels` is empty.
      spills: Bytes that Pallas kernels spill, likewise.
      widest_load: Bytes in their widest load from global memory, likewise.
      collectives: Bytes in the result of each collective, on one device.
      seconds: How long it took to trace, lower and compile.
      hlo: The optimised program.
      kernels: For each distinct Pallas kernel, its PTX, the report of `ptxas` and its launch code.
        Empty if one of them was first compiled outside `describe`, and so printed nothing.
    """

    launches: int
    loops: int
    host_reads: int
    scratch: int
    registers: int | None
    spills: int | None
    widest_load: int | None
    collectives: tuple[int, ...]
    seconds: float
    hlo: str = dataclasses.field(repr=False)
    kernels: tuple[str, ...] = dataclasses.field(repr=False)


def unavailable() -> str | None:
    """Why nothing can be compiled for a GPU here, or None."""
    try:
        gpu_mesh()
    except (RuntimeError, NotImplementedError):
        return (
            "compiling for a GPU needs JAX's CUDA plugin: "
            f"pip install jax-cuda12-plugin=={jax.__version__} nvidia-cuda-nvcc-cu12"
        )
    return None


def gpu_mesh(gpu: Gpu = H100, *, explicit: bool = False, **axes: int) -> Mesh:
    """A mesh of absent GPUs, with the named axes, or of one."""
    axes = axes or {"x": 1}
    shared = gpu.shared_kib * 1024
    devices = topologies.get_topology_desc(
        gpu.name,
        "cuda",
        target_config=_TARGET.format(gpu=gpu, shared=shared, shared_per_core=shared + 1024),
        topology=f"1x1x{math.prod(axes.values())}",
    ).devices
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(axes)
    return jax.make_mesh(tuple(axes.values()), tuple(axes), types, devices=devices)


def describe(fn: Callable[..., Any], *args: Any, mesh: Mesh | None = None) -> Program:
    """Compiles `fn` for `mesh`, one H100 by default, on arguments of which only the types count.

    An argument keeps its sharding if that is on `mesh`, and is replicated otherwise.

    Raises:
      RuntimeError: If this process has compiled for another kind of GPU. Mosaic GPU keeps its first
        target for good.
    """
    mesh = gpu_mesh() if mesh is None else mesh
    device = mesh.devices.flat[0]
    if not _FIRST_TARGET:
        _FIRST_TARGET.append(device.device_kind)
    if device.device_kind not in _FIRST_TARGET:
        raise RuntimeError(
            f"this process has compiled for the {_FIRST_TARGET[0]}: "
            f"start another for the {device.device_kind}"
        )

    def abstract(x: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(x, "sharding", None)
        if not (isinstance(sharding, NamedSharding) and sharding.mesh == mesh):
            sharding = NamedSharding(mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    args, start = jax.tree.map(abstract, args), time.perf_counter()
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(fn).trace(*args)
        # Mosaic GPU reads the architecture from the default device, and else assumes the H100's.
        with jax.default_device(device), _kernel_dumps() as dumps:
            compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    return _read(compiled, dumps[0], time.perf_counter() - start)


@contextlib.contextmanager
def _kernel_dumps() -> Iterator[list[str]]:
    """Catches the reports on kernels, which native code prints to standard output."""
    added = [flag for flag in _DUMP_FLAGS if flag not in os.environ]
    os.environ.update(dict.fromkeys(added, "1"))
    sys.stdout.flush()
    saved = os.dup(1)
    dumps: list[str] = []
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 1)
        try:
            yield dumps
        finally:
            os.dup2(saved, 1)
            os.close(saved)
            for flag in added:
                del os.environ[flag]
        file.seek(0)
        dumps.append(file.read())


def _read(compiled: Any, dump: str, seconds: float) -> Program:
    hlo = compiled.as_text()
    # The bodies of fusions, reductions and comparators launch nothing of their own.
    inner = {
        name
        for _, op, rest in _INSTRUCTION.findall(hlo)
        if op != "call" and not op.startswith("async-")
        for name in re.findall(r"(?:calls=|to_apply=|called_computations=\{)(%[\w.\-]+)", rest)
    }
    outer = "".join(body for name, body in _COMPUTATION.findall(hlo) if name not in inner)
    ops = [op for _, op, _ in _INSTRUCTION.findall(outer)]
    loops = sum(op in _CONTROL_FLOW for op in ops)
    kernels = _reports(hlo, dump)
    text = "".join(kernels)
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", text)
    return Program(
        launches=sum(not _FREE.fullmatch(op) for op in ops),
        loops=loops,
        host_reads=loops - outer.count('"known_trip_count"'),
        scratch=compiled.memory_analysis().temp_size_in_bytes,
        registers=max(map(int, re.findall(r"Used (\d+) registers", text)), default=None),
        spills=sum(map(int, spills)) if spills else None,
        widest_load=max((int(n or 1) * int(b) // 8 for n, b in _LOAD.findall(text)), default=None),
        collectives=tuple(
            _result_bytes(shape, op)
            for shape, op, _ in _INSTRUCTION.findall(hlo)
            if _COLLECTIVE.fullmatch(op)
        ),
        seconds=seconds,
        hlo=hlo,
        kernels=kernels,
    )


def _reports(hlo: str, dump: str) -> tuple[str, ...]:
    """The reports on the kernels of `hlo`, from `dump` or from an earlier one."""
    printed = re.split(r"(?=// Generated by LLVM NVPTX)", dump)[1:]
    names = [re.findall(r"\.entry (\w+)_kernel\(", report)[0] for report in printed]
    found = []
    for digest, module in re.findall(r'kernel_hash = "(.*?)", module = (.*)', hlo):
        # A report names its kernel but not the hash, so kernels of one name are kept together.
        reports = _REPORTS.get(digest) or [
            report for name, report in zip(names, printed, strict=True) if name in module
        ]
        _REPORTS[digest] = reports
        found.append(reports)
    return tuple(dict.fromkeys(itertools.chain(*found))) if all(found) else ()


def _result_bytes(shape: str, op: str) -> int:
    sizes = [
        math.prod(map(int, re.findall(r"\d+", dims))) * int(bits or 8) // 8
        for bits, dims in re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    ]
    # These shapes list their operands, then their results.
    if op in ("all-gather-start", "collective-permute-start") or shape.startswith("(("):
        sizes = sizes[len(sizes) // 2 :]
    return sum(sizes)
