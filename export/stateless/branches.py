"""Graphs that are right at every shape within the limits, however the module's code branches on shapes."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import sympy
import torch
from onnx_ir.passes.common import NameFixPass

from mdha.errors import BackendError, InputError, brief
from mdha.runtime.parity.compare import tensor_error
from mdha.runtime.parity.tolerances import tolerances_for

from ..capture.guards import Condition, Shapes, Sizes
from .axes import Axis
from .empty_rows import zero_fully_masked_rows
from .examples import Examples
from .regions import Region
from .to_onnx import to_onnx

MOST_GRAPHS, _MOST_TRACES, _MOST_SIZES = 6, 96, 16
_MOST_WORK = 2**41  # Twice the multiplications that running every size of one axis may take.


@dataclass(eq=False)
class Branch:
    model: ir.Model
    regions: list[Region]
    """Where it is right. It was converted from the first."""
    checks: list[str]
    """What each value of its output `REFUSED` says."""
    session: Any = field(default=None, repr=False)


class Branches:
    """Traces the module again wherever no trace's guards hold, until none is left out."""

    def __init__(self, examples: Examples, axes: dict[str, Axis], start: Sizes) -> None:
        self._axes, limits = axes, {name: axis.limits for name, axis in axes.items()}
        self._examples, self.shapes = examples, Shapes(limits)
        self.failing: list[Region] = []
        """Where the module itself raises."""
        self._gaps = {x.rule: Region({}, conditions=[Condition(x.in_a_gap)]) for x in axes.values() if x.period > 1}
        self.unguarded: list[str] = []
        """The axes that every trace takes for a constant. Guards say nothing there, so each size is run."""
        self.found = [self._branch(self._first(start))]
        while limits and (sizes := self.shapes.outside([x.conditions for x in self._regions()])) is not None:
            if len(self._regions()) >= _MOST_TRACES:
                raise self._too_many(sizes)
            self._add(self._settled(Region.around(examples, sizes)))
        for branch in self.found[:-1]:  # A later graph may be the more general one.
            later = self.found[self.found.index(branch) + 1 :]
            if heir := next((x for x in later if all(self._serves(x, y) for y in branch.regions)), None):
                heir.regions += branch.regions
                self.found.remove(branch)
        for branch in self.found:
            branch.session = None

    @property
    def checks(self) -> list[str]:
        return list(dict.fromkeys(cause for branch in self.found for cause in branch.checks))

    def refusals(self) -> dict[str, tuple[list[Region], list[Region]]]:
        """Each cause for refusing a shape: the regions where it applies, unless the shape is in one of the second."""
        working = [region for branch in self.found for region in branch.regions]
        found = {rule: ([region], list[Region]()) for rule, region in self._gaps.items()}
        for region in self.failing:
            found.setdefault(f"its code raises where {self.reason(region.sizes)}", ([], working))[0].append(region)
        return found

    def refuse(self, sizes: Sizes) -> bool:
        def inside(regions: list[Region]) -> bool:
            return not all(self._broken(region, sizes) for region in regions)

        return any(inside(regions) and not inside(unless) for regions, unless in self.refusals().values())

    def reason(self, sizes: Sizes) -> str:
        """The condition that sets this shape apart from the first graph's."""
        broken = self._broken(self.found[0].regions[0], sizes)
        if not broken:
            return described(sizes)
        condition = min(broken, key=lambda x: not x.where)
        return str(Condition(sympy.Not(condition.expr), condition.where))

    def depend_on(self, axis: str) -> bool:
        """Whether the size of this axis has a say in which graph runs."""
        numbers = np.array(
            [n for n, branch in enumerate(self.found) for _ in branch.regions]
            + [-1] * (len(self.failing) + len(self._gaps))
        )
        chosen = numbers[self.shapes.owners([x.conditions for x in self._regions()])[1]]
        return bool(np.diff(chosen, axis=list(self.shapes.limits).index(axis)).any())

    def _regions(self) -> list[Region]:
        return [region for branch in self.found for region in branch.regions] + [*self._gaps.values(), *self.failing]

    def _broken(self, region: Region, sizes: Sizes) -> list[Condition]:
        return [x for x in region.conditions if not self.shapes.holds(x, sizes)]

    def _first(self, sizes: Sizes) -> Region:
        """A size that is pinned twice in a row is no special case."""
        for last in (False, True):
            region = Region.around(self._examples, sizes)
            if region.error is not None:
                raise region.error
            limits = {axis: self.shapes.limits[axis] for axis in region.pinned()}
            baked = [axis for axis, (least, most) in limits.items() if most > max(2, least)]
            if not baked:
                break
            if last:
                self.unguarded = baked
            moved = sizes | {axis: self._axes[axis].beside(sizes[axis]) for axis in baked}
            sizes = sizes if self._examples.error_at(moved) else moved
        return region

    def _settled(self, region: Region) -> Region:
        if self.shapes.limits:
            region.conditions = self.shapes.essential([x for x in region.guards() if x.axes.isdisjoint(self.unguarded)])
        return region

    def _branch(self, region: Region) -> Branch:
        assert region.program is not None
        fixed = {axis: region.sizes[axis] for axis in region.pinned()}
        specs = [
            spec.model_copy(update={"shape": [fixed.get(str(axis), axis) for axis in spec.shape]})
            for spec in self._examples.specs
        ]
        model, checks = to_onnx(region.program, specs, list(self._examples.outputs), region.checks())
        zero_fully_masked_rows(model)
        for value, spec in zip(model.graph.inputs, self._examples.specs, strict=True):
            value.shape = ir.Shape(spec.shape)
        if loose := {size for axis, size in fixed.items() if self.shapes.limits[axis] != (size, size)}:
            # The graph may come to serve other sizes too.
            for value in (value for node in model.graph for value in node.outputs if value.shape is not None):
                value.shape = ir.Shape([None if x in loose else x for x in value.shape or ()])
        branch = Branch(model, [self._settled(region)], checks)  # Converting adds guards.
        if axis := self._baked_in(branch, region):
            name = next(spec.name for spec in self._examples.specs if axis in spec.shape)
            where = next((f" ({x.where})" for x in reversed([*region.guards()]) if x.where and axis in x.axes), "")
            raise InputError(
                f"the model's code bakes in the {axis} of {name}{where}; remove the constant "
                "(often a view, a Python loop or int(...)), or leave that axis out of dynamic_axes"
            )
        return branch

    def _baked_in(self, branch: Branch, region: Region) -> str | None:
        """An unguarded axis at some size of which the graph is wrong, or that has too many to run."""
        weights = sum(x.numel() for x in self._examples.module.parameters())
        for axis in self.unguarded:
            least, most = self.shapes.limits[axis]
            if weights * most**2 > _MOST_WORK or not self._examples.fits(region.sizes | {axis: most}):
                return axis
            if not all(self._agrees(branch, region.sizes | {axis: size}) for size in range(least, most + 1)):
                return axis
        return None

    def _add(self, region: Region) -> None:
        if region.error is not None:
            shapes = self._sweep(region, set(region.sizes), 3)[0]
            if works := next((x for x in shapes if self._examples.error_at(x) is None), None):
                raise InputError(f"where {self.reason(region.sizes)}, as at {described(works)}, {region.error}")
            self.failing.append(region)
        elif branch := next((x for x in self.found if self._serves(x, region)), None):
            branch.regions.append(region)
        elif len(self.found) == MOST_GRAPHS:
            raise self._too_many(region.sizes)
        else:
            self.found.append(self._branch(region))

    def _too_many(self, sizes: Sizes) -> InputError:
        return InputError(
            f"the module's code takes too many different paths as shapes vary, one where {self.reason(sizes)}; "
            "compute that with tensor operations, lower the limits, or leave the axis out of dynamic_axes"
        )

    def _serves(self, branch: Branch, region: Region) -> bool:
        """Whether a graph is right in a region that its own guards leave out.

        Agreeing on random data shows that only if the two traces differ in nothing but smooth operators. Where they
        differ in any, every size that sets the region apart is tried.
        """
        if [x.text for x in branch.regions[0].checks()] != [x.text for x in region.checks()]:
            return False
        ours, theirs = branch.regions[0].operators(), region.operators()
        different = (ours - theirs) + (theirs - ours)
        if not all(smooth for smooth, _ in different):
            return False
        broken = self._broken(branch.regions[0], region.sizes)
        shapes, complete = self._sweep(region, {axis for x in broken for axis in x.axes}, _MOST_SIZES)
        if different and not complete:
            return False
        return all(self._agrees(branch, sizes) for sizes in shapes) and not self._baked_in(branch, region)

    def _sweep(self, region: Region, axes: set[str], count: int) -> tuple[list[Sizes], bool]:
        """The region's shapes along these axes, or a few from its smallest to its largest. And whether that is all."""
        shapes, complete = [region.sizes], True
        for axis in sorted(axes):
            sizes = self.shapes.sizes_along(axis, region.conditions, region.sizes)
            if len(sizes) > count:
                spread = np.geomspace(1, len(sizes), count // 3 + 1).round().astype(int) - 1
                sizes, complete = [sizes[i] for i in sorted({*range(count // 3), *spread})], False
            shapes += [region.sizes | {axis: size} for size in sizes if size != region.sizes[axis]]
        tied = any(len(x.axes) > 1 and x.axes & axes for x in region.conditions)
        fitting = [x for x in shapes if x is region.sizes or self._examples.fits(x)]
        return fitting, complete and not tied and len(fitting) == len(shapes)

    def _agrees(self, branch: Branch, sizes: Sizes) -> bool:
        inputs = self._examples.resized(sizes, 1)
        try:
            expected = self._examples.call(inputs)
        except Exception:  # There is no result to agree with, as past the end of a table.
            return True
        branch.session = branch.session or _session(branch.model)
        try:
            found = branch.session.run(None, {name: x.numpy() for name, x in inputs.items()})
        except Exception:  # onnxruntime's errors share no narrower base class
            return False
        if branch.checks and found.pop().any():
            return False
        pairs = zip((x.numpy() for x in expected.values()), found, strict=True)
        return all(a.shape == b.shape and tensor_error(a, b) <= tolerances_for("fp32", {}).error for a, b in pairs)


def described(sizes: Sizes) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in sizes.items())


def _session(model: ir.Model) -> Any:
    NameFixPass()(model)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = (
        4,
        torch.get_num_threads(),
        False,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ir.save(model, path := Path(folder, "model.onnx"), external_data="weights")
        try:
            return ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise BackendError(f"onnxruntime could not load the graph: {brief(error)}") from None
