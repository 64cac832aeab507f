"""Step graphs written by hand, which take no export, and a session of our own kernels to run them in."""

import itertools

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from mdha.plugins import native
from mdha.plugins.arena import Arena
from mdha.runtime.backends.base import Segment
from mdha.runtime.backends.cpu import PackedStepInputs
from mdha.runtime.backends.onnx import open_session
from mdha.runtime.bundle.manifest import StateSpec
from mdha.runtime.graph.composites import expand
from mdha.runtime.graph.editing import Builder, add_weight, tidy
from mdha.runtime.lowering.cpu.emit import WEIGHTS, Target
from mdha.runtime.lowering.cpu.lower import lower_for_cpu

SETS = native.supported_sets()
needs_kernels = pytest.mark.skipif(not SETS, reason="mdha's own CPU kernels do not run here")
CAPACITY, VOCABULARY, SPARE = 336, 50, 4
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class StepGraph:
    """Its methods add nodes, with random weights."""

    def __init__(self):
        self.random, self.op, self.state, self.names = np.random.default_rng(0), Builder(), [], itertools.count()
        shapes = {"tokens": ["batch", "length"], "select": ["batch", "selected"], "window": ["window"]}
        shapes |= {"positions": ["batch"], "counts": ["batch"]}
        self.inputs = {name: ir.val(name, INT64, shape) for name, shape in shapes.items()}
        self.graph = ir.Graph(list(self.inputs.values()), [], nodes=[], opset_imports={"": 24}, name="step")
        self.places = self.op("mdha::Positions", self.inputs["tokens"], self.inputs["positions"], last=CAPACITY - 1)
        self.places.dtype, self.written = INT64, []

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def weight(self, array):
        return add_weight(self.graph, f"weight_{next(self.names)}", array)

    def tokens(self, value, *shape, length="length"):
        """Declares the shape, as an export does."""
        value.dtype, value.shape = FLOAT, ir.Shape(["batch", length, *shape])
        return value

    def matrix(self, inputs, outputs, bits=32, group=None, by_row=False, half_scales=False):
        """Returns a function that gives the matrix for one more reader."""
        turned = (lambda x: np.ascontiguousarray(x.T)) if by_row else (lambda x: x)
        if bits == 32:
            weight = self.weight(turned(self.normal(inputs, outputs) / inputs**0.5))
            return lambda: weight
        levels = 2 ** (bits - 1)
        codes = self.random.integers(-levels, levels, (inputs, outputs), np.int8)
        scales = (1 + np.abs(self.normal(-(-inputs // (group or inputs)), outputs))) / levels / inputs**0.5
        scales = scales.astype(np.float16).astype(np.float32) if half_scales else scales
        codes = self.weight(turned(codes).astype(ml_dtypes.int4 if bits == 4 else np.int8))
        scales = self.weight(turned(scales) if group else scales[0])
        layout = {"axis": int(by_row), "block_size": group} if group else {"axis": 1 - by_row}
        return lambda: self.op("DequantizeLinear", codes, scales, **layout)

    def embed(self, width):
        return self.tokens(self.op("Gather", self.weight(self.normal(VOCABULARY, width)), self.inputs["tokens"]), width)

    def linear(self, x, inputs, outputs, **format):
        product = self.op("MatMul", x, self.matrix(inputs, outputs, **format)())
        return self.op("Add", product, self.weight(self.normal(outputs) / 4))

    def declare(self, role, shape, update):
        name = f"{role}_{len(self.state)}"
        fields = {"dtype": "float32", "shape": shape, "update": update, "role": role, "layer": None}
        self.state.append(StateSpec(name=name, output=f"{name}.next", **fields))
        self.graph.inputs.append(ir.val(name, FLOAT, ["batch", *shape]))
        return self.graph.inputs[-1]

    def write(self, value):
        value.name, value.dtype = self.state[-1].output, FLOAT
        self.written.append(value)
        return value

    def convolve(self, x, inputs, outputs, taps, groups):
        operands = x, self.declare("conv", [taps - 1, inputs], "replace"), self.inputs["counts"]
        weight = self.weight(self.normal(outputs, inputs // groups, taps) / (taps * inputs // groups) ** 0.5)
        settings = {"groups": groups, "kernel_size": taps}
        y, new = self.op.many("mdha::CausalConv", 2, *operands, weight, self.weight(self.normal(outputs)), **settings)
        self.write(new)
        return y

    def rotate(self, xs, size, rotated, interleaved):
        """`xs` pairs each tensor with its heads."""
        angles = self.normal(CAPACITY, rotated // 2)
        operands = self.weight(np.cos(angles)), self.weight(np.sin(angles)), self.places
        settings = {"head_size": size, "rotated": rotated, "interleaved": interleaved}
        return [self.op("mdha::Rotary", x, *operands, heads=heads, **settings) for x, heads in xs]

    def cache(self, role, x, heads, size):
        operands = self.declare(role, [heads, CAPACITY, size], "append"), x, self.inputs["positions"]
        return self.write(self.op("mdha::CacheWrite", *operands, heads=heads, head_size=size))

    def attend(self, q, caches, heads, kv_heads, size, value_size, span=0, alibi=False, bias=False, softcap=0.0):
        window, op = self.inputs["window"], self.op
        slopes = [self.weight(np.abs(self.normal(heads)) / 16)] if alibi else []
        operands = [q, *caches, window, op("mdha::Mask", self.places, window, *slopes, span=span)]
        if bias:
            distance = op("Sub", op("Unsqueeze", self.places, [2]), window)
            looked_up = op("Gather", self.weight(self.normal(9, heads)), op("Clip", distance, 0, 8))
            operands.append(op("Transpose", looked_up, perm=[0, 3, 1, 2]))
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "value_size": value_size}
        return op("mdha::Attention", *operands, **sizes, scale=size**-0.5, softcap=softcap)

    def select(self, x):
        return self.op("mdha::SelectRows", x, self.inputs["select"])

    def finish(self, logits):
        logits.name, logits.dtype = "logits", FLOAT
        self.op.name_nodes("step")
        self.graph.extend(self.op.nodes)
        self.graph.outputs.extend([logits, *self.written])
        model = ir.Model(self.graph, ir_version=11)
        expand(model)
        tidy(model)
        self.proto = ir.to_proto(model)
        return self

    def model(self):
        return ir.from_proto(type(self.proto).FromString(self.proto.SerializeToString()))

    def canonical(self, tokens):
        """The logits of one whole pass through onnxruntime's standard operators."""
        feed = {"tokens": [tokens], "positions": [0], "counts": [len(tokens)], "select": [range(len(tokens))]}
        feed = {name: np.array(value) for name, value in feed.items()} | {"window": np.arange(len(tokens))}
        feed |= {spec.name: np.zeros([1, *spec.shape], np.float32) for spec in self.state}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        return open_session(self.model(), options, ["CPUExecutionProvider"]).run(["logits"], feed)[0][0]


class Packed:
    """A graph's packed step with three slots, whose K/V start as NaN."""

    def __init__(self, graph, instruction_set=None, threads=1, kv_dtype=FLOAT, register=native.register):
        model, target = graph.model(), Target(Arena(), instruction_set or SETS[-1], threads)
        assert "packed steps" in lower_for_cpu(model, target, (), graph.state, kv_dtype)
        self.op_types = [node.op_type for node in model.graph if node.op_type != "Constant"]
        self.arrays = {WEIGHTS: target.arena.build()}
        for spec in graph.state:
            if spec.update == "replace":
                self.arrays[spec.name] = np.zeros((6, spec.shape[0] + SPARE, spec.shape[1]), np.float32)
            else:
                self.arrays[spec.name] = np.full((3, *spec.shape), np.nan, kv_dtype.numpy())
        for value in [value for value in model.graph.inputs if not value.uses()]:
            model.graph.inputs.remove(value)
        register(options := onnxruntime.SessionOptions())
        options.intra_op_num_threads = min(threads, 2)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session, self.inputs = open_session(model, options, ["CPUExecutionProvider"]), PackedStepInputs(True)
        self.slots = [(0, 2 * slot, 0) for slot in range(3)]

    def run(self, segments):
        given = self.arrays | self.inputs.fill(segments)
        return self.session.run(["logits"], {x.name: given[x.name] for x in self.session.get_inputs()})[0][0]

    def feed(self, *feeds):
        """Each is a slot, tokens, and wrong tokens that follow and are taken back. Returns each one's logits."""
        segments = []
        for slot, tokens, wrong in feeds:
            (length, read, start), count = self.slots[slot], len(tokens) + len(wrong)
            keep = min(SPARE, count) if wrong else 0
            segments.append(Segment(slot, length, [*tokens, *wrong], count, read, start, read ^ 1, keep))
            self.slots[slot] = length + len(tokens), read ^ 1, keep - len(wrong)
        parts = np.split(self.run(segments), np.cumsum([segment.logits for segment in segments]))
        return [part[: len(tokens)] for part, (_, tokens, _) in zip(parts, feeds, strict=False)]

    def whole(self, tokens):
        return self.feed((0, tokens, []))[0]

    def in_pieces(self, tokens, seed):
        """The same tokens in slot 1: singly, in chunks, with drafts to take back, and among other sequences."""
        random, results, done = np.random.default_rng(seed), [], 0
        while done < len(tokens):
            piece = tokens[done : done + random.choice([1, 1, 2, 5, 13, 40])]
            feeds = [(1, piece, random.integers(VOCABULARY, size=random.choice([0, 0, 1, SPARE])).tolist())]
            if random.random() < 0.5 and self.slots[2][0] < CAPACITY - 8:
                feeds.insert(
                    random.integers(2), (2, random.integers(VOCABULARY, size=random.integers(1, 8)).tolist(), [])
                )
            results += [x for x, feed in zip(self.feed(*feeds), feeds, strict=True) if feed[0] == 1]
            done += len(piece)
        return np.concatenate(results)
