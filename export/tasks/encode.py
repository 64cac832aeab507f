"""Our encoders and vision models as tasks of the pipeline."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mdha.models.encoder import Encoder
from mdha.models.gridmask import GridMask
from mdha.models.mixing import Mixer
from mdha.models.vision import VisionTransformer
from mdha.runtime.bundle.image_settings import ImageSettings
from mdha.runtime.bundle.manifest import (
    HeadSettings,
    Limits,
    Manifest,
    Reference,
    StageSpec,
    TensorSpec,
    TextSettings,
)
from mdha.runtime.inputs.arrays import read_arrays, read_inputs
from mdha.runtime.parity.cases import Case, Results, array_cases
from mdha.runtime.parity.recorder import Recorder
from mdha.runtime.text.tokenizer import Vocabulary

from ..capture.tracing import evaluating
from ..data.corpus import Corpus, read_sequences
from ..data.edges import special_ids
from ..stateless.integers import MOST_SWEEPS, ids_to_try
from ..stateless.to_onnx import Traced, named, trace, with_spec
from .task import Task, length_limit


class _NamingMixer(Mixer):
    def stage(self, name: str, x: Tensor) -> Tensor:
        return named(name, x)


class _Staged(nn.Module):
    def __init__(self, model: Encoder | VisionTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, tensors: list[Tensor]) -> Tensor:
        return self.model._run(tensors[0], _NamingMixer(tensors[0], tensors[1] if len(tensors) > 1 else None))


class _OurTask(Task):
    def __init__(self, model: Encoder | VisionTransformer, output: str, limits: Limits) -> None:
        self._model, self._output, self.limits = model, output, limits
        self.config, self.notes = model.config.model_dump(mode="json"), []
        self.reference = Reference(kind="module", name=type(model).__name__)

    def write_files(self, folder: Path) -> None:
        self._model._write_text_files(folder)

    def stages(self) -> list[StageSpec]:
        """As the layers of `models/` name them: `layers.N.stage`, with a suffix for Q, K or V."""
        stages = [StageSpec(name="embedding_sum", stage="embedding", layer=None)]
        for name in list(self.run(self.cases()[0]).traces)[1:]:
            _, layer, part = name.split(".")
            stage: Any = re.sub("_[qkv]$", "", part).replace("_", "-")
            stages.append(StageSpec(name=name, stage=stage, layer=int(layer), module=f"layers.{layer}"))
        return stages

    def run(self, case: Case) -> Results:
        recorder = Recorder(case)

        self._model._observer = lambda name, x: recorder.whole(name, 0, x.numpy())  # The model is our own copy.
        with evaluating(self._model):
            result = self._model(**{name: torch.from_numpy(x) for name, x in case.inputs.items()})
        recorder.output(self._output, result.numpy(), classes=self._output == "scores")
        return recorder.results()


class EncodeTask(_OurTask):
    kind = "encoder"

    def __init__(self, model: Encoder, max_length: int | None, max_batch: int) -> None:
        self._length = length_limit(max_length, model.config.max_length)
        super().__init__(model, model.config.output, Limits(max_length=self._length, max_batch=max_batch))
        self._vocabulary = Vocabulary(model.config.vocab_size, self._length, model.tokenizer)
        self.text = TextSettings(vocab_size=model.config.vocab_size)
        self.head = HeadSettings(**model.config.model_dump(include={"output", "pooling", "labels"}))

    def trace(self) -> dict[str, Traced]:
        shape: list[int | str] = ["batch", "length"]
        inputs = [
            TensorSpec(name="tokens", dtype="int64", shape=shape, below=self._vocabulary.size),
            TensorSpec(name="padding_mask", dtype="bool", shape=shape),
        ]
        example = [torch.zeros(6, 7, dtype=torch.int64), torch.zeros(6, 7, dtype=torch.bool)]
        model = trace(_Staged(self._model), example, inputs, [self._output])
        return {"model": with_spec(model, inputs, {"batch": (1, self.limits.max_batch), "length": (1, self._length)})}

    def cases(self) -> list[Case]:
        corpus = Corpus(self._vocabulary, "gate")
        lengths = {
            "sequence": [19],
            "one token": [1],
            "ragged batch": [9, 1, 2, 5],
            "full batch": [4 + row % 9 for row in range(min(self.limits.max_batch, 64))],
            "maximum length": [self._length],
        }
        cases = [self._case(name, [corpus.take(min(n, self._length)) for n in rows]) for name, rows in lengths.items()]
        return cases + self._sweeps(0)

    def calibration(self) -> list[Case]:
        corpus = Corpus(self._vocabulary, "calibration")
        cases = [self._case("", [corpus.take(min(self._length, n)) for n in (128, 128, 64, 16)]) for _ in range(12)]
        return cases + self._sweeps(1)

    def _sweeps(self, seed: int) -> list[Case]:
        """The ids that prose does not have. Only the first case goes into the bundle."""
        special, size = special_ids(self._vocabulary), self._vocabulary.size
        length, batch = min(self._length, 32), self.limits.max_batch
        ids = np.random.default_rng(seed).permutation(ids_to_try(0, size - 1, special, MOST_SWEEPS * batch * length))
        rows = [ids[start : start + length].tolist() for start in range(0, len(ids), length)]
        cases = [self._case(f"ids {1 + at // batch}", rows[at : at + batch]) for at in range(0, len(rows), batch)]
        return cases[:1] + [replace(case, private=True) for case in cases[1:]]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        if path.suffix.lower() == ".npz":
            return array_cases(read_arrays(path), manifest)
        sequences = read_sequences(path, self._vocabulary, min(self._length, 512))
        return [self._case(f"input {number}", [ids]) for number, ids in enumerate(sequences, 1)]

    def _case(self, name: str, rows: list[list[int]]) -> Case:
        """Odd rows are padded on the left."""
        rows = rows[: self.limits.max_batch]
        tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
        padding = np.ones(tokens.shape, bool)
        for index, ids in enumerate(rows):
            place = slice(-len(ids), None) if index % 2 else slice(len(ids))
            tokens[index, place], padding[index, place] = ids, False
        return Case(name, inputs={"tokens": tokens, "padding_mask": padding})


class VisionTask(_OurTask):
    kind = "vision"

    def __init__(self, model: VisionTransformer, max_batch: int) -> None:
        super().__init__(model, "scores", Limits(max_length=None, max_batch=max_batch))
        if model._origin is not None:
            self.reference = Reference(
                kind="reimplementation", name=model._origin.name, assumed=list(model._origin.assumed)
            )
        self._shape = [model.config.channels, model.config.image_size, model.config.image_size]
        config = model.config
        self.head = HeadSettings(output="scores", labels=list(config.labels))
        self.image = ImageSettings(
            size=config.image_size,
            channels=config.channels,
            mean=list(config.image_mean),
            std=list(config.image_std),
            resample=config.resample,
        )

    def trace(self) -> dict[str, Traced]:
        inputs = [TensorSpec(name="pixels", dtype="float32", shape=["batch", *self._shape])]
        model = trace(_Staged(self._model), [torch.zeros(6, *self._shape)], inputs, ["scores"])
        return {"model": with_spec(model, inputs, {"batch": (1, self.limits.max_batch)})}

    def cases(self) -> list[Case]:
        side = self._shape[1]
        occlude = GridMask(r=0.6, d=(max(2, side * 3 // 7), max(2, side)), seed=0)
        images = {
            "one image": self._images(1, 0),
            "batch": self._images(4, 1),
            "occluded": occlude(self._images(5, 2)),
        }
        return [Case(name, inputs={"pixels": pixels.numpy()}) for name, pixels in images.items()]

    def calibration(self) -> list[Case]:
        return [Case("", inputs={"pixels": self._images(4, seed).numpy()}) for seed in range(3, 9)]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return array_cases(read_inputs(path, manifest), manifest)

    def _images(self, count: int, seed: int) -> Tensor:
        """Blotches at several scales, in few levels so that they compress well."""
        generator, (channels, *size) = torch.Generator().manual_seed(seed), self._shape
        count = min(count, self.limits.max_batch)
        layers = [torch.rand(count, channels, cells, cells, generator=generator) for cells in (2, 5, 11, 37)]
        mixed = torch.stack([nn.functional.interpolate(layer, size) for layer in layers]).mean(0)
        levels = ((2 * mixed - 0.5).clamp(0, 1) * 63).round() / 63
        mean, std = (torch.tensor(self.config[name]).view(-1, 1, 1) for name in ("image_mean", "image_std"))
        return (levels - mean) / std
