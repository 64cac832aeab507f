"""Running a trace beside the module's own pass, on that pass's products with the weights.

The gate's reference needs both. Only the cheap steps between a product and a state are then done twice.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from ..capture.nodes import Partial, name_of
from ..capture.program import Program

_WEIGHT_AT = {"linear": 1, "mm": 1, "addmm": 2}
_HAS_BIAS = {torch.ops.aten.mm.default: False, torch.ops.aten.addmm.default: True}
Product = tuple[int, int, bool]
"""The address and the size of its weights, and whether it adds a bias."""


@contextmanager
def following(
    program: Program, wanted: Collection[fx.Node], rows: list[Tensor], see: Callable[[fx.Node, Any], None]
) -> Iterator[None]:
    """`Program.run` on `rows`, while the block runs the module on them. Products that it skips are computed after."""
    left, given = set(wanted), dict[fx.Node, Any](zip(program.inputs, rows, strict=True))

    def show(node: fx.Node, value: Any) -> None:
        if node in left:
            left.remove(node)
            see(node, value)

    products = _products(program)
    needed = set(program.needed(wanted, stop=set(products.values())))
    awaited = {product: node for product, node in products.items() if node in needed}
    interpreter = Partial(program.graph, needed, show, harmless=bool(program.picks))
    with _Feeding(interpreter, program.constants | given, awaited, rows[0].shape[1]):
        yield
    program.run(set(left), given, show)


def _products(program: Program) -> dict[Product, fx.Node]:
    """Those of each token by weights that no other one uses. A view of a weight is left out."""
    found: list[tuple[Product, fx.Node]] = []
    for node in (node for node in program.nodes if name_of(node) in _WEIGHT_AT):
        if (weight := program.constants.get(node.args[_WEIGHT_AT[name_of(node)]])) is not None:
            found.append(((weight.data_ptr(), weight.numel(), len(node.all_input_nodes) > 2), node))
    uses, length = Counter(product[0] for product, _ in found), program.inputs[0].meta["val"].shape[1]
    return {
        product: node
        for product, node in found
        if uses[product[0]] == 1 and [str(n) for n in node.meta["val"].shape[:-1] if str(n) != "1"] == [str(length)]
    }


class _Feeding(TorchDispatchMode):
    def __init__(
        self, interpreter: Partial, given: dict[fx.Node, Any], awaited: Mapping[Product, fx.Node], length: int
    ) -> None:
        super().__init__()
        self._given, self._awaited, self._length = given, dict(awaited), length
        self._steps = interpreter.steps(given)
        self._next = next(self._steps, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _HAS_BIAS and len(result) == self._length:
            product = args[-1].data_ptr(), args[-1].numel(), _HAS_BIAS[func]
            if (node := self._awaited.pop(product, None)) and node is not self._next:
                self._awaited.clear()  # The module took another way to an earlier one, and the trace cannot go on.
            elif node:
                shape = [n if isinstance(n, int) else self._length for n in node.meta["val"].shape]
                self._given[node] = result.reshape(shape).clone()  # The module may go on to change it in place.
                self._advance()
        return result

    def _advance(self) -> None:
        waiting = set(self._awaited.values())
        while self._next is not None and self._next not in waiting:
            done, self._next = self._next, next(self._steps, None)
            self._given.pop(done, None)
