"""What a benchmark is made of: a call of the library, its inputs, its rivals and their targets."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, TypeVar

from jaxdecode.core.backend import Implementation

# The width that the speed targets are set for: the vocabulary of Qwen 2 and 3.
TARGET_VOCAB = 151936
# "No more than" and "about" in a target allow this factor, for timing noise.
NOISE = 1.2
# A CPU takes seconds to sort a larger batch, so a run would take too long.
_CPU_BATCH = 8

Inputs: TypeAlias = Callable[[], tuple[Any, ...]]
T = TypeVar("T")


class Choice(TypedDict):
    """The keyword that picks an op's implementation."""

    implementation: Implementation


@dataclasses.dataclass(frozen=True)
class Setup:
    """The sizes of a run, and the platform ("cpu", "gpu" or "tpu") whose targets apply."""

    platform: str
    vocab: int
    batches: tuple[int, ...]
    dtypes: tuple[str, ...]
    implementation: Implementation
    has_targets: bool

    @property
    def one_batch(self) -> int:
        """The batch for slow cases that have no target, and so run at one size."""
        return min(max(self.batches), _CPU_BATCH) if self.platform == "cpu" else max(self.batches)

    def target(self, *, cpu: T | None = None, gpu: T | None = None) -> T | None:
        """This platform's target, if the run is one that targets apply to."""
        return {"cpu": cpu, "gpu": gpu}.get(self.platform) if self.has_targets else None


@dataclasses.dataclass(frozen=True)
class Rival:
    """Something to time beside the library.

    Attributes:
        name: Its label in the report.
        fn: A function of the case's inputs.
        speedup: A target: the library is at least this many times faster.
        cost: A target: the library takes at most this many times as long.
        inputs: Its own inputs, where the rival is the library itself at a smaller size.
        peer: Whether `fn` takes PyTorch tensors, not JAX arrays.
        widened: Whether that peer gets the inputs in float32, converted before it is timed.
    """

    name: str
    fn: Callable[..., Any]
    speedup: float | None = None
    cost: float | None = None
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
        bandwidth: A target: it moves them at this share of the copy bandwidth.
        memory: A target: it needs at most this many times the memory of its first rival.
        warm: Whether its time is the fastest of many single calls on the same inputs.
        first_call: A target: tracing, compiling and one call take at most this many seconds.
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
    bandwidth: float | None = None
    memory: float | None = None
    warm: bool = False
    first_call: float | None = None
    keys: int = 0

    @property
    def name(self) -> str:
        return f"{self.op} {self.setting}".strip()
