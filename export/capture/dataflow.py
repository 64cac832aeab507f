"""Watching one eager run: which inputs each tensor comes from, and what the code does with them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .module_copy import fresh_copy
from .places import Place, module_paths, own_place
from .tracing import evaluating

Call = Callable[[nn.Module, Mapping[str, Tensor]], Any]

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_READS = (
    "__bool__",
    "__contains__",
    "equal",
    "allclose",
    "item",
    "__int__",
    "__index__",
    "__float__",
    "tolist",
    "numpy",
)
_MOST_CONSTANTS = 64


class Lookup(NamedTuple):
    """A table of `rows` that an input's values pick from."""

    input: str
    rows: int
    direct: bool
    """Whether the values are the index as they come."""


Tags = frozenset[str | Lookup]


class Read(NamedTuple):
    """Python took a value that depends on the inputs out of a tensor, or gave one to `.data`."""

    place: Place
    how: str
    whole: bool
    """Whether the tensor held whole numbers or truth values."""


@dataclass
class Dataflow:
    module: nn.Module
    """The copy that ran."""
    result: Any = None
    steps: dict[Place | str, Place | None] = field(default_factory=dict)
    """The lines that computed with the inputs, and the modules whose weights they read, each with its line."""
    reads: list[Read] = field(default_factory=list)
    constants: set[int] = field(default_factory=set)
    """The whole numbers that met an input's."""
    side_by_side: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of inputs whose embeddings first met token by token, and not in a product."""
    looked_up: set[str] = field(default_factory=set)
    """The inputs that pick from a weight, or that are an index as they come."""
    wrote_weights: bool = False
    """With values that do not come from the inputs."""
    _tags: dict[StorageWeakRef, Tags] = field(default_factory=dict)

    def tags(self, x: Tensor) -> Tags:
        return self._tags.get(_storage(x), frozenset()) if x.layout == torch.strided else frozenset()

    def lookups(self, x: Tensor) -> list[Lookup]:
        return sorted(tag for tag in self.tags(x) if isinstance(tag, Lookup))


def observe(module: nn.Module, call: Call, inputs: Mapping[str, Tensor]) -> Dataflow:
    """Runs `call` on a copy of the module and of the inputs. Whatever it raises is raised."""
    found, inputs = Dataflow(fresh_copy(module)), {name: x.clone() for name, x in inputs.items()}
    found._tags = {_storage(x): frozenset([name]) for name, x in inputs.items()}
    operators = _Operators(found, {_storage(x) for x in inputs.values()})
    with evaluating(found.module), _Methods(found, operators), operators:
        found.result = call(found.module, inputs)
    return found


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _tensors(x: Any) -> list[Tensor]:
    return [y for y in tree_leaves(x) if isinstance(y, Tensor) and y.layout == torch.strided and not y.is_nested]


def _whole(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _inputs_looked_up(tags: Iterable[str | Lookup]) -> set[str]:
    return {tag.input for tag in tags if isinstance(tag, Lookup)}


class _Operators(TorchDispatchMode):
    def __init__(self, found: Dataflow, plain: set[StorageWeakRef]) -> None:
        super().__init__()
        self._found, self._plain, self.paths = found, plain, module_paths(found.module)
        owners = {_storage(x): name for name, x in found.module.named_parameters()}
        self.owners = {key: re.sub(r"(^|\.)(parametrizations\..*|[^.]*)$", "", name) for key, name in owners.items()}
        self.decided: Tags = frozenset()
        """The inputs that Python has read, on which all that follows may depend."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, found = func(*args, **kwargs or {}), self._found
        name, operands = func.overloadpacket.__name__, _tensors((args, kwargs))
        if func.is_view or name.endswith("_like") or name.startswith("new_"):
            return result
        each = [found.tags(x) for x in operands]
        tags = frozenset().union(*each)
        if func._schema.is_mutable and operands and _storage(operands[0]) in self.owners and not tags:
            found.wrote_weights = True
        if tags and name != "clone":
            self._note(name, args, operands, each)
            tags |= self._lookups(name, operands, each)
        for x in _tensors(result):
            if tags or (self.decided and any(each)):
                found._tags[_storage(x)] = tags | self.decided
            if name in ("clone", "_to_copy") and _storage(operands[0]) in self._plain:
                self._plain.add(_storage(x))
            elif func._schema.is_mutable:
                self._plain.discard(_storage(x))
        return result

    def _note(self, name: str, args: Any, operands: list[Tensor], each: list[Tags]) -> None:
        found, place = self._found, own_place(self.paths)
        weights = [self.owners[key] for key in map(_storage, operands) if key in self.owners]
        steps: list[Place | str] = [*weights, place] if place else [*weights]
        for step in steps:
            found.steps.setdefault(step, place)
        sources = [names for names in map(_inputs_looked_up, each) if names]
        if name not in _PRODUCTS and "attention" not in name:
            found.side_by_side |= {(a, b) for x, y in permutations(sources, 2) for a in x - y for b in y - x}
        if any(tags and _whole(x) for x, tags in zip(operands, each, strict=True)):
            found.constants |= {int(x) for x in args[1:3] if type(x) in (int, float) and abs(x) < 2**62}
            for x in (x for x, tags in zip(operands, each, strict=True) if not tags and _whole(x)):
                found.constants |= _notable(x.flatten(), looked_up=name in ("index", "gather") and x is operands[0])

    def _lookups(self, name: str, operands: list[Tensor], each: list[Tags]) -> Tags:
        """A table that is indexed, or a row that `one_hot` fills."""
        if name.removesuffix("_") not in ("embedding", "index", "index_select", "gather", "scatter") or each[0]:
            return frozenset()
        if not operands[0].is_floating_point() and not name.startswith("scatter"):
            return frozenset()
        rows = operands[0].shape[-1 if name.startswith("scatter") else 0]
        lookups = frozenset(
            Lookup(tag, rows, _storage(x) in self._plain)
            for x, tags in zip(operands[1:], each[1:], strict=True)
            if not _inputs_looked_up(tags)
            for tag in tags
            if isinstance(tag, str)
        )
        self._found.looked_up |= {x.input for x in lookups if x.direct or _storage(operands[0]) in self.owners}
        return lookups


def _notable(values: Tensor, looked_up: bool) -> set[int]:
    """A list's few values. Of a table with an entry for each id, the few places where it changes."""
    found = (values[1:] != values[:-1]).nonzero()[:, 0] + 1 if looked_up else values.unique()
    return set(map(int, found.tolist())) if len(found) <= _MOST_CONSTANTS else set()


class _Methods(TorchFunctionMode):
    """What no operator shows."""

    def __init__(self, found: Dataflow, operators: _Operators) -> None:
        super().__init__()
        self._found, self._operators = found, operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, found = getattr(func, "__name__", ""), self._found
        name = "data" if name == "__set__" and func.__self__ is Tensor.data else name
        if name == "data" and isinstance(args[0], nn.Parameter):
            found.wrote_weights |= not found.tags(args[1])
        elif name == "data" or name in _READS:
            tags = frozenset().union(*map(found.tags, _tensors(args)))
            if tags and (place := own_place(self._operators.paths)):
                found.reads.append(Read(place, name, _whole(args[0])))
                if not (place.only_checks or place.only_reports):
                    self._operators.decided |= {tag for tag in tags if isinstance(tag, str)}
        return func(*args, **kwargs or {})
