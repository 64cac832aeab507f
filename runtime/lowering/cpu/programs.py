"""Turning runs of nodes into programs for mdha's own CPU kernels."""

import copy
from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from mdha.plugins.arena import PANEL, Matrix
from mdha.plugins.program import Kind, Role, Rows, View

from ...graph.composites import DOMAIN
from ...graph.editing import IN_FP16, array_of, attributes_of, inputs_of, made_by, tidy
from ..matmuls import MatMul, expert_matmuls, matmuls_of
from .emit import PackedInputs, Target, Writer
from .packed import lower_composite
from .per_token import lower_per_token

_WHOLE_COLUMN_GROUP = 32  # Where a column has one scale, activations are still rounded in groups.


def lower_to_programs(model: ir.Model, target: Target, keep: Collection[str], packed: PackedInputs | None) -> int:
    """Returns how many matmuls it took. Without `packed`, it takes only them and what follows them."""
    writer = Writer(model, target, keep, packed)
    sites = {site.product: site for site in matmuls_of(model)}
    tied = {site.weights[0]: site for site in sites.values() if site.transposed}
    experts = {site.product: site for site in expert_matmuls(model)}

    def lower(node: ir.Node) -> bool:
        if node in sites:
            return _matmul(writer, sites[node])
        if node in experts:
            return _experts(writer, experts[node])
        if node.domain == DOMAIN:
            return lower_composite(writer, node)
        if node.op_type == "Gather" and _lookup(writer, node, tied):
            return True
        return not node.domain and bool(packed or waits(node)) and lower_per_token(writer, node)

    def waits(node: ir.Node) -> bool:
        subgraphs = any(x.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) for x in node.attributes.values())
        return subgraphs or any(value in writer.views for value in node.inputs)

    for node in list(model.graph):
        if node not in writer.taken and not lower(node) and waits(node):
            writer.close(node)
            lower(node)
    writer.close(None)
    tidy(model)
    return len(sites)


def _matmul(writer: Writer, site: MatMul) -> bool:
    source, program = inputs_of(site.product)[0], writer.program
    layout = writer.layout(source)
    if layout is None or layout[1] != (site.inputs,):
        layout = Rows(source, 1), (site.inputs,)
    if (x := writer.read(source, layout)) is None:
        return False
    bias, matrix = program.constant(array_of(site.bias)) if site.bias else None, _packed(writer, site)
    x = _input_for(writer, matrix, x)
    y = program.add(Kind.MATMUL, x.rows, [site.outputs], matrix.numbers, x=x, a=program.weights(matrix.offset), b=bias)
    return writer.take(list(dict.fromkeys([site.product, site.last])), y)


def _input_for(writer: Writer, matrix: Matrix, x: View) -> View:
    width = matrix.quantized_width * (x.width // matrix.inputs) if matrix.group else 0
    quantize = partial(writer.program.add, Kind.QUANTIZE, x.rows, [width], matrix.numbers, x=x)
    return writer.once((x, matrix.inputs, matrix.group, matrix.bits), quantize) if width else x


def _experts(writer: Writer, site: MatMul) -> bool:
    (source, ids, _), settings, program = inputs_of(site.product), attributes_of(site.product), writer.program
    count, slots = settings["count"], settings["slots"]
    shape = (site.inputs * (1 if settings["shared"] else slots),)
    rows = layout[0] if (layout := writer.layout(source)) and layout[1] == shape else Rows(source, 1)
    if (x := writer.read(source, (rows, shape))) is None:
        return False
    matrix, chosen = _packed(writer, site, count), program.input(Role.IDS, ids, rows, [slots], count)
    operands = {"x": _input_for(writer, matrix, x), "a": program.weights(matrix.offset), "b": chosen}
    y = program.add(Kind.EXPERTS, rows, [slots * settings["outputs"]], (*matrix.numbers, count), (), **operands)
    return writer.take([site.product], y)


def _lookup(writer: Writer, node: ir.Node, tied: dict[ir.Value, MatMul]) -> bool:
    """Rows of a table that a matmul has packed already."""
    table, ids = inputs_of(node)
    dequantise = made_by(table, "DequantizeLinear")
    weights = inputs_of(dequantise) if dequantise else [table]
    site = tied.get(weights[0])
    if site is None or site.weights != weights or attributes_of(node).get("axis", 0) or ids.dtype != ir.DataType.INT64:
        return False
    settings = attributes_of(dequantise) if dequantise else {"axis": 0}
    if (settings.get("axis"), settings.get("block_size")) != (int(bool(site.block)), site.block):
        return False
    matrix, program = _packed(writer, site), writer.program
    x = program.input(Role.IDS, ids, Rows(ids), number=matrix.columns)
    numbers, packed = (*matrix.numbers, matrix.columns), program.weights(matrix.offset)
    return writer.take([node], program.add(Kind.LOOKUP, x.rows, [matrix.inputs], numbers, x=x, a=packed))


def _packed(writer: Writer, site: MatMul, experts: int = 1) -> Matrix:
    arena, group = writer.target.arena, site.block or _WHOLE_COLUMN_GROUP
    tensors = [value.meta.get(IN_FP16, value.const_value) for value in site.weights]
    spare = -(site.outputs // experts) % PANEL * (experts > 1)  # Each expert starts a panel.
    outputs = site.outputs + experts * spare

    def read(index: int = 0) -> np.ndarray:
        tensor = tensors[index]
        assert tensor is not None
        # A mapping of its own goes with the array, so that loading holds one matrix twice at most.
        array = (copy.copy(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor).numpy()
        if spare:
            rows = array.reshape(experts, len(array) // experts, -1)
            array = np.concatenate([rows, np.zeros((experts, spare, rows.shape[2]), rows.dtype)], 1).reshape(
                outputs, -1
            )
        return array.T if site.transposed else array

    def read_scales() -> np.ndarray:
        return np.broadcast_to(read(1), (-(-site.inputs // group), outputs))

    def pack() -> Matrix:
        if site.bits == 32:
            return arena.add_floats(site.inputs, outputs, read, 16 if IN_FP16 in site.weights[0].meta else 32)
        return arena.add_integers(site.inputs, group, site.bits, read, read_scales)

    return writer.once((*site.weights, site.transposed, site.block, experts), pack)
