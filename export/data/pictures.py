"""Images for the gate and for calibration."""

import io

import numpy as np
from PIL import Image

_SIZES = ((320, 240), (97, 211), (64, 64), (501, 333))


def picture_file(seed: int) -> bytes:
    """Blotches at several scales, in one of several sizes and formats."""
    random, size = np.random.default_rng(seed), _SIZES[seed % len(_SIZES)]
    layers = [
        Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)).resize(size) for n in (2, 5, 11, 37)
    ]
    mixed = Image.fromarray((2 * np.mean(np.array(layers), 0) - 128).clip(0, 255).astype(np.uint8))
    mixed.save(file := io.BytesIO(), "JPEG" if seed % 2 else "PNG")
    return file.getvalue()
