"""A transformers model of images as a task of the pipeline: a stateless module, gated from image files on."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from mdha.errors import InputError
from mdha.models.huggingface import Pretrained
from mdha.models.huggingface.images import image_processor, image_settings
from mdha.models.huggingface.pretrained import IN_PYTHON
from mdha.models.huggingface.sentences import activation_of
from mdha.runtime.bundle.image_settings import ImageSettings
from mdha.runtime.bundle.manifest import HeadSettings, Manifest, Reference
from mdha.runtime.inputs.images import read_image
from mdha.runtime.parity.cases import Case, Results
from mdha.runtime.parity.recorder import Recorder

from ..data.pictures import picture_file
from .module import ModuleTask

_USUAL_SIDE = 224


class _ImageModel(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._class_token = model, any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """A backbone gives its own pooled result, or else its class token's, or the mean."""
        result = self.model(pixel_values=pixels, return_dict=True)
        if "logits" in result:
            return {"scores": result["logits"]}
        for name in ("image_embeds", "pooler_output", "cls_token_value"):
            if name in result:
                return {"embedding": result[name].flatten(1)}
        x = result["feature_maps"][-1] if "feature_maps" in result else result[0]
        return {"embedding": x.flatten(2).mean(2) if x.dim() > 3 else x[:, 0] if self._class_token else x.mean(1)}


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


class HubImageTask(ModuleTask):
    kind = "vision"

    def __init__(self, pretrained: Pretrained, max_batch: int) -> None:
        model, repository = pretrained.module, pretrained.repository
        if model.main_input_name != "pixel_values" or (
            pretrained.kind == "backbone" and hasattr(model.config, "text_config")
        ):
            raise InputError(
                f"{repository} is a {type(model).__name__}, which reads neither texts nor images alone; {IN_PYTHON}"
            )
        seeing = getattr(model.config, "vision_config", model.config)
        channels = getattr(seeing, "num_channels", 3)
        fields, self._processor = image_settings(repository, channels), image_processor(repository, channels)
        height, width = np.broadcast_to(getattr(seeing, "image_size", None) or _USUAL_SIDE, 2).tolist()
        guessed = {
            "size": height,
            "width": width,
            "channels": channels,
            "mean": [0.5],
            "std": [0.5],
            "resample": "bilinear",
        }
        self._settings, self._files = ImageSettings(**fields or guessed), dict[int, list[bytes]]()
        self._max_batch, self._source = max_batch, _ImageModel(pretrained.unmerged or model)
        example = torch.from_numpy(np.concatenate([read_image(picture_file(x), self._settings) for x in (0, 1)]))
        super().__init__(_ImageModel(model).eval(), {"pixels": example}, {"pixels": {0: "batch"}}, None, max_batch)
        self.image, self.config = self._settings if fields else None, {"class": type(model).__name__}
        self.reference, self.notes = Reference(kind="transformers", name=pretrained.name), list(pretrained.notes)
        self.notes += ["there is no image processor, so the bundle takes only pixels"] * (not fields)
        self.head = HeadSettings(output="embedding")
        if pretrained.kind == "image_classifier":
            self.head = HeadSettings(
                output="scores", labels=labels_of(model.config), activation=activation_of(model.config)
            )

    def cases(self) -> list[Case]:
        """Pixels are large, so the bundle keeps few."""
        return [
            self._drawn("one image", [0]),
            self._drawn("batch", [1, 2]),
            self._drawn("more images", [3, 4, 5], True),
        ]

    def calibration(self) -> list[Case]:
        return [self._drawn("", [seed, seed + 1, seed + 2]) for seed in range(10, 25, 3)]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        if self.image is None or zipfile.is_zipfile(path):
            return super().cases_from(path, manifest)
        read_image(path, self.image)
        return [self._case("input 1", [path.read_bytes()])]

    def _drawn(self, name: str, seeds: list[int], private: bool = False) -> Case:
        return self._case(name, list(map(picture_file, seeds[: self._max_batch])), private)

    def _case(self, name: str, files: list[bytes], private: bool = False) -> Case:
        pixels = np.concatenate([read_image(file, self._settings) for file in files])
        self._files[hash(pixels.tobytes())] = files
        return Case(name, inputs={"pixels": pixels}, private=private)

    @torch.no_grad()
    def run(self, case: Case) -> Results:
        recorder, pixels = Recorder(case), case.inputs["pixels"]
        if self._processor and (files := self._files.get(hash(pixels.tobytes()))):
            pixels = np.stack([self._processor(ImageOps.exif_transpose(Image.open(io.BytesIO(x)))) for x in files])
        ((name, values),) = self._source(torch.tensor(pixels)).items()
        recorder.output(name, values.numpy(), classes=name == "scores")
        return recorder.results()
