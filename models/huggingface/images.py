"""A model's image processor as the image fields of a `VisionConfig`."""

from typing import Any

import numpy as np
from PIL import Image

from mdha.errors import InputError

from .repository import Repository


def image_fields(repository: Repository, size: int, channels: int) -> dict[str, Any]:
    """We resize to a square and normalise. A processor that does anything else is refused."""
    from transformers import AutoImageProcessor

    if not repository.has("preprocessor_config.json", "processor_config.json"):
        return {}  # Our defaults are those of ViT's processor.
    processor = repository.load("image processor", AutoImageProcessor, backend="pil")
    name = type(processor).__name__.removesuffix("Pil")

    def setting(field: str) -> Any:
        return getattr(processor, field, None)

    for step, field in (("do_center_crop", "crop_size"), ("do_resize", "size"), ("do_pad", "pad_size")):
        given = {key: value for key, value in dict(setting(field) or {}).items() if value is not None}
        square = {"height": size, "width": size}
        resized = step != "do_center_crop" or (setting("do_resize") and dict(setting("size")) == square)
        if setting(step) and not (resized and given in (square, {})):
            raise InputError(
                f"the image processor of {repository} has {step} with {field} {given}, but mdha only resizes to "
                f"{size} by {size}; export the module with example_inputs, and prepare the images yourself"
            )

    with repository.reading("image processor"):
        # Ours divides by 255, so another factor moves into the mean and the deviation.
        scale = 255 * (setting("rescale_factor") if setting("do_rescale") else 1)
        moments = (setting("image_mean"), setting("image_std")) if setting("do_normalize") else (0, 1)
        mean, std = (np.atleast_1d(values) / scale for values in moments)
        resample = Image.Resampling(2 if setting("resample") is None else setting("resample"))

        shape = (size + 13, size + 6) if setting("do_resize") else (size, size)
        noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        probe = Image.fromarray(noise).convert("RGB" if channels == 3 else "L")
        theirs = np.asarray(processor(probe)["pixel_values"][0]).transpose(1, 2, 0)
        ours = (np.asarray(probe.resize((size, size), resample)).reshape(size, size, -1) / 255 - mean) / std
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, atol=1e-4):
        raise InputError(
            f"{name} of {repository} does more than resize and normalise; export the module with example_inputs, "
            "and prepare the images yourself"
        )
    return {"image_mean": mean.tolist(), "image_std": std.tolist(), "resample": resample.name.lower()}
