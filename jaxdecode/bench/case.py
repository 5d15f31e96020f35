"""What a benchmark is made of: a call of the library, its inputs and its rivals."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from jaxdecode.core.backend import Implementation

USUAL_VOCAB = 151936  # That of Qwen 2 and 3.
DTYPES = ("float32", "bfloat16", "float16")

Inputs: TypeAlias = Callable[[], tuple[Any, ...]]


class Choice(TypedDict):
    """The keyword that picks an op's implementation."""

    implementation: Implementation


@dataclasses.dataclass(frozen=True)
class Setup:
    """The sizes of a run, and its platform: "cpu", "gpu" or "tpu"."""

    platform: str
    vocab: int
    batches: tuple[int, ...]
    dtypes: tuple[str, ...]
    implementation: Implementation


@dataclasses.dataclass(frozen=True)
class Rival:
    """Something to time beside the library.

    Attributes:
        name: Its label in the report.
        fn: A function of the case's inputs.
        inputs: Its own inputs, where the rival is the library itself at a smaller size.
        peer: Whether `fn` takes PyTorch tensors, not JAX arrays.
        widened: Whether that peer gets the inputs in float32, converted before it is timed.
    """

    name: str
    fn: Callable[..., Any]
    inputs: Inputs | None = None
    peer: bool = False
    widened: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of the library at one size.

    Attributes:
        op: The function that is timed.
        setting: What sets this case apart from the op's others, besides batch and dtype.
        batch: The number of rows or requests.
        dtype: The dtype of the largest input.
        fn: The call, as a function of the inputs.
        inputs: Makers of inputs, by name. The first is the typical one.
        rivals: What it is compared with.
        bytes_moved: The least that the op must read and write, if memory bounds it.
        memory: Whether to compare its memory with that of its first rival.
        warm: Whether its time is the fastest of many single calls on the same inputs.
        eager: Whether `fn` is called as it is, and not under `jit`. Its rivals are jitted.
        on_host: Whether `fn` and its rivals are loops in Python, with a state of their own. None
            of them can be traced, and their time is the wall's on any device.
        first_call: Whether to time a call that must trace and compile too.
        keys: For a call whose time depends on its first argument, a random key: how many keys to
            time, one by one. Such a case has one kind of input, and no rivals.
    """

    op: str
    setting: str
    batch: int
    dtype: str
    fn: Callable[..., Any]
    inputs: Mapping[str, Inputs]
    rivals: Sequence[Rival]
    bytes_moved: int | None = None
    memory: bool = False
    warm: bool = False
    eager: bool = False
    on_host: bool = False
    first_call: bool = False
    keys: int = 0

    @property
    def where(self) -> tuple[str, str, int, str]:
        return self.op, self.setting, self.batch, self.dtype

    @property
    def name(self) -> str:
        return f"{self.op} {self.setting}".strip()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
