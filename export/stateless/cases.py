"""The inputs on which a user's module is calibrated and gated."""

from mdha.errors import InputError
from mdha.runtime.parity.cases import Case

from ..capture.guards import Sizes
from .axes import Axis
from .branches import Branches, described
from .draws import Inputs
from .examples import Examples

_CASE_BYTES = 2**22  # A recorded case's inputs stay below this, where the batch size can see to it.
_SWEEP_LENGTH = 32


class ModuleCases:
    def __init__(self, examples: Examples, axes: dict[str, Axis]) -> None:
        self._examples, self._axes = examples, axes
        self.branches: Branches | None = None
        """Known once the module is traced."""

    def shapes(self) -> dict[str, Sizes]:
        given = self._examples.sizes
        return {
            "shorter": {axis: 3 if axis == "batch" else size // 2 + 1 for axis, size in given.items()},
            "longer": {axis: 4 if axis == "batch" else 2 * size + 3 for axis, size in given.items()},
            "smallest": dict.fromkeys(given, 1),
            "full batch": {axis: 64 if axis == "batch" else 3 for axis in given},
            "maximum length": {name: 1 if name == "batch" else axis.sizes[-1] for name, axis in self._axes.items()},
        }

    def fitting(self, sizes: Sizes) -> Sizes:
        """The nearest shape that is within the limits, and can be run in modest memory."""
        axes = self._axes
        sizes = {name: axis.nearest(sizes[name]) for name, axis in axes.items()}
        while not self._examples.fits(sizes):
            halves = {name: axes[name].nearest(size // 2) for name, size in sizes.items()}
            if not (free := [name for name in sizes if halves[name] < sizes[name]]):
                break
            largest = max(free, key=sizes.__getitem__)
            sizes[largest] = halves[largest]
        return sizes

    def for_the_gate(self) -> list[Case]:
        """The example is among them, but like any case made of its values it stays out of the bundle."""
        examples, branches = self._examples, self.branches.found if self.branches else []
        shapes = {"the example's shape": examples.sizes} | self.shapes()
        shapes = {name: self._small(self.fitting(sizes)) for name, sizes in shapes.items()}
        for sizes in (branch.regions[0].sizes for branch in branches if branches[1:]):
            shapes[f"branch at {described(sizes)}"] = self.fitting(sizes)
        cases = []
        for seed, (name, sizes) in enumerate(shapes.items(), 2):
            if inputs := examples.taken(sizes, seed):
                cases.append(_case(name, inputs))
            elif not (self.branches.refuse(sizes) if self.branches else examples.error_at(sizes)):
                own = examples.draws.from_the_example(sizes)
                # NaN for any values, as from the deviation of one, is no result to compare.
                cases += [_case(name, own, private=True)] * bool(examples.takes(own) or examples.error_on(own))
        if all(case.private for case in cases):
            raise InputError(
                "the module raises or gives NaN on every input that was drawn like the example, and a bundle needs "
                "some to check itself with; make forward take any values on the example's scale"
            )
        if examples.draws.pads and (inputs := examples.taken(shapes["longer"], 0, padded="all")):
            cases.append(_case("padding in every row", inputs))
        if self.fitting(examples.sizes) == examples.sizes and not examples.gives_nan:
            cases.append(_case("example", examples.example, private=True))
        return cases + [_case(f"ids {n}", inputs, private=n > 1) for n, inputs in enumerate(self.sweeps(100), 1)]

    def for_calibration(self) -> list[Case]:
        examples = self._examples
        sizes = self._small(self.fitting(examples.sizes | {"batch": 8}))
        drawn = [inputs for seed in range(10, 26) if (inputs := examples.taken(sizes, seed))]
        return [_case("", x) for x in (drawn or [examples.draws.from_the_example(sizes)]) + self.sweeps(200)]

    def sweeps(self, seed: int) -> list[Inputs]:
        """With no padding, behind which an id would do nothing."""
        examples = self._examples
        sizes = {axis: 64 if axis == "batch" else max(size, _SWEEP_LENGTH) for axis, size in examples.sizes.items()}
        sweeps = examples.draws.sweeps(sizes := self._small(self.fitting(sizes)), seed)
        if not sweeps or not (rest := examples.taken(sizes, seed, padded="none")):
            return []
        return [rest | ids for ids in sweeps if examples.takes(rest | ids)]

    def _small(self, sizes: Sizes) -> Sizes:
        while sizes.get("batch", 1) > 2 and (half := self._axes["batch"].nearest(sizes["batch"] // 2)) < sizes["batch"]:
            if sum(x.nbytes for x in self._examples.resized(sizes, 0).values()) <= _CASE_BYTES:
                break
            sizes = sizes | {"batch": half}
        return sizes


def _case(name: str, inputs: Inputs, private: bool = False) -> Case:
    return Case(name, inputs={key: x.numpy() for key, x in inputs.items()}, private=private)
