"""Reads a checkpoint's tensors one at a time, so that loading holds no second copy of the model."""

from collections import UserDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from jaxdecode.demo.errors import InputError, explained
from jaxdecode.demo.models.layers import Shapes, Weights

_FLOAT_DTYPES = ("F32", "BF16", "F16")


class _Tensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class WeightFiles:
    """The headers of some safetensors files. `source` names their checkpoint in errors."""

    def __init__(self, source: str, paths: Iterable[Path]) -> None:
        self._source = source
        self._tensors: dict[str, _Tensor] = {}
        for path in paths:
            if not path.is_file():
                raise InputError(f"{source}: the checkpoint has no {path.name}.")
            with (
                explained(f"{source}: cannot read {path.name}"),
                safetensors.safe_open(path, "numpy") as file,
            ):
                for name in file.keys():  # noqa: SIM118 (It is no mapping.)
                    view = file.get_slice(name)
                    self._tensors[name] = _Tensor(
                        path, name, (*view.get_shape(),), view.get_dtype()
                    )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def select(
        self, shapes: Shapes, prefix: str = "model.", twins: Mapping[str, str] | None = None
    ) -> Weights:
        """The named weights, if each has its shape.

        The files say `prefix` for "model.". Those that were saved from a network with no head
        leave out its first word. A weight that is missing may be stored as its twin.
        """
        chosen = {}
        for name, shape in shapes.items():
            usual = name.replace("model.", prefix, 1)
            names = usual, usual.removeprefix("model."), (twins or {}).get(name)
            if (stored := next((n for n in names if n in self._tensors), None)) is None:
                raise InputError(
                    f"{self._source}: config.json calls for {usual}, which is missing."
                )
            tensor = chosen[name] = self._tensors[stored]
            if tensor.shape != shape or tensor.dtype not in _FLOAT_DTYPES:
                raise InputError(
                    f"{self._source}: {stored} is {tensor.dtype}{list(tensor.shape)}, "
                    f"but config.json calls for floats of shape {list(shape)}."
                )
        return _LazyWeights(chosen)


class _LazyWeights(UserDict[str, Any]):
    """Holds a `_Tensor` for each name, and reads it when asked."""

    def __getitem__(self, name: str) -> np.ndarray:
        tensor = self.data[name]
        # An open file would keep every page that has been read in memory.
        with safetensors.safe_open(tensor.path, "numpy") as file:
            return file.get_tensor(tensor.name)
