"""Decides which backend a call runs on, from `implementation` and the target device."""

import os
import re
from typing import Literal, TypeAlias, cast, get_args

import jax

from jaxdecode.core.checks import Checks
from jaxdecode.native import library

Implementation: TypeAlias = Literal["auto", "xla", "native", "pallas", "interpret"]
IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation)

_OVERRIDE = "JAXDECODE_IMPLEMENTATION"
_OLDEST_JAX = (0, 11, 2)
# The architectures that the tests compile for, each with the first JAX that lowers for it.
_ARCHITECTURES = {
    r"G?H(20|100|200|800)": _OLDEST_JAX,  # 9.0
    r"A(30|100|800)": (0, 12, 1),  # 8.0
    r"L(4|20|40S?)": (0, 12, 1),  # 8.9
    r"G?B(100|200)": (0, 12, 1),  # 10.0
}


def choose(op: str, implementation: str, operand: jax.Array, limit: str | None) -> Implementation:
    """Resolves `implementation`. It stays `"auto"` only where the kernel suits the target.

    Args:
      op: The op's name, for errors.
      implementation: What the caller asked for.
      operand: Any operand, whose mesh may name the target.
      limit: Why the kernel does not cover this call, if it does not.
    """
    check = Checks(op)
    check.choice("implementation", implementation, IMPLEMENTATIONS)
    if implementation == "auto":
        implementation = check.choice(_OVERRIDE, os.getenv(_OVERRIDE) or "auto", IMPLEMENTATIONS)
    if implementation == "xla":
        return "xla"

    kind = target(operand)
    if implementation == "native" or (implementation == "auto" and kind == "cpu"):
        chosen: Implementation = "native"
        obstacle = library.MISSING if kind == "cpu" else f"the target device is {kind!r}, not a CPU"
    else:
        chosen = cast(Implementation, implementation)
        obstacle = _jax_obstacle(_OLDEST_JAX, "the kernels need") or limit
        if implementation != "interpret":
            obstacle = obstacle or _device_obstacle(kind)
    if obstacle and implementation != "auto":
        raise ValueError(
            f"{op}: implementation={implementation!r} cannot run, because {obstacle}. "
            "Use implementation='auto' or 'xla'."
        )
    return "xla" if obstacle else chosen


def path_taken(implementation: str) -> str:
    """What `implementation` runs on the default device, for a call within the kernels' limits."""
    chosen = choose("jaxdecode", implementation, jax.numpy.zeros(()), None)
    return "pallas" if chosen == "auto" else chosen


def target(operand: jax.Array) -> str:
    """The kind of device being compiled for, which need not be present."""
    for mesh in (jax.sharding.get_abstract_mesh(), jax.typeof(operand).sharding.mesh):
        if mesh.abstract_device is not None:
            return mesh.abstract_device.device_kind
    device = jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device.device_kind


def _device_obstacle(kind: str) -> str | None:
    for pattern, version in _ARCHITECTURES.items():
        if re.match(rf"NVIDIA {pattern}\b", kind):
            return _jax_obstacle(version, f"on {kind} the kernels need")
    return (
        f"the target device is {kind!r}, and the kernels need an NVIDIA GPU such as the H100 "
        "(implementation='interpret' runs them on a CPU)"
    )


def _jax_obstacle(version: tuple[int, ...], subject: str) -> str | None:
    if jax.__version_info__ >= version:
        return None
    return f"{subject} JAX {'.'.join(map(str, version))} or newer, and this is {jax.__version__}"
