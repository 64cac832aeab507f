"""logits -> their largest, their log-sum-exp and those of given ids, so that a step need not bring them all back."""

import numpy as np
import onnx_ir as ir

from ...graph.editing import Builder

MOST_TOP = 256
"""The largest `top_k` that a shortlist serves."""
SIZE = 384
"""The rest is room for ties and banned ids. At 8 bytes each, a row stays under 4 KB."""
OUTPUTS = ("top_ids", "top_logits", "totals", "target_logits")
"""The last are the logits of the new input "targets", which has the shape of "select"."""


def output_shapes(selected: tuple[int, ...], vocab_size: int) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """With their types, for a `select` of this shape."""
    listed, wide = (*selected, min(SIZE, vocab_size)), np.dtype("float32")
    added = (listed, np.dtype("int32")), (listed, wide), (selected, wide), (selected, wide)
    return {"logits": ((*selected, vocab_size), wide)} | dict(zip(OUTPUTS, added, strict=True))


def add_shortlist(model: ir.Model, vocab_size: int) -> None:
    """The logits stay an output, which stays on the device."""
    graph, op = model.graph, Builder()
    logits = next(value for value in graph.outputs if value.name == "logits")
    select = next(value for value in graph.inputs if value.name == "select")
    graph.inputs.append(targets := ir.Value(name="targets", type=select.type, shape=select.shape))
    largest, ids = op.many("TopK", 2, logits, [min(SIZE, vocab_size)], axis=2)
    peak = op("Slice", largest, [0], [1], [2])
    total = op("Add", op("Log", op("ReduceSum", op("Exp", op("Sub", logits, peak)), [2])), peak)
    chosen = op("GatherElements", logits, op("Unsqueeze", targets, [2]), axis=2)
    results = op("Cast", ids, to=ir.DataType.INT32), largest, op("Squeeze", total, [2]), op("Squeeze", chosen, [2])
    for name, value in zip(OUTPUTS, results, strict=True):
        value.name, value.dtype = name, ir.DataType.INT32 if name == "top_ids" else ir.DataType.FLOAT
    op.name_nodes("shortlist")
    graph.extend(op.nodes)
    graph.outputs.extend(results)
