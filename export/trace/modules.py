"""A user's own stateless module as an adapter of the pipeline."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mdha.errors import InputError, brief
from mdha.runtime.bundle.manifest import Limits, Manifest, Reference
from mdha.runtime.graph.editing import inputs_of
from mdha.runtime.inputs.arrays import read_arrays
from mdha.runtime.parity.cases import Case, Results, array_cases
from mdha.runtime.parity.recorder import Recorder

from .adapter import DEFAULT_MAX_LENGTH, Adapter, Traced, length_limit
from .branches import Branches, described
from .conditions import Sizes
from .examples import DynamicAxes, Examples
from .hidden_state import refuse_hidden_state
from .independence import mixing
from .joining import joined
from .stateless import with_spec

_CASE_BYTES = 2**22  # A recorded case's inputs stay below this, where the batch size can see to it.


class ModuleAdapter(Adapter):
    kind = "module"

    def __init__(
        self,
        module: nn.Module,
        example: Mapping[str, Any],
        axes: DynamicAxes | None,
        max_length: int | None,
        max_batch: int,
    ) -> None:
        self._examples = Examples(module, example, axes)
        self._axes = self._examples.limits(max_batch, max_length or DEFAULT_MAX_LENGTH)
        longest = max((most for axis, (_, most) in self._axes.items() if axis != "batch"), default=None)
        self.limits = Limits(
            max_length=longest and length_limit(max_length, longest),
            max_batch=self._axes.get("batch", (1, 1))[1],
        )
        self.config: dict[str, Any] = {"class": type(module).__name__}
        self.independent_rows, self.reference = False, Reference(kind="module", name=type(module).__name__)
        ranges = ", ".join(f"{axis} {least} to {most}" for axis, (least, most) in self._axes.items())
        self.notes = [f"dynamic axes: {ranges or 'none'}"]
        self._branch_shapes: list[Sizes] = []
        self._refuse_hidden_state()

    def _refuse_hidden_state(self) -> None:
        examples = self._examples
        shapes = [self._fitting(sizes) for name, sizes in self._shapes().items() if name != "smallest"]
        shapes = [examples.sizes] * 2 + [x for x in shapes if x != examples.sizes]
        inputs = [examples.resized(sizes, seed) for seed, sizes in enumerate(shapes)]
        if examples.error_at(examples.sizes):  # It takes only certain values.
            inputs = [examples.example] * 2
        refuse_hidden_state(examples.module, [functools.partial(examples.outputs_of, inputs=x) for x in inputs])

    def trace(self) -> dict[str, Traced]:
        # torch.export takes a size of 1 for a constant.
        sizes = {axis: self._within(axis, 6 + index) for index, axis in enumerate(self._axes)}
        if self._examples.error_at(sizes):
            sizes = {axis: self._within(axis, max(2, size)) for axis, size in self._examples.sizes.items()}
        branches = Branches(self._examples, self._axes, sizes)
        for index, spec in enumerate(self._examples.specs):
            uses = [use for branch in branches.found for use in branch.model.graph.inputs[index].uses()]
            tables = [inputs_of(node)[0] for node, place in uses if node.op_type == "Gather" and place == 1]
            spec.below = min((table.shape[0] for table in tables if table.is_initializer()), default=None)
        self._branch_shapes = [x.regions[0].sizes for x in branches.found] if branches.found[1:] else []
        self._decide_independence(branches)
        self._describe(branches)
        return {"model": with_spec(joined(branches), self._examples.specs, self._axes)}

    def _decide_independence(self, branches: Branches) -> None:
        if self.limits.max_batch > 1:
            causes = [mixing(branch.regions[0]) for branch in branches.found]
            cause = "a branch on the batch size" if branches.depend_on("batch") else next(filter(None, causes), None)
            self.independent_rows = cause is None
            if cause:
                self.notes.append(f"a server will not merge requests: rows may affect each other through {cause}")
        self.config["independent_rows"] = self.independent_rows

    def _describe(self, branches: Branches) -> None:
        longest = self._shapes()["maximum length"]
        found = {
            "fixed arguments": self._examples.fixed,
            "results that are no tensors, and not in the bundle": self._examples.left_out,
            "an If node, which computes in fp32, runs another graph where": [
                branches.reason(x.regions[0].sizes) for x in branches.found[1:]
            ],
            "the module itself raises, so results mean nothing, where": [
                branches.reason(x.sizes) for x in branches.failing
            ],
            "torch.export takes it for a constant, so the graph was run at each size of": branches.unguarded,
            "to bound memory, the longest case has": (
                [] if self._examples.fits(longest) else [described(self._fitting(longest))]
            ),
        }
        self.notes += [f"{title}: {'; '.join(dict.fromkeys(items))}" for title, items in found.items() if items]

    def _shapes(self) -> dict[str, Sizes]:
        given = self._examples.sizes
        return {
            "shorter": {axis: 3 if axis == "batch" else size // 2 + 1 for axis, size in given.items()},
            "longer": {axis: 4 if axis == "batch" else 2 * size + 3 for axis, size in given.items()},
            "smallest": dict.fromkeys(given, 1),
            "full batch": {axis: 64 if axis == "batch" else 3 for axis in given},
            "maximum length": {axis: 1 if axis == "batch" else most for axis, (_, most) in self._axes.items()},
        }

    def cases(self) -> list[Case]:
        given, shapes = self._examples.sizes, self._shapes()
        shapes |= {f"branch at {described(sizes)}": sizes for sizes in self._branch_shapes}
        cases = [self._case(name, sizes, seed) for seed, (name, sizes) in enumerate(shapes.items(), 2)]
        if self._fitting(given) == given:
            cases.insert(0, Case("example", inputs={name: x.numpy() for name, x in self._examples.example.items()}))
        return cases

    def calibration(self) -> list[Case]:
        return [self._case("", self._examples.sizes | {"batch": 8}, seed) for seed in range(10, 26)]

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return array_cases(read_arrays(path), manifest)

    def _within(self, axis: str, size: int) -> int:
        least, most = self._axes.get(axis, (size, size))
        return min(max(size, least), most)

    def _fitting(self, sizes: Sizes) -> Sizes:
        """The nearest shape that is within the limits, and can be run in modest memory."""
        sizes = {axis: self._within(axis, size) for axis, size in sizes.items()}
        while not self._examples.fits(sizes) and (free := [x for x in sizes if self._within(x, 1) < sizes[x]]):
            largest = max(free, key=sizes.__getitem__)
            sizes[largest] = self._within(largest, sizes[largest] // 2)
        return sizes

    def _case(self, name: str, sizes: dict[str, int], seed: int) -> Case:
        inputs = self._examples.resized(self._fitting(sizes), seed)
        large = sum(x.nbytes for x in inputs.values()) > _CASE_BYTES
        if large and sizes.get("batch", 1) > 2 and sizes not in self._branch_shapes:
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
        if outputs.keys() != self._examples.outputs.keys():
            raise InputError(
                f"the module returns {', '.join(outputs)} in the case {case.name!r}, but "
                f"{', '.join(self._examples.outputs)} for the example; make it return the same tensors always"
            )
        for name, values in outputs.items():
            recorder.output(name, values.numpy(), classes=False)
        return recorder.results()
