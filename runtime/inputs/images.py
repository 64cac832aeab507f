"""An image file as a vision model's input."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mdha.errors import InputError, brief

from ..bundle.image_settings import ImageSettings


def read_image(path: Path, settings: ImageSettings) -> np.ndarray:
    """[1, channels, size, size]: upright, resized and normalised as the model's config says."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning), Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB" if settings.channels == 3 else "L")
    except (OSError, ValueError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"cannot read {path} as an image ({brief(error)}); use a PNG or JPEG file") from None
    size = settings.size
    image = image.resize((size, size), Image.Resampling[settings.resample.upper()])
    pixels = np.asarray(image, np.float32).reshape(size, size, -1) / 255
    pixels = (pixels - settings.mean) / settings.std
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)
