"""An encoder-decoder whose source is a tensor, cut in two where its encoder ends.

The decoder's half looks its source up by ids, in a table of a few encoded sources. So it is derived as any other is.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from mdha.errors import InputError, brief
from mdha.runtime.bundle.manifest import TensorSpec

from .arguments import Arguments, named_outputs
from .dry_run import DryRun
from .guards import at_sizes
from .module_copy import fresh_copy
from .tracing import capture, evaluating

AXIS = "frames"


class Cut(NamedTuple):
    path: str
    """Of the submodule whose result is all that the rest reads of the source."""
    time: int
    channels: int
    """Axes of that result. The third is the batch's."""
    structure: Any
    """Of the containers around it."""

    def __deepcopy__(self, memo: Any) -> "Cut":
        return self


@contextmanager
def _forward_of(module: nn.Module, make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = make(module.forward)
    try:
        yield
    finally:
        del module.forward
        if before is not None:
            module.forward = before


class _Half(nn.Module):
    def __init__(self, model: nn.Module, example: Mapping[str, Any], name: str, cut: Cut) -> None:
        super().__init__()
        self.model, self._example, self._name, self._cut = model, dict(example), name, cut


class Front(_Half):
    """From the source to its rows [tokens, channels]."""

    def forward(self, source: Tensor) -> Tensor:
        found: list[Tensor] = []

        def keeping(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            found.append(tree_flatten(result := forward(*args, **kwargs))[0][0])
            return result

        # The rest runs too, as torch's tracer cannot be left by an exception. Nothing reads its results.
        with _forward_of(self.model.get_submodule(self._cut.path), lambda forward: partial(keeping, forward)):
            self.model(**self._example | {self._name: source})
        return found[0].movedim((self._cut.time, self._cut.channels), (1, 2))[0]


class Back(_Half):
    """Takes the model's other arguments, and `source_rows`: ids into `rows`."""

    rows: nn.Parameter

    def forward(self, source_rows: Tensor, **others: Any) -> Any:
        cut = self._cut
        encoded = F.embedding(source_rows, self.rows).movedim((1, 2), (cut.time, cut.channels))
        result = tree_unflatten([encoded, *[None] * (cut.structure.num_leaves - 1)], cut.structure)
        with _forward_of(self.model.get_submodule(cut.path), lambda _: lambda *args, **kwargs: result):
            return self.model(**others | {self._name: self._example[self._name]})


class Whole(_Half):
    """Called as `Back` is. It is the model's own unpatched call, for the `sources` that it has by their first row."""

    sources: dict[int, Tensor]

    def forward(self, source_rows: Tensor, **others: Any) -> Any:
        return self.model(**others | {self._name: self.sources[int(source_rows[0, 0])]})


class TensorSource:
    """`name` is the argument that holds it. Unless the example has more, it may give up to `most` rows."""

    def __init__(self, model: nn.Module, example: Mapping[str, Any], name: str, most: int) -> None:
        self.name, self._model, self._example = name, model, _one_row(example, Arguments(model, example).tensors, name)
        given = self._example[name]
        self._other = self._noise(given.shape)
        self._cut = self._find_cut()
        self.front = Front(model, self._example, name, self._cut).eval()
        self.axis, self.sizes = self._free_axis(max(most, self._rows_at(given.shape)))
        """The axis whose size may vary, if any, and its least and greatest size."""
        shapes = [given.shape] * 2 if self.axis is None else [_resized(given.shape, self.axis, n) for n in self.sizes]
        self.samples = [given, self._other, *(self._noise(shape, seed) for seed, shape in enumerate(shapes, 1))]
        """The example, noise like it, and the least and the greatest."""
        with evaluating(copy := fresh_copy(self.front)):
            encoded = [copy(x) for x in self.samples]
        self.rows = [range(end - len(x), end) for x, end in zip(encoded, accumulate(map(len, encoded)), strict=True)]
        """Each sample's ids."""
        self.back = self._back(self._cut, torch.cat(encoded))

    def arguments(self, rows: Sequence[int]) -> dict[str, Any]:
        """For `back`."""
        return {"source_rows": torch.tensor([list(rows)]), **{x: y for x, y in self._example.items() if x != self.name}}

    def whole(self, model: nn.Module) -> Whole:
        whole = Whole(model, {}, self.name, self._cut).eval()
        whole.sources = {rows.start: x for rows, x in zip(self.rows, self.samples, strict=True)}
        return whole

    def _noise(self, shape: Sequence[int], seed: int = 0) -> Tensor:
        """On the example's scale, and in few levels, so that it compresses well."""
        given, generator = self._example[self.name], torch.Generator().manual_seed(seed)
        middle, step = (float(f"{x:.1g}") for x in (given.mean(), given.std() or 1))
        return middle + step * torch.randn(list(shape), generator=generator).round()

    def _back(self, cut: Cut, rows: Tensor) -> Back:
        back = Back(self._model, {self.name: self._other}, self.name, cut).eval()
        back.rows = nn.Parameter(rows.clone(), requires_grad=False)
        return back

    def _find_cut(self) -> Cut:
        """The last submodule that gives the same for other ids, and in whose place rows of any number will do."""
        ids = {
            name: x.flip(-1) // 2 for name, x in self._example.items() if isinstance(x, Tensor) and name != self.name
        }
        try:
            own, other_ids, other_source = (self._watched(x) for x in ({}, ids, {self.name: self._other}))
            wanted = _first_result(self._model, self._example)
        except Exception as error:  # the user's code can raise anything
            raise InputError(f"the module fails on its example inputs: {brief(error)}") from error
        for path, (x, structure) in reversed(own.items()):
            same_ids, same_source = (path in y and torch.equal(x, y[path][0]) for y in (other_ids, other_source))
            for time, channels in ((1, 2), (0, 2), (2, 1)) if same_ids and not same_source else ():
                cut = Cut(path, time, channels, structure)
                if x.shape[3 - time - channels] == 1 and self._is_cut(cut, x, wanted):
                    return cut
        raise InputError(
            f"a generator takes token ids and at most one source, and no submodule turns {self.name} into all that the "
            "rest reads of it; leave it out of example_inputs, or gather that work in an encoder module"
        )

    def _watched(self, changes: Mapping[str, Any]) -> dict[str, tuple[Tensor, Any]]:
        """The results of the outer submodules that run once, in the order in which they end."""
        found: dict[str, Any] = {}

        def keep(path: str, module: nn.Module, arguments: Any, result: Any) -> None:
            leaves, structure = tree_flatten(result)
            fits = leaves and isinstance(leaves[0], Tensor) and leaves[0].dim() == 3 and path not in found
            found[path] = (leaves[0].clone(), structure) if fits else None

        with evaluating(copy := fresh_copy(self._model)):
            for path, module in copy.named_modules():
                if path and path.count(".") < 3:
                    module.register_forward_hook(partial(keep, path))
            copy(**self._example | dict(changes))
        return {path: x for path, x in found.items() if x}

    def _is_cut(self, cut: Cut, x: Tensor, wanted: Tensor) -> bool:
        back = self._back(cut, x.movedim((cut.time, cut.channels), (1, 2))[0])
        with suppress(Exception):  # the user's code can raise anything
            same, more = (_first_result(back, self.arguments([*range(len(back.rows)), *extra])) for extra in ([], [0]))
            return (
                more.shape == wanted.shape and torch.allclose(same, wanted, 1e-4, 1e-5) and not torch.equal(same, more)
            )
        return False

    def _rows_at(self, shape: Sequence[int]) -> int:
        """0 if the encoder does not take that shape."""
        with suppress(Exception), evaluating(copy := fresh_copy(self.front)), DryRun():  # It can raise anything.
            return len(copy(torch.zeros(list(shape))))
        return 0

    def _free_axis(self, most: int) -> tuple[int | None, tuple[int, int]]:
        """The sizes around the example's that the encoder takes, and at which its code takes the same branches."""
        shape = self._example[self.name].shape

        def rows(axis: int, size: int) -> int:
            return self._rows_at(_resized(shape, axis, size))

        free = [axis for axis, size in enumerate(shape) if size > 1 and rows(axis, size + 1) and rows(axis, size - 1)]
        if len(free) != 1:
            return None, (0, 0)
        axis, size = free[0], shape[free[0]]
        least = bisect_left(range(size), True, 1, key=lambda n: rows(axis, n) > 0)
        end = bisect_left(
            range(2 * size * (most + 1) // rows(axis, size)), True, size, key=lambda n: not 0 < rows(axis, n) <= most
        )
        spec = TensorSpec(name="source", dtype="float32", shape=[*shape[:axis], AXIS, *shape[axis + 1 :]])
        trace, sizes = (
            capture(self.front, lambda module, x: module(*x), [self._other], [spec], nullcontext),
            np.arange(end + 1.0),
        )
        if trace.program is None:
            return None, (0, 0)
        holds = (sizes >= least) & (sizes < end)
        for guard in (guard for guard in trace.guards() if guard.own):
            holds &= np.broadcast_to(at_sizes(guard.expr, dict.fromkeys(guard.axes, sizes)), sizes.shape)
        least, greatest = size - int(holds[size::-1].argmin()) + 1, size + int(holds[size:].argmin()) - 1
        return (axis, (least, greatest)) if least < greatest else (None, (0, 0))


def _resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _first_result(model: nn.Module, given: Mapping[str, Any]) -> Tensor:
    with evaluating(copy := fresh_copy(model)):
        return next(x for x in named_outputs(copy(**given), ())[0].values() if x.dim() > 1)


def _one_row(example: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> dict[str, Any]:
    """The batch is on the first axis, or else on the second."""
    for axis in (0, 1):
        if tensors.keys() <= example.keys() and len({x.shape[axis : axis + 1] for x in tensors.values()}) == 1:
            return {**example, **{key: x.narrow(axis, 0, 1) for key, x in tensors.items()}}
    raise InputError(f"beside a source such as {name}, example_inputs may hold only the target's ids, for as many rows")
