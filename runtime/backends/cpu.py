"""The tuned CPU back end."""

import os
import struct
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mdha.errors import BundleError
from mdha.plugins import native
from mdha.plugins.arena import Arena

from ..bundle.files import Bundle
from ..bundle.manifest import StateSpec
from ..graph.editing import nodes_of
from ..lowering.cpu.emit import WEIGHTS, Target
from ..lowering.cpu.lower import lower_for_cpu
from ..lowering.cpu.packed import PLACES, SEGMENTS
from ..lowering.cpu.texts import packing
from .base import Arrays, Bindings, Segment
from .onnx import OnnxBackend, default_threads

_KV_TYPES = {"fp16": ir.DataType.FLOAT16, "fp32": ir.DataType.FLOAT}


class CpuBackend(OnnxBackend):
    """Packed on mdha's own kernels, and else dense. Only packed steps can keep K/V in fp16."""

    name = "cpu"
    reads_whole_window = False
    key_tile = native.KEY_TILE
    most_idle_rows = 4  # A row costs its attention and its share of each product, and a call costs the weights' read.

    def __init__(
        self, bundle: Bundle, threads: int | None = None, probes: Collection[str] = (), kv_dtype: str | None = None
    ) -> None:
        self.instruction_set, self.rewrites = native.chosen_set(), dict[str, int]()
        self._threads = threads or default_threads() or os.cpu_count() or 1
        self._kv_dtype = _KV_TYPES[kv_dtype or ("fp16" if bundle.manifest.precision in ("int8", "int4") else "fp32")]
        super().__init__(bundle, threads, probes)
        if self.packed:
            self.tiled = {spec.name for spec in self.manifest.state if spec.role in ("key", "cross_key")}
            self._inputs = PackedStepInputs("window" not in self._unread)

    def _lower(self, model: ir.Model) -> Arrays:
        if any(node.domain == native.DOMAIN for node in model.graph.all_nodes()):
            raise BundleError(f"the graph has operators of {native.DOMAIN}, which no export writes; export it again")
        target = Target(Arena(), self.instruction_set, self._threads) if self.instruction_set else None
        step = self.manifest.generates and any(value.name == "select" for value in model.graph.inputs)
        state, texts = self.manifest.state if step else None, self.manifest.kind == "encoder"
        rewrites = lower_for_cpu(model, target, self._probes, state, self._kv_dtype, texts)
        self.rewrites = rewrites | self.rewrites if not step else self.rewrites | rewrites
        self.packed = "packed steps" in self.rewrites
        self.packs_texts = "packed texts" in self.rewrites
        self.simulated = self.simulated or "emulated roundings" in rewrites
        self.quantises_activations = self.quantises_activations or "integer products" in rewrites
        self.reads_whole_window = self.reads_whole_window or bool(list(nodes_of(model, "TensorScatter")))
        return {WEIGHTS: target.arena.build()} if target and target.arena.size else {}

    def _session(self, graph: str, model: ir.Model, options: Any) -> Any:
        if native.DOMAIN in model.opset_imports:
            native.register(options)
        if graph == "model" and (self.packed or self.packs_texts):
            options.enable_mem_pattern = False  # It would keep a plan for each mix of sizes, without end.
        return super()._session(graph, model, options)

    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        return super().run(graph, {**arrays, **packing(arrays["padding_mask"])} if self.packs_texts else arrays, state)

    def state_dtype(self, spec: StateSpec) -> np.dtype:
        return self._kv_dtype.numpy() if self.packed and not spec.whole else super().state_dtype(spec)

    def run_packed(
        self, segments: Sequence[Segment], state: Bindings, given: Arrays | None = None
    ) -> dict[str, np.ndarray]:
        arrays = {**self._inputs.fill(segments), **given} if given else self._inputs.fill(segments)
        return {name: array[0] for name, array in self.run("model", arrays, state).items()}


class PackedStepInputs:
    """While the sizes stay the same, the arrays are refilled in place, and need not be bound again."""

    def __init__(self, with_window: bool) -> None:
        self._with_window = with_window
        self._made: tuple[tuple[int, ...], struct.Struct, bytearray, dict[str, np.ndarray]] | None = None

    def fill(self, segments: Sequence[Segment]) -> Arrays:
        """Valid until the next call."""
        tokens, places, select, table = list[int](), list[int](), list[int](), list[int]()
        for slot, position, ids, logits, read, start, write, keep, source_length in segments:
            table += len(tokens), len(ids), slot, position, read, start, write, keep, source_length
            tokens.extend(ids)
            places += range(position, position + len(ids))
            select += range(len(tokens) - logits, len(tokens))
        sizes = len(tokens), len(select), len(segments)
        if self._made is None or self._made[0] != sizes:
            buffer = bytearray(8 * (2 * len(tokens) + len(select) + len(table)))
            *rows, rest = np.split(np.frombuffer(buffer, np.int64), np.cumsum([sizes[0], *sizes[:2]]))
            arrays = {name: row[None] for name, row in zip(("tokens", PLACES, "select"), rows, strict=True)}
            arrays[SEGMENTS] = rest.reshape(len(segments), -1)
            self._made = sizes, struct.Struct(f"{len(buffer) // 8}q"), buffer, arrays
        _, layout, buffer, arrays = self._made
        layout.pack_into(buffer, 0, *tokens, *places, *select, *table)
        if self._with_window:
            arrays["window"] = np.arange(max(places) + 1, dtype=np.int64)
        return arrays
