"""A user's own stateless module as a task of the pipeline."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mdha.errors import InputError, brief
from mdha.runtime.bundle.manifest import Kind, Limits, Manifest, Reference
from mdha.runtime.graph.editing import inputs_of
from mdha.runtime.inputs.arrays import read_arrays
from mdha.runtime.parity.cases import Case, Results, array_cases
from mdha.runtime.parity.recorder import Recorder

from ..capture import refusals
from ..capture.audit import Audit, Hidden, spelled_numbers
from ..capture.hidden_state import refuse_hidden_state
from ..capture.packed import padded_in_place_of_packed
from ..stateless.axes import find_axes
from ..stateless.branches import Branches, described
from ..stateless.cases import ModuleCases
from ..stateless.examples import DynamicAxes, Examples
from ..stateless.if_graph import joined
from ..stateless.independence import mixing
from ..stateless.preconditions import shape_preconditions
from ..stateless.refusing import is_plain_lookup
from ..stateless.to_onnx import Traced, with_spec
from .task import DEFAULT_MAX_LENGTH, Task, length_limit

_MOST_SPELLED, _MOST_AUDITED = 32, 4


class ModuleTask(Task):
    kind: Kind = "module"

    def __init__(
        self,
        module: nn.Module,
        example: Mapping[str, Any],
        axes: DynamicAxes | None,
        max_length: int | None,
        max_batch: int,
    ) -> None:
        self._examples = Examples(module, example, axes)
        self._axes = find_axes(self._examples, max_batch, max_length or DEFAULT_MAX_LENGTH)
        self._limits = {name: axis.limits for name, axis in self._axes.items()}
        lengths = [axis for name, axis in self._axes.items() if name != "batch"]
        longest = max((axis.sizes[-1] for axis in lengths), default=None)
        if longest and max_length and any(max_length - x.period < x.sizes[-1] for x in lengths):
            max_length = longest  # The last multiple within it.
        self.limits = Limits(
            max_length=longest and length_limit(max_length, longest),
            max_batch=self._limits.get("batch", (1, 1))[1],
        )
        self.config: dict[str, Any] = {"class": type(module).__name__}
        self.independent_rows, self.reference = False, Reference(kind="module", name=type(module).__name__)
        ranges = ", ".join(f"{axis} {least} to {most}" for axis, (least, most) in self._limits.items())
        self.notes = [f"dynamic axes: {ranges or 'none'}"]
        self._cases = ModuleCases(self._examples, self._axes)
        self._preconditions: Traced | None = None
        self._refuse_hidden_state()

    def _refuse_hidden_state(self) -> None:
        examples = self._examples
        shapes = [self._cases.fitting(sizes) for name, sizes in self._cases.shapes().items() if name != "smallest"]
        shapes = [examples.sizes] * 2 + [x for x in shapes if x != examples.sizes]
        first, second, *others = (examples.taken(sizes, seed) for seed, sizes in enumerate(shapes))
        inputs = [first or examples.example, second or examples.example, *filter(None, others)]
        refuse_hidden_state(examples.module, [functools.partial(examples.outputs_of, inputs=x) for x in inputs])

    def trace(self) -> dict[str, Traced]:
        # torch.export takes a size of 1 for a constant.
        sizes = {name: axis.nearest(6 + index) for index, (name, axis) in enumerate(self._axes.items())}
        if self._examples.error_at(sizes) or any(axis.period > 1 for axis in self._axes.values()):
            sizes = {axis: self._axes[axis].nearest(max(2, size)) for axis, size in self._examples.sizes.items()}
        branches, specs = Branches(self._examples, self._axes, sizes), self._examples.specs
        for index, spec in enumerate(specs):
            readers = [node for branch in branches.found for node in branch.model.graph.inputs[index].consumers()]
            spec.below = min((inputs_of(node)[0].shape[0] for node in readers if is_plain_lookup(node)), default=None)
        self._cases.branches = branches
        self._audit(branches)
        self._preconditions = shape_preconditions(branches, specs)
        self._decide_independence(branches)
        self._describe(branches)
        return {"model": with_spec(joined(branches), specs, self._limits, branches.checks)}

    def preconditions(self) -> Traced | None:
        return self._preconditions

    def _audit(self, branches: Branches) -> None:
        examples, regions = self._examples, [region for branch in branches.found for region in branch.regions]
        spelled = sorted(spelled_numbers(examples.module))[:_MOST_SPELLED]
        shapes = [
            self._cases.fitting(sizes) for name, sizes in self._cases.shapes().items() if name != "maximum length"
        ]
        shapes += [examples.sizes | {name: n} for name, axis in self._axes.items() for n in spelled if n in axis.sizes]
        runs = {f"at {described(x)}": examples.resized(x, 1) for x in shapes if examples.fits(x)}
        runs |= {f"on the ids of sweep {n}": x for n, x in enumerate(self._cases.sweeps(100)[:_MOST_AUDITED], 1)}

        def call(module: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
            with padded_in_place_of_packed(module, lambda *_: None):  # torch's own layers read the lengths.
                return examples.outputs_of(module, inputs)

        try:
            audit = Audit(examples.traceable, call, examples.to_trace(regions[0].sizes), regions)
            for what, inputs in ({"on the example": examples.example} | runs).items():
                audit.check(inputs, what)
        except Hidden as hidden:
            raise InputError(f"cannot trace this model: {refusals.described(hidden.place)} {hidden}") from None

    def _decide_independence(self, branches: Branches) -> None:
        if self.limits.max_batch > 1:
            causes = [mixing(branch.regions[0]) for branch in branches.found]
            cause = "a branch on the batch size" if branches.depend_on("batch") else next(filter(None, causes), None)
            self.independent_rows = cause is None
            if cause:
                self.notes.append(f"a server will not merge requests: rows may affect each other through {cause}")

    def _describe(self, branches: Branches) -> None:
        longest = self._cases.shapes()["maximum length"]
        found = {
            "fixed arguments": self._examples.fixed,
            "results that are no tensors, and not in the bundle": self._examples.left_out,
            "an If node, which computes in fp32, runs another graph where": [
                branches.reason(x.regions[0].sizes) for x in branches.found[1:]
            ],
            "refused, as by the module": [*branches.refusals(), *branches.checks],
            "torch.export takes it for a constant, so the graph was run at each size of": branches.unguarded,
            "not compared, as the module itself gives NaN for it": ["the example"] * self._examples.gives_nan,
            "to bound memory, the longest case has": (
                [] if self._examples.fits(longest) else [described(self._cases.fitting(longest))]
            ),
        }
        self.notes += [f"{title}: {'; '.join(dict.fromkeys(items))}" for title, items in found.items() if items]

    def cases(self) -> list[Case]:
        return self._cases.for_the_gate()

    def calibration(self) -> list[Case]:
        return self._cases.for_calibration()

    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        return array_cases(read_arrays(path), manifest)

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
