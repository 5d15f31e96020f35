"""Reads pictures."""

import numpy as np
from PIL import ExifTags, Image

from jaxdecode.demo.errors import InputError, first_line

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


def read_image(path: str) -> Image.Image:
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
