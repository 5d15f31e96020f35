"""Reads pictures, and cuts them into tiles as an Idefics3 checkpoint's processor does."""

import dataclasses
import math
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from jaxdecode.demo.errors import InputError, first_line
from jaxdecode.demo.table import Table

IMAGE_TOKEN = "<image>"
_BOUNDARY_TOKEN = "<fake_token_around_image>"
_OVERVIEW_TOKEN = "<global-img>"
_MAX_EDGE = 4096  # Pixels. The processor caps whatever size a checkpoint asks for.
# What undoes each EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, and with white behind any transparency."""
    try:
        with Image.open(path) as file:
            file.load()  # A TIFF turns itself upright here, and drops its tag.
            # Not `exif_transpose`: it rewrites the other tags, and fails on a malformed one.
            turn = _UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
            image = file.copy() if turn is None else file.transpose(turn)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white, not scale it.
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}.") from None


@dataclasses.dataclass(frozen=True)
class Tiler:
    """The settings of `preprocessor_config.json`."""

    longest_edge: int
    tile_size: int
    tokens_per_tile: int
    split: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_table(
        cls, table: Table, *, tile_size: int, tokens_per_tile: int, split: bool | None
    ) -> "Tiler":
        if table.table("max_image_size").integer("longest_edge") != tile_size:
            raise table.error(f"max_image_size must be the vision tower's size, {tile_size}.")
        return cls(
            longest_edge=table.table("size").integer("longest_edge", high=_MAX_EDGE),
            tile_size=tile_size,
            tokens_per_tile=tokens_per_tile,
            split=table.flag("do_image_splitting", True) if split is None else split,
            mean=tuple(table.get("image_mean", [0.5] * 3)),
            std=tuple(table.get("image_std", [0.5] * 3)),
        )

    def cut(self, image: Image.Image) -> tuple[str, list[np.ndarray]]:
        """The text that stands for `image` in a prompt, and its `[size, size, 3]` tiles in order.

        Each resize changes the pixels enough to change tokens, so none is merged with the next.
        """
        size = self.tile_size
        long, short = _fit(image, self.longest_edge)
        image = _resize(image, long, max(short + short % 2, 1))
        text, tiles = "", []
        placeholders = IMAGE_TOKEN * self.tokens_per_tile
        if self.split:
            long, short = _fit(image, math.ceil(long / size) * size)
            image = _resize(image, long, max(math.ceil(short / size), 1) * size)
        if self.split and long > size:
            for row in range(image.height // size):
                for col in range(image.width // size):
                    left, top = col * size, row * size
                    tiles.append(image.crop((left, top, left + size, top + size)))
                    text += f"{_BOUNDARY_TOKEN}<row_{row + 1}_col_{col + 1}>{placeholders}"
                text += "\n"
            text += "\n"
        tiles.append(_resize(image, size, size))
        text += f"{_BOUNDARY_TOKEN}{_OVERVIEW_TOKEN}{placeholders}{_BOUNDARY_TOKEN}"
        return text, [self._normalize(tile) for tile in tiles]

    def _normalize(self, tile: Image.Image) -> np.ndarray:
        return ((np.asarray(tile) / 255 - self.mean) / self.std).astype(np.float32)


def _fit(image: Image.Image, long: int) -> tuple[int, int]:
    """The long and short edges at the image's aspect ratio, rounded as the processor rounds."""
    aspect = image.width / image.height
    return long, int(long / aspect if aspect >= 1 else long * aspect)


def _resize(image: Image.Image, long: int, short: int) -> Image.Image:
    size = (long, short) if image.width >= image.height else (short, long)
    return image.resize(size, Image.Resampling.LANCZOS)
