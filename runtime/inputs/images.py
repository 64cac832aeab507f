"""Images as a vision model's input."""

import io
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from mdha.errors import InputError, brief

from ..bundle.image_settings import ImageSettings

MAX_PIXELS = 2**26
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
"""Some others decode as they are opened, or run a program."""


def read_image(image: Any, settings: ImageSettings) -> np.ndarray:
    """[1, channels, height, width], of a file, its bytes or a Pillow image: upright, resized, cut and normalised."""
    if not isinstance(image, str | os.PathLike | bytes | Image.Image):
        raise InputError(f"an image is a path, a file's bytes or a Pillow image, not a {type(image).__name__}")
    name = str(image) if isinstance(image, str | os.PathLike) else "the data"
    try:
        if isinstance(image, Image.Image):
            return prepared(_decoded(image, settings), settings)
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(image) if isinstance(image, bytes) else image, formats=_FORMATS) as file,
        ):
            return prepared(_decoded(file, settings), settings)
    except (_TooLargeError, Image.DecompressionBombError):
        raise InputError(f"{name} would decode or be resized to more than {MAX_PIXELS} pixels; scale it down") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else brief(error)
        raise InputError(f"cannot read {name} as an image ({cause}); use a PNG or JPEG file") from None


class _TooLargeError(Exception):
    pass


def _decoded(file: Image.Image, settings: ImageSettings) -> Image.Image:
    if max(width * height for width, height in (file.size, _resized(file.size, settings))) > MAX_PIXELS:
        raise _TooLargeError
    tags, image = dict(getattr(file, "tag_v2", {})), ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
        image = _in_eight_bits(image, file.format, tags)
    return image.convert("RGB" if settings.channels == 3 else "L")


def _resized(size: tuple[int, int], settings: ImageSettings) -> tuple[int, int]:
    """Both are (width, height)."""
    if not isinstance(edge := settings.resize or settings.shape[1:], int):
        return edge[1], edge[0]
    width, height = (int(edge * side / max(min(size), 1)) for side in size)
    return width, height


def prepared(image: Image.Image, settings: ImageSettings) -> np.ndarray:
    """Of an image that has the model's channels."""
    _, height, width = settings.shape
    image = image.resize(_resized(image.size, settings), Image.Resampling[settings.resample.upper()])
    left, top = (image.width - width) // 2, (image.height - height) // 2
    pixels = (
        np.asarray(image.crop((left, top, left + width, top + height)), np.float32).reshape(height, width, -1) / 255
    )
    pixels = (pixels[..., :: -1 if settings.bgr else 1] - settings.mean) / settings.std
    return pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")


def _in_eight_bits(image: Image.Image, format: str | None, tiff_tags: dict[int, Any]) -> Image.Image:
    """Pillow scales a deep PGM to 16 bits, in 32-bit integers, and leaves a TIFF's samples as they are."""
    if not image.mode.startswith("I;16") and (image.mode, format) != ("I", "PPM"):
        raise ValueError("its samples are signed or have 32 bits, so nothing says which value is white")
    (bits,) = tiff_tags.get(BITSPERSAMPLE, (16,))
    values = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    return Image.fromarray(~values if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else values)
