"""A generator's graph as a packed step: one row of tokens from many sequences, and state that stays where it is."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mdha.plugins import native
from mdha.plugins.program import Kind, Role, Rows, View

from ...bundle.manifest import StateSpec
from ...graph.composites import DOMAIN, MEMBER
from ...graph.editing import Builder, array_of, attributes_of, inputs_of, made_by, nodes_of, tidy
from ...graph.recurrence import DECAYS
from ..emulation import NARROW
from .emit import PackedInputs, Writer, constant, is_constant

PLACES, SEGMENTS = "mdha.places", "mdha.segments"
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where")
_ATTENTIONS = ("Attention", "SinkAttention")
STATEFUL = ("CausalConv", "CacheWrite", "CrossAttention", "Recurrence", *_ATTENTIONS)

# Who may read what differs between the rows of a batch, and as which of its inputs.
_STEP_READERS = {
    "positions": {("Positions", 1), ("CacheWrite", 2)},
    "counts": {("CausalConv", 2), ("Recurrence", 4)},
    "source_counts": {("CrossAttention", 3)},
    "source_window": {("CrossAttention", 4)},
}
_STATE_READERS = {
    "conv": {("CausalConv", 1)},
    "recurrent": {("Recurrence", 3)},
    "key": {("CacheWrite", 0)},
    "value": {("CacheWrite", 0)},
    "cross_key": {("CrossAttention", 1)},
    "cross_value": {("CrossAttention", 2)},
}


def is_simulated(model: ir.Model) -> bool:
    return any(value.dtype in NARROW for node in model.graph for value in node.outputs)


def obstacles(model: ir.Model, state: Sequence[StateSpec]) -> list[str]:
    """What keeps a lifted graph from packed steps, each as a node's name and the reason."""
    return list(dict.fromkeys(f"{_name(node)} {reason}" for node, reason in _obstacles(model, state)))


def _name(node: ir.Node) -> str:
    return node.metadata_props.get(MEMBER) or node.name or node.op_type


def _obstacles(model: ir.Model, state: Sequence[StateSpec]) -> Iterator[tuple[ir.Node, str]]:
    inputs = {value.name or "": value for value in model.graph.inputs}
    allowed = _STEP_READERS | {spec.name: _STATE_READERS[spec.role] for spec in state}
    for name, readers in allowed.items():
        for node, index in inputs[name].uses() if name in inputs else ():
            if node.domain != DOMAIN or (node.op_type, index) not in readers:
                yield (
                    node,
                    "works on a sequence's state, and is no convolution, attention or recurrence that mdha fuses",
                )
    specs = {inputs[spec.name]: spec for spec in state if spec.name in inputs}
    for node in (node for node in model.graph if node.domain == DOMAIN):
        operands = inputs_of(node)
        if any(node.op_type == kind and operands[at] is not inputs.get(name) for name, kind, at in _wired()):
            yield node, "does not take the step's own positions and counts"
        if node.op_type == "Positions" and operands[0] is not inputs["tokens"]:
            yield node, "does not count the step's own tokens"
        if node.op_type in STATEFUL:
            yield from ((node, reason) for reason in _reasons(node, specs, inputs.get("window")))


def _wired() -> Iterator[tuple[str, str, int]]:
    return ((name, kind, at) for name, readers in _STEP_READERS.items() for kind, at in readers)


def _reasons(node: ir.Node, specs: dict[ir.Value, StateSpec], window: ir.Value | None) -> Iterator[str]:
    operands = inputs_of(node)
    if node.op_type in _ATTENTIONS:
        mask = made_by(operands[4], "Mask")
        if not mask or not made_by(mask.inputs[0], "Positions") or not mask.inputs[1] is operands[3] is window:
            yield "has a mask that is neither causal nor a sliding window"
        elif not all(map(is_constant, inputs_of(mask)[2:])):
            yield "has ALiBi slopes that are not constant"
        if not all(made_by(cache, "CacheWrite") for cache in operands[1:3]):
            yield "does not read its keys and values straight from a cache"
        return
    held = {"CausalConv": operands[1:2], "CacheWrite": operands[:1], "CrossAttention": operands[1:3]}.get(
        node.op_type, operands[3:4]
    )
    if not all(value in specs for value in held):
        yield "has state that the manifest does not declare"
        return
    spec, result = specs[held[0]], node.outputs[-1]
    if spec.output and (len(held[0].uses()) > 1 or result.name != spec.output):
        yield "shares its state with another node, or does not write it back"
    if spec.whole:
        if result.uses():
            yield "has state that another node reads"
        if (size := attributes_of(node).get("key_size", 0)) > native.MAX_KEY_SIZE:
            yield f"has keys of size {size}, and the kernels take up to {native.MAX_KEY_SIZE}"
        if node.op_type == "CausalConv" and not all(is_constant(value) for value in operands[3:] if value):
            yield "has weights that are computed, and not stored"
        return
    if (size := max(specs[value].shape[2] for value in held)) > native.MAX_HEAD_SIZE:
        yield f"has heads of size {size}, and the kernels take up to {native.MAX_HEAD_SIZE}"
    if spec.shape[1] % native.KEY_TILE:
        yield f"has a cache whose capacity is no multiple of {native.KEY_TILE}"
    wanted = [(DOMAIN, kind, 1 if spec.role == "key" else 2) for kind in _ATTENTIONS]
    if spec.output and any((reader.domain, reader.op_type, at) not in wanted for reader, at in result.uses()):
        yield f"has a cache that is read as something other than the {spec.role}s of an attention"


def pack(model: ir.Model, state: Sequence[StateSpec], kv_dtype: ir.DataType) -> PackedInputs:
    """Gives the graph a packed step's inputs and outputs. It runs again once its stateful nodes are lowered."""
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs}
    places, segments = ir.val(PLACES, ir.DataType.INT64), ir.val(SEGMENTS, ir.DataType.INT64)
    places.shape = inputs["tokens"].shape
    graph.inputs.extend([places, segments])
    packed = PackedInputs(inputs["tokens"], inputs["select"], places, segments)
    _name_token_axes(model, packed)
    for node in nodes_of(model, "Positions", DOMAIN):
        node.outputs[0].replace_all_uses_with(places)
    for node in nodes_of(model, "Reshape"):  # Reading a tensor's shape would end its program there.
        before, after = packed.layout(inputs_of(node)[0]), packed.layout(node.outputs[0])
        if before and after and before[0] == after[0]:
            op = Builder()
            op.replace(node, [op("Reshape", node.inputs[0], [0, 0, *after[1]])])
    for spec in (spec for spec in state if spec.name in inputs):
        value = inputs[spec.name]
        value.meta["shape"], value.shape = tuple(spec.shape), None
        value.type = ir.TensorType(ir.DataType.FLOAT if spec.whole else kv_dtype)
    written = {spec.output for spec in state}
    for value in [value for value in graph.outputs if value.name in written]:
        graph.outputs.remove(value)
    tidy(model)
    return packed


def _name_token_axes(model: ir.Model, step: PackedInputs) -> None:
    """Shape inference gives the first two axes new names after a convolution, or where it cannot match two."""
    known: dict[tuple[int, str], Any] = {}
    for node in model.graph:
        for value in (value for value in node.outputs if value.shape is not None and len(value.shape) >= 2):
            dims, like = list(value.shape or ()), None
            if node.domain == DOMAIN and node.op_type not in ("Mask", "CacheWrite") and value is node.outputs[0]:
                like = step.select if node.op_type == "SelectRows" else step.tokens
            elif node.op_type in _BROADCASTING:
                alike = [x.shape[:2] for x in node.inputs if x and x.shape is not None and len(x.shape) == len(dims)]
                like = next((x for x in (step.tokens, step.select) if x.shape and x.shape[:2] in alike), None)
            for axis, size in enumerate(dims[:2]):
                if isinstance(size, ir.SymbolicDim):
                    dims[axis] = like.shape[axis] if like and like.shape else known.get((axis, str(size)), size)
                    if size.value is not None:
                        known[axis, str(size)] = dims[axis]
            value.shape = ir.Shape(dims)


def lower_composite(writer: Writer, node: ir.Node) -> bool:
    """Returns whether it took the node. It always takes a stateful one when no program is open."""
    lower = _LOWERINGS.get(node.op_type)
    return bool(lower and writer.packed and lower(writer, writer.packed, node))


def _state(writer: Writer, step: PackedInputs, role: Role, value: ir.Value) -> View:
    writer.program.input(Role.SEGMENTS, step.segments, step.rows)
    return writer.program.input(role, value, step.rows, value.meta["shape"])


def _convolution(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    (source, state, _, weight, bias, *_), groups = (*inputs_of(node), None), attributes_of(node)["groups"]
    weights, program = array_of(weight), writer.program
    outputs, inputs, taps = weights.shape
    if (x := writer.read(source, (step.rows, (inputs * groups,)))) is None:
        return False
    operands = {"c": _taps(writer, weights, bias), "d": _state(writer, step, Role.HISTORY, state)}
    before, depthwise = x.buffer.writer, inputs == 1 and outputs == groups
    alone = writer.only_reader(source, "CausalConv") and sum(v.buffer is x.buffer for v in writer.views.values()) == 1
    if depthwise and alone and before and before.kind == Kind.MATMUL and not before.operands.get("c"):
        before.operands |= operands
        before.numbers = (*before.numbers[:4], taps)
        return writer.take([node], x)
    return writer.take(
        [node], program.add(Kind.CONVOLUTION, step.rows, [outputs], [groups, 0, 0, 0, taps], (), x=x, **operands)
    )


def _taps(writer: Writer, weights: np.ndarray, bias: ir.Value | None) -> View:
    outputs = len(weights)
    rows = np.vstack([weights.T.reshape(-1, outputs), array_of(bias) if bias else np.zeros(outputs, np.float32)])
    return writer.program.weights(writer.target.arena.add_floats(len(rows), outputs, lambda: rows).offset)


def _text_convolution(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    (source, weight, bias, *_), settings, program = (*inputs_of(node), None), attributes_of(node), writer.program
    outputs, inputs, taps = (weights := array_of(weight)).shape
    if (x := writer.read(source, (step.rows, (inputs * settings["groups"],)))) is None:
        return False
    program.input(Role.SEGMENTS, step.segments, step.rows)
    operands = {"x": x, "c": _taps(writer, weights, bias), "e": program.constant(np.zeros(x.width))}
    numbers = settings["groups"], settings["before"], 0, 0, taps
    return writer.take([node], program.add(Kind.CONVOLUTION, step.rows, [outputs], numbers, (), **operands))


def _text_attention(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    (q, k, v), bias = map(writer.read, inputs_of(node)[:3]), (*node.inputs, None)[3]
    if q is None or k is None or v is None or bias in writer.views:
        return False
    program, settings, heads = writer.program, attributes_of(node), q.shape[0]
    program.input(Role.SEGMENTS, step.segments, step.rows)
    a, b = (
        program.text_cache(kind, x, Rows(step.key_rows)) for kind, x in ((Kind.WRITE_KEYS, k), (Kind.WRITE_VALUES, v))
    )
    d = program.input(Role.TEXT_BIAS, bias, step.rows, number=heads) if bias else None
    numbers, factors = (heads, 0, not settings["causal"], 1), (settings["scale"], settings["softcap"])
    return writer.take(
        [node], program.add(Kind.ATTENTION, step.rows, (heads, v.shape[1]), numbers, factors, x=q, a=a, b=b, d=d)
    )


def _rotary(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    (source, cos, sin, places), settings = inputs_of(node), attributes_of(node)
    size, rotated, interleaved = settings["head_size"], settings["rotated"], settings["interleaved"]
    if places is not step.places or (x := writer.read(source, (step.rows, (settings["heads"] * size,)))) is None:
        return False

    def angles() -> list[ir.Value]:
        op = Builder()
        rows = [op("Gather", table, places) for table in (cos, sin)]
        if interleaved:
            rows = [op("Gather", row, np.arange(rotated) // 2, axis=2) for row in rows]
            rows[1] = op("Mul", rows[1], np.resize(np.array([-1, 1], np.float32), rotated))
        op.insert_before(node, f"{node.name}/angles")
        return rows

    layout = step.rows, (rotated if interleaved else rotated // 2,)
    a, b = (writer.read(rows, layout) for rows in writer.once((cos, sin, interleaved), angles))
    numbers = size, rotated, interleaved
    return writer.take([node], writer.program.add(Kind.ROTARY, step.rows, x.shape, numbers, x=x, a=a, b=b))


def _cache_write(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    cache, source, _ = inputs_of(node)
    heads, _, size = cache.meta["shape"]
    if (x := writer.read(source, (step.rows, (heads * size,)))) is None:
        return False
    kind = Kind.WRITE_KEYS if any(at == 1 for _, at in node.outputs[0].uses()) else Kind.WRITE_VALUES
    written = writer.program.add(kind, step.rows, [1], x=x, a=_state(writer, step, Role.CACHE, cache))
    # Its readers now name the cache itself, and wait for this step if they are in the same program.
    writer.once((writer.program, cache), lambda: written)
    node.outputs[0].replace_all_uses_with(cache)
    return writer.take([node])


def _attention(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    (source, keys, values, *rest), settings = inputs_of(node), attributes_of(node)
    program, heads, cross = writer.program, settings["heads"], node.op_type == "CrossAttention"
    sinks = rest.pop(2) if node.op_type == "SinkAttention" else None
    bias, floor = (*rest, None)[2], sinks and _per_token(writer, step, sinks, heads)
    if (
        bias in writer.views
        or (sinks and not floor)
        or (x := writer.read(source, (step.rows, (heads * keys.meta["shape"][2],)))) is None
    ):
        return False
    role, operands, span = Role.SOURCE_CACHE if cross else Role.CACHE, dict[str, View | None](x=x, e=floor), 0
    for name, cache in (("a", keys), ("b", values)):
        operands[name] = _state(writer, step, role, cache)
        operands[f"after_{name}"] = writer.once((program, cache), lambda: None)
    if not cross:
        mask = rest[1].producer()
        span, slopes = attributes_of(mask)["span"], (*mask.inputs, None)[2]
        operands["c"] = slopes and program.constant(np.broadcast_to(array_of(slopes).reshape(-1), heads))
        operands["d"] = bias and program.input(Role.BIAS, bias, step.rows, number=heads)
    shape, factors = [heads * values.meta["shape"][2]], [settings["scale"], settings.get("softcap", 0)]
    return writer.take([node], program.add(Kind.ATTENTION, step.rows, shape, [heads, span, cross], factors, **operands))


def _per_token(writer: Writer, step: PackedInputs, value: ir.Value, width: int) -> View | None:
    """A constant that is spread over the tokens stays one row."""
    spread = made_by(value, "Expand")
    if spread and (row := constant(spread.inputs[0])) is not None and row.shape == (width,):
        return writer.program.constant(row)
    return writer.read(value, (step.rows, (width,)))


def _recurrence(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    (q, k, v, state, _, *gates), settings = inputs_of(node), attributes_of(node)
    heads, key_heads, size, width = (settings[x] for x in ("heads", "key_heads", "key_size", "value_size"))
    decay = DECAYS.index(settings["decay"])
    widths = key_heads * size, key_heads * size, heads * width, heads * (0, 1, size, size * width)[decay], heads
    views = [_per_token(writer, step, x, n) for x, n in zip((q, k, v, *gates), widths, strict=False)]
    if None in views:
        return False
    operands = dict(zip("xabce", views, strict=False), d=_state(writer, step, Role.RECURRENT, state))
    numbers = heads, key_heads, size, decay
    return writer.take([node], writer.program.add(Kind.RECURRENCE, step.rows, [heads * width], numbers, (), **operands))


def _select_rows(writer: Writer, step: PackedInputs, node: ir.Node) -> bool:
    source, select = inputs_of(node)
    if select is not step.select or (table := writer.read(source)) is None or table.rows != step.rows:
        return False
    ids = writer.program.input(Role.IDS, select, Rows(select), number=step.rows)
    return writer.take([node], writer.program.add(Kind.SELECT, Rows(select), table.shape, x=ids, a=table))


_LOWERINGS = {
    "Attention": _attention,
    "CacheWrite": _cache_write,
    "CausalConv": _convolution,
    "CrossAttention": _attention,
    "Recurrence": _recurrence,
    "Rotary": _rotary,
    "SinkAttention": _attention,
    "SelectRows": _select_rows,
    "TextAttention": _text_attention,
    "TextConv": _text_convolution,
}
