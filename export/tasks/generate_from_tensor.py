"""An encoder-decoder whose source is a tensor, such as a sound's features, as a task of the pipeline."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mdha._progress import Progress
from mdha.errors import InputError
from mdha.runtime.bundle.manifest import Manifest, TensorSpec
from mdha.runtime.inputs.arrays import checked, read_arrays
from mdha.runtime.inputs.sources import Features
from mdha.runtime.parity.cases import Case, Results

from ..capture.tensor_source import AXIS, TensorSource
from ..decoder.step_graph import encoder_graph
from ..stateless.to_onnx import Traced
from .generate import GenerateTask, Generator
from .generator_reference import GeneratorReference
from .task import DEFAULT_MAX_LENGTH, Check

_SHORT = 7
_EXAMPLE, _NOISE, _LEAST, _GREATEST = range(4)
_SAMPLES = {"one token": [_LEAST], "maximum length": [_GREATEST], "ragged batch": [_NOISE, _LEAST, _NOISE, _GREATEST]}
_UNPATCHED = ("chunks", "one token", "maximum length", "the example")


class TensorSourceTask(GenerateTask):
    """The encoder is dear, so the model's own call gives the logits of a few cases, and its decoder's half the rest."""

    def __init__(self, model: Generator, name: str, max_length: int | None, max_batch: int, progress: Progress) -> None:
        progress("Finding where the encoder ends", 0, 0)
        source = self._source = TensorSource(
            model.module, model.example, name, max_length or model.max_length or DEFAULT_MAX_LENGTH
        )
        example, most = source.arguments(np.resize(source.rows[_NOISE], _SHORT).tolist()), max(map(len, source.rows))
        half = replace(model, module=source.back, example=example, unmerged=None, source_limit=most)
        super().__init__(half, max_length, max_batch, progress)
        assert self.text is not None
        self.text.source_vocab_size, self.config["class"] = None, type(model.module).__name__
        self.config.pop("source_vocab_size", None)
        whole = source.whole(model.unmerged or model.module)
        self._unpatched = GeneratorReference(self._plan, self._signature, self._reference.shortest, None, whole)
        self._features = [Features({name: x.numpy()}) for x in source.samples]
        shape = [AXIS if axis == source.axis else size for axis, size in enumerate(source.samples[0].shape)]
        self._spec = TensorSpec(name=name, dtype="float32", shape=shape)
        sizes = "" if source.axis is None else ", with {} to {} {}".format(*source.sizes, AXIS)
        self.notes.append(f"the source is {name} [{', '.join(map(str, shape))}]{sizes}")

    def _encoder_graph(self) -> Traced:
        source = self._source
        axes = {} if source.axis is None else {AXIS: source.sizes}
        return encoder_graph(self._plan, self._spec, source.samples[_NOISE], axes, source.front)

    def preconditions(self) -> Traced | None:
        limit = self._cases.targets.max_length
        return self._preconditions.graph(self._signature.rows(min(limit, _SHORT)), limit, with_source=False)

    def check_preconditions(self, check: Check, cases: list[Case]) -> None:
        super().check_preconditions(lambda given: check({"tokens": given["tokens"]}), list(map(self._by_ids, cases)))

    def cases(self) -> list[Case]:
        cases = self._cases.gate()
        cases = [self._with(case, _SAMPLES.get(case.name, [_NOISE])) for case in cases]
        return [*cases, replace(self._with(cases[0], [_EXAMPLE]), name="the example", expected={}, private=True)]

    def calibration(self) -> list[Case]:
        return [self._with(case, [_EXAMPLE]) for case in super().calibration()]

    def calibration_from(self, path: Path, manifest: Manifest) -> list[Case]:
        """The user's sources, a row each, with built-in targets."""
        rows = read_arrays(path).get(self._spec.name, np.empty(0))
        if not rows.size or self._spec.shape[0] != 1:
            raise InputError(f"{path} must hold {self._spec.name}, with a source in each row")
        sources = [Features(checked(manifest, {self._spec.name: row[None]}, "encoder")) for row in rows]
        cases = super().calibration()
        return [
            replace(x, rows=[replace(row, source=sources[n % len(sources)]) for row in x.rows])
            for n, x in enumerate(cases)
        ]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return [self._with(case, [_EXAMPLE]) for case in super().cases_from(path, manifest)]

    def _with(self, case: Case, samples: list[int]) -> Case:
        sources = [self._features[samples[index % len(samples)]] for index in range(len(case.rows))]
        return replace(case, rows=[replace(row, source=x) for row, x in zip(case.rows, sources, strict=True)])

    def _by_ids(self, case: Case) -> Case:
        ids = dict(zip(map(id, self._features), self._source.rows, strict=True))
        return replace(case, rows=[replace(row, source=list(ids[id(row.source)])) for row in case.rows])

    @torch.no_grad()
    def run(self, case: Case) -> Results:
        return (self._unpatched if case.name in _UNPATCHED else self._reference).run(self._by_ids(case))
