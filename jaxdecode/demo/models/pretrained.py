"""A checkpoint together with its tokenizer, image processor and vision tower."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxdecode.demo.errors import InputError
from jaxdecode.demo.models.checkpoint import Checkpoint
from jaxdecode.demo.models.images import IMAGE_TOKEN, Tiler, read_image
from jaxdecode.demo.models.layers import Params
from jaxdecode.demo.models.text import Tokenizer


class Pretrained:
    def __init__(self, source: str | Path, *, split_images: bool | None) -> None:
        self.checkpoint = Checkpoint(source)
        self.tokenizer = Tokenizer(self.checkpoint)
        self._tower_params: Params | None = None
        self._tiler: Tiler | None = None
        if tower := self.checkpoint.tower:
            self._tiler = Tiler.from_table(
                self.checkpoint.image_settings(),
                tile_size=tower.image_size,
                tokens_per_tile=tower.tokens_per_tile,
                split=split_images,
            )

    def cut_images(self, paths: Sequence[Path]) -> tuple[list[str], list[np.ndarray]]:
        """The text that stands for each image, and the tiles of them all."""
        texts, tiles = [], []
        for path in paths:
            if not self._tiler:
                raise InputError(f"{self.checkpoint.source} reads only text; remove images.")
            text, image_tiles = self._tiler.cut(read_image(path))
            texts.append(text)
            tiles += image_tiles
        return texts, tiles

    def encode(self, prompt: str, image_texts: Sequence[str], *, chat: bool) -> list[int]:
        """The token ids of a prompt that follows some images."""
        if self._tiler and IMAGE_TOKEN in prompt:
            raise InputError(f"remove {IMAGE_TOKEN} from the prompt; images come before its text.")
        if not chat:
            return self.tokenizer.encode("".join(image_texts) + prompt, templated=False)
        text = self.tokenizer.apply_chat_template(prompt, len(image_texts))
        first, *rest = text.split(IMAGE_TOKEN, len(image_texts))
        text = first + "".join(
            image + after for image, after in zip(image_texts, rest, strict=False)
        )
        return self.tokenizer.encode(text, templated=True)

    def encode_tile(self, tile: np.ndarray, dtype: str) -> jax.Array:
        """The tile's rows of embeddings. The tower's weights are loaded on first use."""
        tower = self.checkpoint.tower
        assert tower  # `cut_images` gives no tile without one.
        if self._tower_params is None:
            self._tower_params = tower.params(self.checkpoint.weights(tower.weight_shapes()), dtype)
        return tower.encode(self._tower_params, tile)
