"""An image file as a vision model's input."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from mdha.errors import InputError, brief

from ..bundle.image_settings import ImageSettings


def read_image(path: Path, settings: ImageSettings) -> np.ndarray:
    """[1, channels, size, size]: upright, resized and normalised as the model's config says."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning), Image.open(path) as file:
            tags = dict(getattr(file, "tag_v2", {}))
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
                image = _in_eight_bits(image, file.format, tags)
            image = image.convert("RGB" if settings.channels == 3 else "L")
    except (OSError, ValueError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"cannot read {path} as an image ({brief(error)}); use a PNG or JPEG file") from None
    size = settings.size
    image = image.resize((size, size), Image.Resampling[settings.resample.upper()])
    pixels = np.asarray(image, np.float32).reshape(size, size, -1) / 255
    pixels = (pixels - settings.mean) / settings.std
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def _in_eight_bits(image: Image.Image, format: str | None, tiff_tags: dict[int, Any]) -> Image.Image:
    """Pillow scales a deep PGM to 16 bits, in 32-bit integers, and leaves a TIFF's samples as they are."""
    if not image.mode.startswith("I;16") and (image.mode, format) != ("I", "PPM"):
        raise ValueError("its samples are signed or have 32 bits, so nothing says which value is white")
    (bits,) = tiff_tags.get(BITSPERSAMPLE, (16,))
    values = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    return Image.fromarray(~values if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else values)
