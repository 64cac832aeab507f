"""Inputs for a transformers model whose source is sound or an image."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mdha.errors import InputError

from .pretrained import IN_PYTHON, Pretrained

_SECONDS = 3


def example_features(pretrained: Pretrained) -> dict[str, Tensor]:
    """What the model's own processor makes of tones or blotches. Without one, noise in its config's shape."""
    from transformers import AutoFeatureExtractor, AutoImageProcessor

    name, repository, random = pretrained.module.main_input_name, pretrained.repository, np.random.default_rng(0)
    if repository is None or not repository.has("preprocessor_config.json", "processor_config.json"):
        shape = _shape(name, getattr(pretrained.module.config, "encoder", pretrained.module.config))
        return {name: torch.from_numpy(random.standard_normal((1, *shape), np.float32))}
    if name == "pixel_values":
        image = Image.fromarray(random.integers(256, size=(9, 13, 3), dtype=np.uint8))
        processor = repository.load("image processor", AutoImageProcessor, backend="pil")
        return {name: processor(image, return_tensors="pt")[name]}
    extractor = repository.load("feature extractor", AutoFeatureExtractor)
    times = np.arange(_SECONDS * extractor.sampling_rate) / extractor.sampling_rate
    sound = sum(
        np.sin(2 * np.pi * pitch * times * (1 + times / 4)) * np.sin(9 * times + pitch) for pitch in (120, 470, 1300)
    )
    with repository.reading("feature extractor"):
        return {
            name: extractor(np.asarray(sound) / 8, sampling_rate=extractor.sampling_rate, return_tensors="pt")[name]
        }


def _shape(name: str, config: Any) -> tuple[int, ...]:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    if name == "pixel_values" and hasattr(config, "image_size"):
        return config.num_channels, *np.broadcast_to(config.image_size, 2).tolist()
    raise InputError(f"nothing says what shape the model's {name} has; save its processor beside it, or {IN_PYTHON}")
