"""A loop over the tokens as ONNX's Scan. Only the terms that depend on what it carries are inside."""

from typing import Any

import onnx_ir as ir
from torch import Tensor

from mdha.runtime.graph.expansions import EXPANSIONS

from ..capture.places import Place
from ..stateless.exact import make_exact
from .emit import Domain, Writer
from .ir import Term
from .onnx_ops import onnx_type


class _BodyWriter(Writer):
    """Its values are [batch, 1, channels]. What it reads from outside becomes an input that is scanned."""

    length = 1

    def __init__(self, outer: Writer, term: Term, name: str) -> None:
        self._outer, self._term, self._name = outer, term, name
        self.scanned: dict[ir.Value, ir.Value] = {}
        tokens, places = (self.row_of(x, ir.DataType.INT64) for x in (outer.given["tokens"], outer.places))
        super().__init__(outer.plan, outer.graph, {"tokens": tokens}, places)
        self.state = ir.val(f"{name}/before", ir.DataType.FLOAT, ["batch", 1, len(term.data["carried"])])

    def row_of(self, x: ir.Value, dtype: ir.DataType, *width: int) -> ir.Value:
        if x not in self.scanned:
            self.scanned[x] = ir.val(f"{self._name}/input_{len(self.scanned)}", dtype, ["batch", 1, *width])
        return self.scanned[x]

    def home(self, term: Term, domain: Domain) -> tuple[ir.Value, int, int]:
        carried = self._term.data["carried"]
        if term.kind == "carried" and term in self._term.data["inner"]:
            return self.state, int((carried == term.base).nonzero()), len(carried)
        if term in self._term.data["inner"]:
            return super().home(term, domain)
        value, start, width = self._outer.home(term, domain)
        return self.row_of(value, onnx_type(term.dtype), width), start, width

    def composite(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return EXPANSIONS[kind, 1](self.op, *inputs, **attributes)[0]

    def weight(self, tensor: Tensor, name: str) -> ir.Value:
        return self._outer.weight(tensor, name)

    def name_nodes(self, module: str, place: Place | None = None) -> None:
        super().name_nodes(f"{self._name}/{module}", place)


def write_scan(outer: Writer, term: Term, name: str) -> tuple[ir.Value, ir.Value]:
    """The results, and the state `name` after each row's last real token."""
    body, op = _BodyWriter(outer, term, name), outer.op
    for inner in sorted(term.data["inner"], key=lambda x: x.base):
        body.home(inner, "tokens")

    def is_real() -> ir.Value:
        steps = op("Range", 0, op("Gather", op("Shape", outer.given["tokens"]), 1), 1)
        return op("Less", op("Unsqueeze", steps, [0, 2]), op("Unsqueeze", outer.given["counts"], [1, 2]))

    real = body.row_of(outer.once("real tokens", is_real), ir.DataType.BOOL, 1)
    outputs = [
        body.op("Where", real, body.value(term.data["next"]), body.state),
        body.op("Identity", body.value(term.data["result"])),
    ]
    outputs[0].type, outputs[1].type = ir.TensorType(ir.DataType.FLOAT), ir.TensorType(onnx_type(term.dtype))
    body.name_nodes("")
    scanned = {x: row for x, row in body.scanned.items() if row.uses()}
    graph = ir.Graph([body.state, *scanned.values()], outputs, nodes=body.op.nodes, name=f"{name}/token")
    make_exact(ir.Model(graph, ir_version=0), graph.inputs, nan=False)
    rows, axes = (
        [op("Unsqueeze", x, [2]) for x in scanned],
        {"scan_input_axes": [1] * len(scanned), "scan_output_axes": [1]},
    )
    state, results = op.many("Scan", 2, outer.given[name], *rows, body=graph, num_scan_inputs=len(rows), **axes)
    return op("Squeeze", results, [2]), state
