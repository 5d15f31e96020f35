"""Resolves `implementation`, once for each public call, into the backend that serves it."""

import dataclasses
import enum
import functools
import os
import re
import warnings
from typing import Literal, TypeAlias, get_args

import jax

from jaxdecode.core.checks import Checks
from jaxdecode.native import library
from jaxdecode.sampling.split import WHOLE, AxisName, VocabularySplit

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


class Path(enum.StrEnum):
    XLA = "xla"
    NATIVE = "native"
    PALLAS = "pallas"
    INTERPRET = "interpret"


@dataclasses.dataclass(frozen=True)
class Backend:
    """Where a call runs. It is a static argument of every op that the call makes.

    Attributes:
      path: The code that runs.
      required: Whether the caller named that path, so that falling back on XLA is an error.
      vocabulary: How the logits' last axis is split over devices.
      caller: The public function, for errors.
    """

    path: Path
    required: bool = True
    vocabulary: VocabularySplit = WHOLE
    caller: str = dataclasses.field(default="jaxdecode", compare=False)

    @classmethod
    def resolve(
        cls,
        check: Checks,
        implementation: str,
        operand: jax.Array | None = None,
        axis_name: AxisName = None,
    ) -> "Backend":
        """For the device that `operand`'s mesh names, or else for the default one."""
        asked = check.choice("implementation", implementation, IMPLEMENTATIONS)
        if asked == "auto":
            asked = check.choice(_OVERRIDE, os.getenv(_OVERRIDE) or "auto", IMPLEMENTATIONS)
        kind = target(operand)
        best = Path.NATIVE if kind == "cpu" else Path.PALLAS
        if asked == "auto" and kind == "cpu" and library.MISSING:
            _warn_once()
        path = best if asked == "auto" else Path(asked)
        backend = cls(path, asked != "auto", VocabularySplit(axis_name), check.op)
        return backend._unless(_obstacle(path, kind))

    @property
    def runs_kernels(self) -> bool:
        return self.path in (Path.PALLAS, Path.INTERPRET)

    @property
    def local(self) -> "Backend":
        """For work on one shard of the vocabulary alone."""
        return dataclasses.replace(self, vocabulary=WHOLE)

    def within(self, limit: str | None) -> "Backend":
        """For a call that may be past the kernels' limits. `limit` says why, if it is."""
        return self._unless(limit if self.runs_kernels else None)

    def _unless(self, obstacle: str | None) -> "Backend":
        if obstacle and self.required:
            raise ValueError(
                f"{self.caller}: implementation='{self.path}' cannot run, because {obstacle}. "
                "Use implementation='auto' or 'xla'."
            )
        return dataclasses.replace(self, path=Path.XLA, required=True) if obstacle else self


def target(operand: jax.Array | None) -> str:
    """The kind of device being compiled for, which need not be present."""
    own = [] if operand is None else [jax.typeof(operand).sharding.mesh]
    for mesh in (jax.sharding.get_abstract_mesh(), *own):
        if mesh.abstract_device is not None:
            return mesh.abstract_device.device_kind
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device.device_kind


@functools.cache
def _warn_once() -> None:
    # A machine with an accelerator uses its CPU only for chores, and Windows cannot build the call.
    if jax.default_backend() == "cpu" and os.name == "posix":
        warnings.warn(
            f"jaxdecode is running without its C++ sampler, so sampling is about ten times as "
            f"slow: {library.MISSING}. To silence this warning, set {_OVERRIDE}=xla.",
            RuntimeWarning,
            stacklevel=4,
        )


def _obstacle(path: Path, kind: str) -> str | None:
    """Why `path` cannot run on a kind of device, if it cannot."""
    if path is Path.XLA:
        return None
    if path is Path.NATIVE:
        return library.MISSING if kind == "cpu" else f"the target device is {kind!r}, not a CPU"
    if (old := _too_old(_OLDEST_JAX, "the kernels need")) or path is Path.INTERPRET:
        return old
    for pattern, version in _ARCHITECTURES.items():
        if re.match(rf"NVIDIA {pattern}\b", kind):
            return _too_old(version, f"on {kind} the kernels need")
    return (
        f"the target device is {kind!r}, and the kernels need an NVIDIA GPU such as the H100 "
        "(implementation='interpret' runs them on a CPU)"
    )


def _too_old(version: tuple[int, ...], subject: str) -> str | None:
    if jax.__version_info__ >= version:
        return None
    return f"{subject} JAX {'.'.join(map(str, version))} or newer, and this is {jax.__version__}"
