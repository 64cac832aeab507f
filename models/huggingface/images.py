"""What a model's image processor does, found by trying it, as a bundle's image settings."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from mdha.errors import InputError

from .repository import Repository

Processor = Callable[[Image.Image], np.ndarray]
"""Gives [channels, height, width]."""
_PROBES = ((77, 50), (41, 90))


def image_processor(repository: Repository, channels: int) -> Processor | None:
    from transformers import AutoImageProcessor

    if not repository.has("preprocessor_config.json", "processor_config.json"):
        return None
    processor = repository.load("image processor", AutoImageProcessor, backend="pil")

    def process(image: Image.Image) -> np.ndarray:
        with repository.reading("image processor"):
            return np.asarray(processor(image.convert("RGB" if channels == 3 else "L"))["pixel_values"][0], np.float32)

    return process


def image_settings(repository: Repository, channels: int) -> dict[str, Any] | None:
    """The fields of `ImageSettings`. A processor that does more than resize, cut out and normalise is refused."""
    if (process := image_processor(repository, channels)) is None:
        return None
    random = np.random.default_rng(0)
    probes = [Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)) for size in _PROBES]
    probes = [image.convert("RGB" if channels == 3 else "L") for image in probes]
    first, second = results = list(map(process, probes))
    if first.shape != second.shape or len(first) != channels:
        raise _refused(repository, "gives images of different sizes (as with a shortest_edge and no crop)")
    (_, height, width), colours = first.shape, ("black", "white", "red")
    black, white, red = (
        process(Image.new("RGB", _PROBES[0], x))[:, height // 2, width // 2].astype(float) for x in colours
    )
    std, bgr = 1 / (white - black), bool(channels == 3 and red[0] == black[0])
    wanted = [((x.transpose(1, 2, 0) - black) * std * 255)[..., :: -1 if bgr else 1] for x in results]
    for resize in _resizes(height, width):
        for resample in Image.Resampling:
            ours = (_cut(image, resize, resample, height, width) for image in probes)
            if all(np.abs(a - b).max() < 0.1 for a, b in zip(ours, wanted, strict=True)):
                return {
                    "size": height,
                    "width": None if width == height else width,
                    "resize": None if resize == (height, width) else resize,
                    "bgr": bgr,
                    "channels": channels,
                    "mean": (-black * std).round(7).tolist(),
                    "std": std.round(7).tolist(),
                    "resample": resample.name.lower(),
                }
    raise _refused(repository, "does more than resize, cut out the centre and normalise")


def _resizes(height: int, width: int) -> Iterator[int | tuple[int, int]]:
    """The usual ones first."""
    for edge in dict.fromkeys([height, height * 8 // 7, *range(height, 3 * max(height, width) // 2 + 2)]):
        yield from ((edge, edge * width // height), edge)


def _cut(image: Image.Image, resize: int | tuple[int, int], resample: int, height: int, width: int) -> np.ndarray:
    across, down = (
        (int(resize * side / min(image.size)) for side in image.size) if isinstance(resize, int) else resize[::-1]
    )
    left, top = (across - width) // 2, (down - height) // 2
    return np.atleast_3d(
        np.asarray(image.resize((across, down), resample).crop((left, top, left + width, top + height)))
    )


def _refused(repository: Repository, what: str) -> InputError:
    return InputError(
        f"the image processor of {repository} {what}; "
        "move its preprocessor_config.json away, and prepare the pixels yourself"
    )


def image_fields(repository: Repository, size: int, channels: int) -> dict[str, Any]:
    """For a `VisionConfig`, whose defaults are those of ViT's processor. It only resizes to a square and normalises."""
    if (found := image_settings(repository, channels)) is None:
        return {}
    if found["size"] != size or any(found[name] for name in ("width", "resize", "bgr")):
        raise InputError(
            f"the image processor of {repository} does more than resize to {size} by {size} and normalise, which is "
            "all that mdha's own class does; export the folder itself"
        )
    return {"image_mean": found["mean"], "image_std": found["std"], "resample": found["resample"]}
