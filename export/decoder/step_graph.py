"""A derivation as graphs: one decoding step over fixed-capacity state, and an encoder-decoder's encoder."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from mdha.runtime.bundle.manifest import GraphSpec, Limits, TensorSpec
from mdha.runtime.graph.composites import DOMAIN
from mdha.runtime.graph.editing import Builder, inputs_of, tidy

from ..capture.refusals import Refusal, module_of, refused
from ..stateless.exact import make_exact
from ..stateless.to_onnx import OPSET, Traced, trace
from .ir import Term, content
from .plain_attention import PlainAttentionWriter
from .scan import write_scan
from .state import RECURRING, Plan, joined


class _StepWriter(PlainAttentionWriter):
    """Adds the composite ops that read and write state."""

    def __init__(self, plan: Plan, graph: ir.Graph) -> None:
        super().__init__(plan, graph, {value.name or "": value for value in graph.inputs})
        self.updated: dict[str, ir.Value] = {}

    def stateful(self, term: Term) -> ir.Value:
        if term.kind not in RECURRING:
            return self._convolution(term) if term.kind == "window" else self._attention(term)
        name = self.plan.state_of[term].name
        result, self.updated[name] = (
            write_scan(self, term, name) if term.kind == "loop" else self._recurrence(term, name)
        )
        return result

    def _recurrence(self, term: Term, name: str) -> Sequence[ir.Value]:
        (keys, _, values, *_), (q, k, v, *gates) = term.args, (self.value(x.flatten()) for x in term.args)
        sizes = {"heads": len(values), "key_heads": len(keys), "key_size": keys.shape[1], "value_size": values.shape[1]}
        inputs = q, k, v, self.given[name], self.given["counts"], *gates
        return self.op.many(
            f"{DOMAIN}::Recurrence", 2, *inputs, **sizes, decay=term.data["decay"], most=self.plan.max_chunk
        )

    def _convolution(self, term: Term) -> ir.Value:
        (cells, taps, bias, _), module = self.plan.window(term), module_of(term.node) or "model"
        name = self.plan.state_of[self.plan.group(term)[0]].name
        weights = [
            self.weight(x, f"{module}.{part}") for part, x in (("weight", taps), ("bias", bias)) if x is not None
        ]
        inputs = (self.as_float(cells), self.given[name], self.given["counts"], *weights)
        sizes = {"groups": len(cells) // taps.shape[1], "kernel_size": taps.shape[2]}
        result, self.updated[name] = self.op.many(f"{DOMAIN}::CausalConv", 2, *inputs, **sizes)
        return result

    def _attention(self, term: Term) -> ir.Value:
        (q, k, v, *bias), data, given = term.args, term.data, self.given
        sizes: dict[str, Any] = {"heads": len(q), "head_size": q.shape[1], "scale": float(data["scale"])}
        if term.kind == "cross_attention":
            caches = [
                given[self.plan.state_of[role, content(x)].name] for role, x in (("cross_key", k), ("cross_value", v))
            ]
            return self.composite(
                "CrossAttention",
                self.value(q.flatten()),
                *caches,
                given["source_counts"],
                given["source_window"],
                **sizes,
            )
        queries = self._turned(q, data["rotations"][0])
        caches = [self.written("key", data["keys"], k, data["rotations"][1]), self.written("value", v, v, None)]
        slopes = [] if data["slopes"] is None else [self.weight(data["slopes"], "slopes")]
        mask = self.once(
            ("mask", data["span"], *slopes),
            lambda: self.composite("Mask", self.places, given["window"], *slopes, span=data["span"]),
        )
        sinks = [self.value(bias.pop(0))] if data["sinks"] else []
        biases = [self.once(("bias", content(x)), lambda x=x: self._bias(x)) for x in bias]
        sizes |= {"kv_heads": len(k), "value_size": v.shape[1]} | ({} if sinks else {"softcap": float(data["softcap"])})
        kind = "SinkAttention" if sinks else "Attention"
        return self.composite(kind, queries, *caches, given["window"], mask, *sinks, *biases, **sizes)

    def _bias(self, cells: Tensor) -> ir.Value:
        bias = self.value(cells[:1] if bool((cells == cells[0]).all()) else cells, "pairs")
        return self.op("Transpose", self.op("Expand", bias, self.full_shape("pairs")), perm=[0, 3, 1, 2])

    def _turned(self, x: Tensor, rotation: tuple[Tensor, Tensor, bool] | None) -> ir.Value:
        if rotation is None:
            return self.value(x.flatten())
        cos, sin, interleaved = rotation
        tables = self.weight(cos, "cos"), self.weight(sin, "sin")
        sizes = {"heads": len(x), "head_size": x.shape[1], "rotated": 2 * cos.shape[1], "interleaved": int(interleaved)}
        return self.composite("Rotary", self.value(x.flatten()), *tables, self.places, **sizes)

    def written(self, role: str, cached: Tensor, x: Tensor, rotation: Any) -> ir.Value:
        name = self.plan.state_of[role, content(cached)].name
        if name not in self.updated:
            inputs = self.given[name], self._turned(x, rotation), self.given["positions"]
            self.updated[name] = self.composite("CacheWrite", *inputs, heads=len(x), head_size=x.shape[1])
        return self.updated[name]


def _ids(name: str, *shape: int | str, below: int | None = None) -> TensorSpec:
    return TensorSpec(name=name, dtype="int64", shape=list(shape), below=below)


def step_graph(plan: Plan, limits: Limits, ids: int) -> Traced:
    """It takes so many `ids`."""
    assert limits.max_length and limits.max_chunk
    vocabulary = len(plan.derived.logits)
    inputs = [
        _ids("tokens", "batch", "length", below=ids),
        _ids("positions", "batch"),
        _ids("counts", "batch"),
        _ids("select", "batch", "selected"),
        _ids("window", "window"),
    ]
    axes = {"batch": limits.max_batch, "length": limits.max_chunk, "selected": limits.max_chunk}
    axes["window"] = limits.max_length + limits.max_chunk
    if len(plan.derived.program.inputs) > 1:
        inputs += [_ids("source_counts", "batch"), _ids("source_window", "source_length")]
        axes["source_length"] = plan.source_limit
    state = [TensorSpec(name=x.name, dtype=x.dtype, shape=["batch", *x.shape]) for x in plan.state]
    logits = TensorSpec(name="logits", dtype="float32", shape=["batch", "selected", vocabulary])
    values = [ir.val(x.name, ir.DataType.FLOAT if x in state else ir.DataType.INT64, x.shape) for x in inputs + state]
    graph = ir.Graph(values, [], nodes=[], opset_imports={"": OPSET}, name="step")
    writer = _StepWriter(plan, graph)
    try:
        for term in plan.order:  # In order, so that no chain of calls is as deep as the model.
            if term.dynamic and term.axes == 1 and term not in plan.encoded and term not in plan.head:
                writer.home(term, "tokens")
        result = writer.value(plan.derived.logits, "selected")
    except Refusal as refusal:
        raise refused(str(refusal), refusal.node) from None
    writer.name_nodes("")
    graph.extend(writer.op.nodes)
    outputs = [(result, logits.name, logits)]
    outputs += [(writer.updated[x.name], x.output, like) for x, like in zip(plan.state, state, strict=True) if x.output]
    for value, name, like in outputs:
        value.name, value.type, value.shape = name, ir.TensorType(ir.DataType.FLOAT), ir.Shape(like.shape)
        graph.outputs.append(value)
    model = ir.Model(graph, ir_version=0)
    make_exact(model, graph.inputs[:1], nan=False)
    tidy(model)
    _split(writer.slices)
    tidy(model)
    ranges = {axis: (1, most) for axis, most in axes.items()}
    return Traced(model, GraphSpec(file="model.onnx", inputs=inputs, outputs=[logits], axes=ranges))


def _split(slices: dict[ir.Node, tuple[int, int, int]]) -> None:
    """Slices that share out one value's channels -> one Split, which back ends know as packed Q, K and V."""
    by_source = defaultdict(list)
    for node in (node for node in slices if node.graph is not None and not node.outputs[0].is_graph_output()):
        by_source[inputs_of(node)[0]].append(node)
    for source, nodes in by_source.items():
        first, ordered = nodes[0], sorted(nodes, key=slices.__getitem__)
        edges = [0, *(edge for node in ordered for edge in slices[node][:2]), slices[first][2]]
        if len(nodes) > 1 and all(a == b for a, b in zip(edges[::2], edges[1::2], strict=True)):
            op, sizes = Builder(), [stop - start for start, stop in pairwise(edges[::2])]
            results = op.many("Split", len(nodes), source, sizes, axis=2)
            op.insert_before(first, (first.name or "").replace("Slice", "parts"))
            ir.convenience.replace_all_uses_with([node.outputs[0] for node in ordered], results)


class _Encoder(nn.Module):
    """The part of the program that depends on the source alone. A `front` computes the table of its rows."""

    def __init__(self, plan: Plan, front: nn.Module | None = None) -> None:
        super().__init__()
        self.front = front
        self._plan, self._program = plan, plan.derived.program
        self._specs = [spec for spec in plan.state if spec.update == "constant"]
        self._wanted = {witness.node for spec in self._specs for witness in plan.probes[spec.name]}
        used = [node for node in self._program.needed(self._wanted) if node in self._program.constants]
        names = {node: self._program.names[self._program.constants[node].untyped_storage().data_ptr()] for node in used}
        self._table = next(node for node in used if names[node] == "rows") if front else None
        self._weights = {
            node: node.name.partition("_model_")[2] or node.name for node in used if node is not self._table
        }
        for node, name in self._weights.items():
            self.register_buffer(name, self._program.constants[node])

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, (source,) = {node: getattr(self, name) for node, name in self._weights.items()}, tensors
        if self.front is not None and self._table is not None:
            given[self._table] = self.front(source)
            source = torch.arange(given[self._table].shape[0])[None]
        given[self._program.inputs[1]] = source
        values, results = dict(self._program.run(self._wanted, given)), []
        for spec in self._specs:
            rows = joined([(x, x.rows(values[x.node])) for x in self._plan.probes[spec.name]])
            results.append(rows.unflatten(1, (spec.shape[0], -1)).transpose(0, 1)[None])
        return results


def encoder_graph(
    plan: Plan, source: TensorSpec, example: Tensor, axes: dict[str, tuple[int, int]], front: nn.Module | None = None
) -> Traced:
    """The graph that turns a source into each decoder layer's cross-attention K and V."""
    specs = [spec for spec in plan.state if spec.update == "constant"]
    model = trace(_Encoder(plan, front), [example], [source], [spec.name for spec in specs])
    outputs = [
        TensorSpec(name=x.name, dtype="float32", shape=[1, x.shape[0], "source_length", x.shape[2]]) for x in specs
    ]
    axes = axes | {"source_length": (1, plan.source_limit)}
    return Traced(model, GraphSpec(file="encoder.onnx", inputs=[source], outputs=outputs, axes=axes))
