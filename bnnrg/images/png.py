"""Reading PNG cutouts."""

from pathlib import Path

import numpy as np
from PIL import Image

from bnnrg.errors import InputError

MAX_IMAGE_SIZE = 8192
"""Maximum side, in pixels, of an image that is read into memory in full."""


def read_png(path: Path) -> np.ndarray:
    """Return the pixels of a PNG file, with shape (y, x) for greyscale and otherwise (y, x, 3)."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if max(image.size) > MAX_IMAGE_SIZE:
                raise InputError(f"the image side must be at most {MAX_IMAGE_SIZE}, not {max(image.size)}")
            return np.asarray(image if image.mode in ("L", "I", "I;16") else image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"corrupt or truncated PNG file: {error}") from error
