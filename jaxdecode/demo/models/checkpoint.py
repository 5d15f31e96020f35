"""Finds a checkpoint on the Hugging Face Hub or on disk, and has transformers read its settings."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import numpy as np
import transformers

from jaxdecode.demo.errors import InputError, explained
from jaxdecode.demo.models import architectures
from jaxdecode.demo.models.layers import Weights
from jaxdecode.demo.models.llama import EMBEDDING, HEAD
from jaxdecode.demo.models.weights import WeightFiles
from jaxdecode.demo.table import Natural, Table, TokenIds

# Repositories also hold gigabytes of ONNX exports, so files are fetched by name.
_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
]
_INDEX_FILE = "model.safetensors.index.json"
_ONLY_FILE = "model.safetensors"


class Checkpoint:
    """A supported checkpoint. Its weights are not fetched until they are asked for."""

    def __init__(self, source: str | Path) -> None:
        self.source = source
        self.folder = self._fetch(_SETTINGS_FILES)
        self.require("config.json")
        with explained(f"{source}: cannot read config.json"):
            entries, _ = transformers.PreTrainedConfig.get_config_dict(self.folder)
            written = Table.of_file(entries, f"{source}: config.json")
            architectures.check_before_parsing(written)
            self.config = transformers.AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )
        self.llama, self.tower = architectures.networks(Table(self.config.to_dict(), written.where))
        self.generation = self._read_generation_config(written)
        # Not the parsed config, which would make an EOS of its default id.
        text = written.table("text_config") if self.tower else written
        owner = self.generation if "eos_token_id" in self.generation else text
        several = isinstance(owner.entries.get("eos_token_id", []), list)
        found = owner.get("eos_token_id", TokenIds if several else Natural, ())
        self.eos_ids: tuple[int, ...] = found if several else (found,)

    def require(self, name: str) -> None:
        if not (self.folder / name).is_file():
            raise InputError(f"{self.source}: the checkpoint has no {name}.")

    def language_weights(self) -> Weights:
        """A stored head counts even where the config ties it, as it does in transformers."""
        files, prefix = self.files, "model.text_model." if self.tower else "model."
        shapes = self.llama.weight_shapes()
        twins = {EMBEDDING: HEAD} if self.llama.tie_word_embeddings else {}
        weights = files.select(shapes, prefix, twins)
        if HEAD in files and HEAD not in shapes:
            untied = files.select(shapes | {HEAD: shapes[EMBEDDING]}, prefix, twins)
            if not np.array_equal(untied[HEAD], untied[EMBEDDING]):  # A copy would waste memory.
                return untied
        return weights

    def _read_generation_config(self, config: Table) -> Table:
        """Unchecked, since a config needs only its EOS ids. Old checkpoints use `config.json`."""
        name = "generation_config.json"
        if not (self.folder / name).exists():
            known = transformers.GenerationConfig().to_dict()
            entries = {key: value for key, value in config.entries.items() if key in known}
            return Table(entries | {"_from_model_config": True}, config.where)
        with explained(f"{self.source}: cannot read {name}"):
            entries = json.loads((self.folder / name).read_bytes())
        return Table.of_file(entries, f"{self.source}: {name}")

    @functools.cached_property
    def files(self) -> WeightFiles:
        folder, names = self._fetch([_ONLY_FILE, _INDEX_FILE]), [_ONLY_FILE]
        if not (folder / _ONLY_FILE).exists() and (folder / _INDEX_FILE).exists():
            with explained(f"{self.source}: cannot read {_INDEX_FILE}"):
                shards = json.loads((folder / _INDEX_FILE).read_bytes())["weight_map"]
                names = sorted(set(map(str, shards.values())))
            folder = self._fetch(names)
        return WeightFiles(str(self.source), [folder / name for name in names])

    def _fetch(self, patterns: Iterable[str]) -> Path:
        if isinstance(self.source, Path):
            return self.source
        huggingface_hub.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            huggingface_hub.utils.disable_progress_bars()
        problem = f"cannot download the model {self.source!r}"
        advice = "check the name and the network, or give a local folder"
        with explained(f"{problem}; {advice}"), _vanishing_bars() as bar:
            try:
                found = huggingface_hub.snapshot_download(
                    self.source, allow_patterns=[*patterns], tqdm_class=bar
                )
            except OSError as error:
                # The hub hides a private or gated model as well as a missing one, and reports some
                # refusals as the cause of a cache miss.
                response = getattr(error, "response", getattr(error.__cause__, "response", None))
                if getattr(response, "status_code", None) not in (401, 403, 404):
                    raise
                raise InputError(
                    f"{problem}: it does not exist, or is gated or private. Check the name, accept "
                    "its terms on the Hub, and log in with `hf auth login` or by setting HF_TOKEN."
                ) from None
        return Path(found)


@contextlib.contextmanager
def _vanishing_bars() -> Iterator[type[huggingface_hub.utils.tqdm]]:
    """The hub leaves its bars on the screen, even the empty ones of a model that it already has."""
    with contextlib.ExitStack() as bars:

        class Bar(huggingface_hub.utils.tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"leave": False})
                bars.callback(self.close)

        yield Bar
