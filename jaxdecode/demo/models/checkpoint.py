"""Finds a checkpoint on the Hugging Face Hub or on disk, and reads its files."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors

from jaxdecode.demo.errors import InputError, first_line
from jaxdecode.demo.models.layers import Shapes, Weights
from jaxdecode.demo.models.llama import Llama
from jaxdecode.demo.models.vision import VisionTower
from jaxdecode.demo.table import Table

# Repositories also hold gigabytes of ONNX exports, so files are fetched by name.
_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
]
_INDEX_FILE = "model.safetensors.index.json"
_WEIGHT_FILES = ["model.safetensors", "model-*-of-*.safetensors", _INDEX_FILE]
_FLOAT_DTYPES = ("F32", "BF16", "F16")

# Settings that change what a model computes, each with the only value that is implemented.
_LLAMA_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_interleaved": False,
    "quantization_config": None,
}
_ROPE_SETTINGS = {"rope_type": "default", "partial_rotary_factor": 1.0}
_VISION_SETTINGS = {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3}
_PROCESSOR_SETTINGS = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "resample": 1,  # Lanczos
}


class Checkpoint:
    """A supported checkpoint. Its weights are not fetched until they are asked for."""

    def __init__(self, source: str | Path) -> None:
        self.source = source
        self.folder = self._fetch(_SETTINGS_FILES)
        config = self.settings("config.json", required=True)
        kind = config.string("model_type")
        if kind not in ("llama", "idefics3"):
            raise InputError(
                f"{source}: the architecture {kind!r} is unsupported; the demo runs 'llama' "
                "(such as SmolLM2) and 'idefics3' (such as SmolVLM)."
            )
        text = config if kind == "llama" else config.table("text_config")
        _require(text, _LLAMA_SETTINGS)
        _require(text.table("rope_parameters", {}), _ROPE_SETTINGS)
        self.llama = Llama.from_table(text)

        self.tower: VisionTower | None = None
        self.image_token_id = -1
        if kind == "idefics3":
            _require(config.table("vision_config"), _VISION_SETTINGS)
            self.tower = VisionTower.from_table(config, self.llama.hidden_size)
            self.image_token_id = config.integer("image_token_id", low=0)

        generation = self.settings("generation_config.json")
        owner = generation if "eos_token_id" in generation else text
        if isinstance(owner.get("eos_token_id", []), list):
            self.eos_ids = owner.token_ids("eos_token_id")
        else:
            self.eos_ids = (owner.integer("eos_token_id", low=0),)

    def text(self, name: str, *, required: bool = False) -> str | None:
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except FileNotFoundError:
            if required:
                raise InputError(f"{self.source}: the checkpoint has no {name}.") from None
            return None
        except (OSError, UnicodeError) as error:
            raise InputError(f"{self.source}: cannot read {name}: {first_line(error)}.") from None

    def settings(self, name: str, *, required: bool = False) -> Table:
        """A JSON file's entries; none, if it is absent."""
        text = self.text(name, required=required)
        try:
            entries = {} if text is None else json.loads(text)
        except ValueError as error:
            raise InputError(f"{self.source}: {name} is not JSON: {error}.") from None
        if not isinstance(entries, dict):
            raise InputError(f"{self.source}: {name} is not a JSON object.")
        return Table(entries, f"{self.source}: {name}")

    def image_settings(self) -> Table:
        settings = self.settings("processor_config.json").table("image_processor", {})
        if not settings.entries:  # Before transformers 5, they had a file of their own.
            settings = self.settings("preprocessor_config.json", required=True)
        _require(settings, _PROCESSOR_SETTINGS)
        return settings

    def weights(self, shapes: Shapes) -> Weights:
        """The named weights, once each is known to have its shape."""
        folder = self._fetch(_WEIGHT_FILES)
        files = self.settings(_INDEX_FILE).table("weight_map", {})
        weights = {}
        for name, shape in shapes.items():
            stored = name
            if self.tower and name.startswith(("model.embed_tokens", "model.layers", "model.norm")):
                stored = name.replace("model.", "model.text_model.", 1)
            path = folder / files.string(stored, "model.safetensors")
            weights[name] = self._read_tensor(path, stored, shape)
        return weights

    def _read_tensor(self, path: Path, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not path.is_file():
            raise InputError(f"{self.source}: the checkpoint has no {path.name}.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                stored = file.get_slice(name)
                if tuple(stored.get_shape()) != shape or stored.get_dtype() not in _FLOAT_DTYPES:
                    raise InputError(
                        f"{self.source}: {name} is {stored.get_dtype()}{stored.get_shape()}, "
                        f"but config.json calls for floats of shape {list(shape)}."
                    )
                return file.get_tensor(name)
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"{self.source}: cannot read {path.name}: {first_line(error)}."
            ) from None

    def _fetch(self, patterns: list[str]) -> Path:
        if isinstance(self.source, Path):
            return self.source
        huggingface_hub.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            huggingface_hub.utils.disable_progress_bars()
        try:
            return Path(huggingface_hub.snapshot_download(self.source, allow_patterns=patterns))
        except Exception as error:  # The hub's errors share no base class with its HTTP client's.
            raise InputError(
                f"cannot download the model {self.source!r}; check the name and the network, or "
                f"give a local folder ({first_line(error)})."
            ) from None


def _require(table: Table, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if key in table and table.get(key) != value:
            raise table.wrong(key, f"{json.dumps(value)}, the only value that the demo supports")
