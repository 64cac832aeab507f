"""Keeping in a trace what the model's Python decided from a tensor's values.

Each such decision becomes an `_assert_async` node, on a tensor that is true wherever Python would decide as it did
while it was traced. A decision whose other side only raises is a check. Any other is a branch.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .guards import Condition, evaluate, torch_operator
from .nodes import name_of
from .places import Place, own_place

_CONVERSIONS: dict[str, Any] = {"item": lambda x: x, "__bool__": bool, "is_nonzero": bool, "__contains__": bool}
_CONVERSIONS |= {"equal": bool, "allclose": bool, "__int__": int, "__index__": int, "__float__": float}


class Decision(NamedTuple):
    holds: fx.Node
    """A tensor of one value."""
    text: str
    """What a request that fails it is told."""
    place: Place | None

    @property
    def is_check(self) -> bool:
        return self.place is None or self.place.only_checks


def decisions(graph: fx.Graph, places: Mapping[str, Place]) -> list[Decision]:
    """`places` is `Trace.places`. The graph may have been decomposed since."""
    asserts = [node for node in graph.nodes if name_of(node) == "_assert_async"]
    texts = [str(node.args[1]) if len(node.args) > 1 else "an assertion fails" for node in asserts]
    return [Decision(node.args[0], text, places.get(text)) for node, text in zip(asserts, texts, strict=True)]


class Reads(TorchFunctionMode):
    """Notes the tensor behind each value that Python takes out of one, by the symbol that stands for that value."""

    def __init__(self, places: set[Place]) -> None:
        super().__init__()
        self._places = places
        self._tensors: dict[Any, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (name in _CONVERSIONS or name == "tolist") and (place := own_place()):
            self._places.add(place)
        if name not in _CONVERSIONS or not hasattr(args[0], "fake_mode"):
            return func(*args, **kwargs)
        x = args[0]
        if name in ("equal", "allclose"):
            if name == "equal" and x.shape != args[1].shape:
                return False
            x = (torch.eq if name == "equal" else torch.isclose)(*args, **kwargs).all()
        elif name == "__contains__":
            x = (x == args[1]).any()
        value = x.item()
        if hasattr(value, "node") and len(symbols := value.node.expr.free_symbols) == 1:
            self._tensors.setdefault(next(iter(symbols)), x.reshape(()).to(torch.float64, copy=True))
        return _CONVERSIONS[name](value)

    def keep(self, decision: Condition, sizes: Mapping[Any, Any], text: str) -> bool:
        """Adds its node to the trace. It cannot if the decision is on the size of what a mask picked, say."""
        if not decision.expr.free_symbols <= self._tensors.keys() | sizes.keys():
            return False
        values = {
            x.name: self._tensors[x] if x in self._tensors else torch.scalar_tensor(sizes[x], dtype=torch.float64)
            for x in decision.expr.free_symbols
        }
        torch._assert_async(evaluate(decision.expr, values, torch_operator), text)
        return True
