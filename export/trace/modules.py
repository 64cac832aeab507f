"""A user's own stateless module as an adapter of the pipeline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mdha.errors import InputError, brief
from mdha.runtime.bundle.manifest import Limits, Manifest, Reference
from mdha.runtime.graph.editing import inputs_of
from mdha.runtime.inputs.arrays import read_arrays
from mdha.runtime.parity.cases import Case, Results
from mdha.runtime.parity.recorder import Recorder

from .adapter import DEFAULT_MAX_LENGTH, Adapter, Traced, length_limit
from .examples import DynamicAxes, Examples, named_outputs
from .masks import zero_fully_masked_rows
from .preparing import fresh_copy
from .stateless import array_cases, with_spec
from .tracing import trace

_CASE_BYTES = 2**22  # A recorded case's inputs stay below this, where the batch size can see to it.


class _ByName(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(named_outputs(self.model(**dict(zip(self.names, tensors, strict=True)))).values())


class ModuleAdapter(Adapter):
    kind = "module"

    def __init__(
        self,
        module: nn.Module,
        example: Mapping[str, Tensor],
        axes: DynamicAxes | None,
        max_length: int | None,
        max_batch: int,
    ) -> None:
        self._module, self._examples = module, Examples(module, example, axes)
        self._axes = self._examples.limits(max_batch, max_length or DEFAULT_MAX_LENGTH)
        longest = max((most for axis, (_, most) in self._axes.items() if axis != "batch"), default=None)
        self.limits = Limits(
            max_length=longest and length_limit(max_length, longest),
            max_batch=self._axes.get("batch", (1, 1))[1],
        )
        independent = "batch" in self._axes and not self._examples.mixes("batch")
        self.config: dict[str, Any] = {"class": type(module).__name__, "independent_rows": independent}
        self.independent_rows, self.reference = independent, Reference(kind="module", name=type(module).__name__)
        ranges = ", ".join(f"{axis} {least} to {most}" for axis, (least, most) in self._axes.items())
        self.notes = [f"dynamic axes: {ranges or 'none'}"]

    def trace(self) -> dict[str, Traced]:
        # torch.export takes a size of 1 for a constant, and may take the limit for a special case.
        sizes = {axis: self._within(axis, 6 + index) for index, axis in enumerate(self._axes)}
        sizes = {axis: max(2, size) for axis, size in sizes.items()}
        specs, inputs = self._examples.specs, self._examples.resized(sizes, 0)
        module = _ByName(fresh_copy(self._module), list(inputs))
        model = trace(module, list(inputs.values()), specs, list(self._examples.outputs))
        zero_fully_masked_rows(model)
        for spec, value in zip(specs, model.graph.inputs, strict=True):
            tables = [inputs_of(n)[0] for n, index in value.uses() if n.op_type == "Gather" and index == 1]
            spec.below = min((table.shape[0] for table in tables if table.is_initializer()), default=None)
        return {"model": with_spec(model, specs, self._axes)}

    def cases(self) -> list[Case]:
        given = self._examples.sizes
        shapes = {
            "shorter": {axis: 3 if axis == "batch" else size // 2 + 1 for axis, size in given.items()},
            "longer": {axis: 4 if axis == "batch" else 2 * size + 3 for axis, size in given.items()},
            "smallest": dict.fromkeys(given, 1),
            "full batch": {axis: 64 if axis == "batch" else 3 for axis in given},
            "maximum length": {axis: 1 if axis == "batch" else most for axis, (_, most) in self._axes.items()},
        }
        cases = [self._case(name, sizes, seed) for seed, (name, sizes) in enumerate(shapes.items(), 2)]
        if all(self._within(axis, size) == size for axis, size in given.items()):
            cases.insert(0, Case("example", inputs={name: x.numpy() for name, x in self._examples.example.items()}))
        return cases

    def calibration(self) -> list[Case]:
        return [self._case("", self._examples.sizes | {"batch": 8}, seed) for seed in range(10, 26)]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return array_cases(read_arrays(path), manifest)

    def _within(self, axis: str, size: int) -> int:
        least, most = self._axes.get(axis, (size, size))
        return min(max(size, least), most)

    def _case(self, name: str, sizes: dict[str, int], seed: int) -> Case:
        inputs = self._examples.resized({axis: self._within(axis, n) for axis, n in sizes.items()}, seed)
        if sum(x.nbytes for x in inputs.values()) > _CASE_BYTES and sizes.get("batch", 1) > 2:
            return self._case(name, sizes | {"batch": sizes["batch"] // 2}, seed)
        return Case(name, inputs={name: x.numpy() for name, x in inputs.items()})

    def run(self, case: Case) -> Results:
        recorder = Recorder(case)
        try:
            outputs = self._examples.call({name: torch.from_numpy(x) for name, x in case.inputs.items()})
        except Exception as error:  # the user's code can raise anything
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in case.inputs.items())
            raise InputError(
                f"the module fails on {shapes} ({brief(error)}); if its code bakes in a length or a batch size, "
                "name only the axes that may vary in dynamic_axes"
            ) from error
        for name, values in outputs.items():
            recorder.output(name, values.numpy(), classes=False)
        return recorder.results()
