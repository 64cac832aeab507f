"""A quantised lookup table in two forms that give the same bits.

On disk its codes are picked or turned first and dequantised last, so that any runtime reads only the rows that it
needs, and can fuse a tied head like any other product. The rewrites know the other form, which dequantises first.
"""

import onnx_ir as ir

from .editing import Builder, array_of, attributes_of, inputs_of, made_by, nodes_of, tidy


def dequantise_last(reader: ir.Node) -> None:
    """For a Gather or a Transpose of DequantizeLinear(codes [rows, width], scales)."""
    dequantise = inputs_of(reader)[0].producer()
    (codes, scales), block = inputs_of(dequantise), attributes_of(dequantise).get("block_size")
    op = Builder()
    if reader.op_type == "Gather":
        rows, steps = (op("Gather", table, reader.inputs[1]) for table in (codes, scales))
        steps = steps if block else op("Unsqueeze", steps, [-1])
        result = op("DequantizeLinear", rows, steps, axis=-1, block_size=block or codes.shape[1])
    elif block:
        turned = (op("Transpose", table, perm=[1, 0]) for table in (codes, scales))
        result = op("DequantizeLinear", *turned, axis=0, block_size=block)
    else:
        result = op("DequantizeLinear", op("Transpose", codes, perm=[1, 0]), scales, axis=1)
    op.replace(reader, [result])


def dequantise_first(model: ir.Model) -> None:
    """Undoes `dequantise_last`, where the nodes are exactly what that writes."""
    found = [(node, parts) for node in nodes_of(model, "DequantizeLinear") if (parts := _table_of(node))]
    for node, (reader, scales, block) in found:
        op, (codes, *ids) = Builder(), inputs_of(reader)
        table = op("DequantizeLinear", codes, scales, **({"axis": 1, "block_size": block} if block else {"axis": 0}))
        table.type, table.shape = node.outputs[0].type, codes.shape
        op.replace(node, [op(reader.op_type, table, *ids, **reader.attributes)])
    if found:
        tidy(model)


def _table_of(node: ir.Node) -> tuple[ir.Node, ir.Value, int | None] | None:
    """What reads the codes, the table's scales, and its block size."""
    reader = made_by(node.inputs[0], "Gather") or made_by(node.inputs[0], "Transpose")
    if reader is None or len(node.inputs) != 2:
        return None
    (codes, *ids), scales, settings = inputs_of(reader), inputs_of(node)[1], attributes_of(node)
    if (
        not codes.is_initializer()
        or len(codes.shape) != 2
        or attributes_of(reader) != ({} if ids else {"perm": (1, 0)})
    ):
        return None
    if not ids and settings == {"axis": 1}:
        return reader, scales, None
    block = settings.get("block_size")
    if settings != {"axis": -1 if ids else 0, "block_size": block}:
        return None
    if ids and (unsqueeze := made_by(scales, "Unsqueeze")):
        scales, axes = inputs_of(unsqueeze)
        if block != codes.shape[1] or not made_by(axes, "Constant") or array_of(axes).tolist() != [-1]:
            return None
        block = None
    twin = made_by(scales, reader.op_type)
    if twin is None or inputs_of(twin)[1:] != ids or attributes_of(twin) != attributes_of(reader):
        return None
    return reader, inputs_of(twin)[0], block
