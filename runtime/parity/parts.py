"""Running a decoder's graph a few layers at a time, so that only their weights are held in fp32.

The graph is cut after its stages. Each part in turn gets all the calls, through a pool that has only its own state.
What crosses a cut is kept on a tape, call by call, for the next part. So the calls must not depend on their results.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from mdha._scratch import release_memory

from ..backends.base import Arrays, Bindings
from ..backends.cpu import CpuBackend
from ..backends.onnx import CanonicalBackend, OnnxBackend
from ..bundle.files import Bundle, Draft

PART_WEIGHTS = 2**25
"""A part has no more weights than this, unless one stage has."""
Tape = list[Arrays]
_Backend = TypeVar("_Backend", bound="PartBackend")


@dataclass(frozen=True)
class Part(Draft):
    takes: tuple[str, ...] = ()
    """Its inputs that an earlier part computes."""
    gives: tuple[str, ...] = ()
    """What later parts take, from it or from an earlier one."""
    probes: tuple[str, ...] = ()
    share: tuple[float, float] = (0, 1)
    """Where it starts and ends, among all the weights."""

    def done(self, share: float) -> int:
        """In thousandths of the whole run, when this share of its own is."""
        return round(1000 * (self.share[0] + share * (self.share[1] - self.share[0])))


class PartBackend(OnnxBackend):
    """Each call takes the next entry of `reads`, and adds one to `writes`."""

    def __init__(self, part: Part, threads: int | None = None) -> None:
        self.part, self.reads, self.writes = part, Tape(), Tape()
        if part.share != (0, 1):
            release_memory()
        super().__init__(part, threads, list(dict.fromkeys([*part.probes, *part.gives])))

    def _session(self, graph: str, model: ir.Model, options: Any) -> Any:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Python works between the calls.
        return super()._session(graph, model, options)

    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        earlier = self.reads[len(self.writes)] if self.reads else {}
        outputs = super().run(graph, {**arrays, **{name: earlier[name] for name in self.part.takes}}, state)
        if self.part.gives:
            self.writes.append({name: earlier[name] if name in earlier else outputs[name] for name in self.part.gives})
            outputs = {name: outputs[name] for name in self.part.probes}
            outputs["logits"] = np.empty((*arrays["select"].shape, 0), np.float32)
        elif self.reads:
            self.writes.append({})
        return outputs

    def close(self) -> None:
        self.reads = []
        super().close()


class CanonicalPart(PartBackend, CanonicalBackend):
    def _lower(self, model: ir.Model) -> Arrays:
        """onnxruntime would copy, transpose and pack a huge table. An input it reads in place."""
        super()._lower(model)
        weights = [value for value in model.graph.initializers.values() if value.dtype == ir.DataType.FLOAT]
        huge = [value.name or "" for value in weights if _weights_behind(value) > 2 * PART_WEIGHTS]
        return {name: np.ascontiguousarray(x.numpy()) for name, x in as_inputs(model, huge).items()}


class CpuPart(PartBackend, CpuBackend):
    """For graphs that the CPU only simulates, and so holds in fp32."""


def each_part(kind: type[_Backend], parts: Sequence[Part], threads: int | None = None) -> Iterator[_Backend]:
    """The caller makes the same calls on each."""
    tape = Tape()
    for part in parts:
        with closing(kind(part, threads)) as backend:
            backend.reads = tape
            yield backend
            tape = backend.writes


def as_inputs(model: ir.Model, names: Iterable[str]) -> dict[str, ir.TensorProtocol]:
    """Makes those of these weights that the graph has into inputs, and returns their values."""
    stored = {}
    for name in names:
        if (value := model.graph.initializers.pop(name, None)) is not None and value.const_value is not None:
            stored[name], value.const_value = value.const_value, None
            model.graph.inputs.append(value)
    return stored


def parts_of(bundle: Bundle, probes: Collection[str] = ()) -> list[Part]:
    """Each of `probes` is an output of one part. Any other kind of model than a decoder stays whole."""
    manifest, models = bundle.manifest, {name: bundle.read_graph(name) for name in bundle.manifest.graphs}
    cuts = _Cuts(models["model"], bundle) if manifest.kind == "decoder" else None
    if cuts is None or len(cuts.runs) == 1:
        return [Part(bundle.path, manifest, None, models, probes=tuple(probes))]
    return [cuts.part(index, set(probes)) for index in range(len(cuts.runs))]


class _Cuts:
    """Masks, positions and dequantised weights do not cross a cut. Each part that needs one computes it again."""

    def __init__(self, model: ir.Model, bundle: Bundle) -> None:
        self._model, self._bundle, self._nodes = model, bundle, list(model.graph)
        manifest, graph = bundle.manifest, model.graph
        stages, state = ({x.name for x in specs} for specs in (manifest.stages, manifest.state))
        self._lives: dict[ir.Value, list[int]] = {}
        """Where each value that would cross a cut is made or first read, and where it is last read."""
        sizes, running = [0], set(graph.inputs)
        for index, node in enumerate(self._nodes):
            reads = _reads(node)
            for value in (x for x in reads if x in self._lives or x.name in state):
                self._lives.setdefault(value, [index, index])[1] = index
            if any(x in self._lives for x in reads) or any(x.name in stages for x in node.outputs):
                self._lives |= {value: [index, index] for value in node.outputs}
            weights = sum(_weights_behind(x) for x in reads if x not in running) if running.intersection(reads) else 0
            running.update(node.outputs if running.intersection(reads) else ())
            sizes.append(sizes[-1] + weights)
        ends = {x.name for x in manifest.stages if x.stage in ("embedding", "attention", "recurrence", "feed-forward")}
        places = [at for at, node in enumerate(self._nodes, 1) if any(x.name in ends for x in node.outputs)]
        places = [at for at in places if self._is_clean(at)] if sizes[-1] > PART_WEIGHTS else []
        starts = [0]
        for at, following in zip(places, [*places[1:], len(self._nodes)], strict=False):
            starts += [at] * (sizes[following] - sizes[starts[-1]] > PART_WEIGHTS)
        self.runs, self._sizes = list(zip(starts, [*starts[1:], len(self._nodes)], strict=True)), sizes

    def _crossing(self, at: int) -> list[ir.Value]:
        return [value for value, (first, last) in self._lives.items() if first < at <= last]

    def _is_clean(self, at: int) -> bool:
        crossing = self._crossing(at)
        return bool(crossing) and not any(x.is_graph_input() or x.is_graph_output() or not x.dtype for x in crossing)

    def part(self, index: int, probes: set[str]) -> Part:
        (start, stop), graph, manifest = self.runs[index], self._model.graph, self._bundle.manifest
        made = [value for node in self._nodes[start:stop] for value in node.outputs]
        read = {value for node in self._nodes[start:stop] for value in _reads(node)}
        takes, gives = [x for x in self._crossing(start) if x in read], self._crossing(stop)
        state = [spec for spec in manifest.state if spec.name in {value.name for value in read}]
        others = {spec.name for spec in manifest.state} - {spec.name for spec in state}
        results = [x for x in made if x.is_graph_output()]
        shown = [x for x in made if not x.is_graph_output() and (x.name in probes or x in gives)]
        inputs = [x for x in graph.inputs if x.name not in others]
        own = ir.convenience.extract(graph, inputs + takes, results + shown)
        for index, value in list(enumerate(own.outputs))[len(results) :]:  # A lowering rounds no output of a graph.
            own.outputs[index] = kept = ir.Value(name=f"{value.name}/kept", type=value.type)
            own.append(ir.node("Identity", [value], outputs=[kept]))
        spec = manifest.graphs["model"].model_copy(update={"outputs": []} if gives else {})
        return Part(
            self._bundle.path,
            manifest.model_copy(update={"state": state, "graphs": {"model": spec}}),
            None,
            {"model": ir.Model(own, ir_version=self._model.ir_version)},
            takes=tuple(x.name or "" for x in takes),
            gives=tuple(x.name or "" for x in gives),
            probes=tuple(x.name for x in shown if x.name and x.name in probes),
            share=(self._sizes[start] / self._sizes[-1], self._sizes[stop] / self._sizes[-1]),
        )


def _reads(node: ir.Node) -> list[ir.Value]:
    inner = (x.as_graph().all_nodes() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH)
    return [x for reader in (node, *(n for nodes in inner for n in nodes)) for x in reader.inputs if x is not None]


def _weights_behind(value: ir.Value) -> int:
    if (node := value.producer()) is not None:
        return max((_weights_behind(x) for x in node.inputs if x is not None), default=0)
    return value.const_value.size if value.const_value is not None else 0
