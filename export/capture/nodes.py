"""Reading and running the nodes of a traced graph."""

import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
BY_SHAPE = {"empty_like", "full_like"}


def name_of(node: fx.Node) -> str:
    """An operator's name, the same for its overloads and its in-place form."""
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target)).removesuffix("_")


def is_scalar(node: fx.Node) -> bool:
    symbolic = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return symbolic and node.target is not operator.getitem


def descendants(nodes: Iterable[fx.Node], inputs: Iterable[fx.Node], by_shape: bool = False) -> set[fx.Node]:
    """The nodes that depend on these inputs' values, or `by_shape` on their shapes too."""
    found = set(inputs)
    for node in nodes:
        if (by_shape or name_of(node) not in ("sym_size", *BY_SHAPE)) and found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def ancestors(nodes: Sequence[fx.Node], wanted: Iterable[fx.Node], stop: Collection[fx.Node] = ()) -> list[fx.Node]:
    """What it takes to compute `wanted`, in order."""
    found = set(wanted)
    for node in reversed(nodes):
        if node in found and node not in stop:
            found.update(node.all_input_nodes)
    return [node for node in nodes if node in found]


def arguments(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    return fx.node.map_arg((node.args, node.kwargs), values.__getitem__)


def call(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = arguments(node, values)
    # Strides at other lengths may not allow the view that the trace could take.
    target: Any = aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
    if target is aten.scaled_dot_product_attention.default and len(args) > 3 and _is_causal(args[3]):
        args = (*args[:3], None, *(args[4:5] or [0.0]), True)  # The kernel then skips the half that is masked.
    return target(*args, **kwargs)


def _is_causal(mask: Any) -> bool:
    if (
        type(mask) is not Tensor
        or mask.dtype != torch.bool
        or mask.dim() < 2
        or not 256 < mask.shape[-1] == mask.shape[-2]
    ):
        return False
    return mask.numel() == mask.shape[-1] ** 2 and torch.equal(mask, torch.ones_like(mask).tril_())


def indices_of(node: fx.Node) -> list[tuple[fx.Node, int, int]]:
    """Each whole-number index along an axis of fixed size, with its least value and that size."""
    name, args = name_of(node), list[Any](node.args)
    if name not in ("embedding", "index", "index_select", "gather"):
        return []
    pairs = enumerate(args[1]) if name == "index" else [(0, args[1])] if name == "embedding" else [args[1:3]]
    sized = [(x, args[0].meta["val"].shape[dim]) for dim, x in pairs if x and x.meta["val"].dtype != torch.bool]
    return [(x, -size * (name == "index"), size) for x, size in sized if isinstance(size, int)]


def divisor_of(node: fx.Node) -> Any:
    """Of a division of whole numbers, which raises at zero."""
    divides = name_of(node) in ("div", "remainder", "fmod", "floor_divide") and isinstance(node.args[1], fx.Node)
    whole = divides and isinstance(node.meta["val"], Tensor) and not node.meta["val"].is_floating_point()
    return node.args[1] if whole and isinstance(node.args[1].meta["val"], Tensor) else None  # type: ignore[union-attr]


class Partial(fx.Interpreter):
    """Runs only the `needed` nodes of a graph, and shows each one's value to `see`.

    If it is `harmless`, no index or divisor raises. An index is then clamped, as in the step graph.
    """

    def __init__(
        self, graph: fx.Graph, needed: Iterable[fx.Node], see: Callable[[fx.Node, Any], None], harmless: bool
    ) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self._needed, self._see, self._harmless = set(needed), see, harmless

    def __call__(self, given: Mapping[fx.Node, Any]) -> None:
        deque(self.steps(given), maxlen=0)

    def steps(self, given: Mapping[fx.Node, Any]) -> Iterator[fx.Node]:
        """Pauses before each needed node, so that its value can still be added to `given`."""
        for node in self.graph.nodes:
            if node in self._needed:
                yield node
                self.env[node] = given[node] if node in given else self.compute(node)
                self._see(node, self.env[node])
            for done in self.user_to_last_uses.get(node, ()):
                self.env.pop(done, None)

    def compute(self, node: fx.Node) -> Any:
        if not self._harmless:
            return call(node, self.env)
        safe = {index: self.env[index].clamp(-count, count - 1) % count for index, _, count in indices_of(node)}
        if divisor := divisor_of(node):
            safe[divisor] = torch.where(self.env[divisor] == 0, 1, self.env[divisor])
        return call(node, {x: self.env[x] for x in node.all_input_nodes} | safe)
