"""The sequences on which a generator raises, or has no defined result, as a small graph over their ids."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from mdha.runtime.bundle.manifest import REFUSED, GraphSpec, TensorSpec

from ..capture.nodes import Partial, arguments, descendants, divisor_of, indices_of, name_of
from ..capture.refusals import line_of, refused, refused_by
from ..stateless.to_onnx import Traced, trace
from .rules.layout import RULES as MOVES
from .state import Plan

Values = dict[fx.Node, Any]

_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "convolution", "scaled_dot_product_attention"}
_PRODUCTS |= {"experts", "loop", "recurrence"}
_ON_ACTIVATIONS = (
    "checks a value that the layers compute, which a decoding step cannot do; "
    "check the ids instead, or check only while training (`if self.training:`)"
)


class Preconditions(nn.Module):
    """`forward` takes a whole sequence and any source, each [1, length], and gives a flag for each of `causes`."""

    def __init__(self, plan: Plan, sizes: list[int], shortest: int) -> None:
        """`sizes` are those of the inputs' vocabularies, and the model's own check refuses less than `shortest` ids."""
        super().__init__()
        program = self._program = plan.derived.program
        self._from_ids = descendants(program.nodes, program.inputs)
        self._costly = descendants(program.nodes, (x for x in self._from_ids if name_of(x) in _PRODUCTS))
        self._tests: list[tuple[str, list[fx.Node], Callable[[Values], Tensor]]] = []
        self._add_checks()
        self._add_ranges(sizes)
        self.raising = len(self._tests)
        """The module raises on so many of the first causes. It has a result for the others, but no meaningful one."""
        self._add_padding(plan)
        if shortest > 1:
            few = lambda values: torch.ones_like(values[program.inputs[0]]).sum() < shortest  # noqa: E731
            self._tests.append((f"its own check asks for at least {shortest} tokens", program.inputs[:1], few))
        self.causes = [cause for cause, _, _ in self._tests]
        self._needed = program.needed([node for _, nodes, _ in self._tests for node in nodes])
        self._weights = {node: f"table_{index}" for index, node in enumerate(self._needed) if node in program.constants}
        for node, name in self._weights.items():
            self.register_buffer(name, program.constants[node])

    def _add_checks(self) -> None:
        for holds, text, place in (x for x in self._program.decisions if x.is_check and x.holds in self._from_ids):
            tail = self._program.needed([holds], stop={x for x in self._costly if name_of(x) in _PRODUCTS})
            if any(map(_tests_finiteness, tail)):  # The runtime refuses logits that are not finite in any case.
                continue
            if holds not in self._costly:
                self._add(f"it fails the check at {text}" if place else text, holds, [holds], torch.logical_not)
            elif place is not None:
                raise refused_by(_ON_ACTIVATIONS, place)

    def _add_ranges(self, sizes: list[int]) -> None:
        for node in self._program.needed([self._program.logits]):
            where = f" at {place.short}" if (place := line_of(node)) else ""
            for index, least, count in indices_of(node):
                if index in self._from_ids and index not in self._costly and self._most(index, sizes) > count:
                    outside = lambda x, least=least, count=count: (x < least) | (x >= count)  # noqa: E731
                    self._add(f"an index is outside a table of {count} rows{where}", index, [index], outside)
            if (divisor := divisor_of(node)) in self._from_ids and divisor not in self._costly:
                self._add(f"a whole number is divided by zero{where}", divisor, [divisor], lambda x: x == 0)

    def _most(self, index: fx.Node, sizes: list[int]) -> float:
        """A bound above an index that is never negative, where one is plain to see."""
        while (
            name_of(index) in MOVES
            and name_of(index) != "constant_pad_nd"
            and len(self._from_ids & {*index.all_input_nodes}) == 1
        ):
            if name_of(index) in ("cat", "slice_scatter", "select_scatter", "copy"):
                break
            index = index.all_input_nodes[0]
        if index in self._program.inputs:
            return sizes[self._program.inputs.index(index)]
        divisor = index.args[1] if name_of(index) == "remainder" else None
        return divisor if isinstance(divisor, int) and divisor > 0 else np.inf

    def _add(self, cause: str, at: fx.Node, nodes: list[fx.Node], fails: Callable[[Tensor], Tensor]) -> None:
        """Where rows were picked, a test counts only if any was."""
        masks: list[Any] = [x.args[1] for x in self._program.needed([at]) if name_of(x) == "picked"]

        def test(values: Values) -> Tensor:
            return torch.stack([fails(values[at]).any(), *(values[mask].any() for mask in masks)]).all()

        self._tests.append((cause, [*nodes, *masks], test))

    def _add_padding(self, plan: Plan) -> None:
        """A query that sees no key gets whatever its mask's fill value makes of the later ones."""
        for witness in {witness.node: witness for witness in plan.padding}.values():
            if witness.node in self._costly:
                raise refused("makes its padding mask from a layer's results; make it from the ids", witness.node)
            source = witness.held.axes[0].source

            def test(values: Values, witness: Any = witness, source: bool = source) -> Tensor:
                hidden = witness.rows(values[witness.node]).amax(1) != 0
                return hidden.all() if source else hidden[0]

            cause = "the source is all padding" if source else "it starts with the padding id"
            self._tests.append((f"{cause}, which leaves attention no key; take the padding off", [witness.node], test))

    def forward(self, rows: list[Tensor]) -> Tensor:
        values: Values = {}
        given = {node: getattr(self, name) for node, name in self._weights.items()}
        _OnPickedRows(self._program.graph, self._needed, values.__setitem__, harmless=True)(
            given | dict(zip(self._program.inputs, rows, strict=True))
        )
        return torch.stack([test(values).reshape(()) for _, _, test in self._tests]).int()

    def failed(self, tokens: list[int], source: list[int] | None) -> list[int]:
        if not self._tests:
            return []
        return self([torch.tensor([ids]) for ids in (tokens, source) if ids]).nonzero()[:, 0].tolist()

    def graph(self, rows: list[Tensor], limit: int, with_source: bool = True) -> Traced | None:
        """Unless `with_source`, it takes the tokens alone."""
        if not self._tests:
            return None
        module: nn.Module = self if with_source else _WithSource(self, rows.pop())
        axes = {"tokens": "length", "source": "source_length"}
        inputs = [TensorSpec(name=name, dtype="int64", shape=[1, axis]) for name, axis in axes.items()][: len(rows)]
        spec = GraphSpec(
            file="preconditions.onnx",
            inputs=inputs,
            outputs=[TensorSpec(name=REFUSED, dtype="int32", shape=[len(self.causes)])],
            axes={str(x.shape[1]): (1, limit) for x in inputs},
            checks=self.causes,
        )
        return Traced(trace(module, rows, inputs, [REFUSED]), spec)


class _WithSource(nn.Module):
    def __init__(self, checks: Preconditions, source: Tensor) -> None:
        super().__init__()
        self.checks, self.source = checks, source

    def forward(self, rows: list[Tensor]) -> Any:
        return self.checks([*rows, self.source])


class _OnPickedRows(Partial):
    """A row that was not picked repeats one that was, so it fails no test by itself."""

    def compute(self, node: fx.Node) -> Any:
        if name_of(node) not in ("picked", "placed"):
            return super().compute(node)
        rows, mask = arguments(node, self.env)[0]
        mask = mask.reshape(-1)
        places = torch.where(mask, torch.arange(mask.shape[0]), mask.int().argmax())
        return rows[places] if name_of(node) == "picked" else rows


def _tests_finiteness(node: fx.Node) -> bool:
    itself = name_of(node) in ("eq", "ne") and node.args[0] is node.args[1]
    return itself or name_of(node) in ("isnan", "isinf", "isfinite")
