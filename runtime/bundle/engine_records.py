"""The TensorRT engines in a bundle: their records, their profiles, and whether one fits this machine."""

import hashlib
import importlib
import os
import platform
import sys
from importlib import resources
from typing import Any, Literal

import onnx_ir as ir
from pydantic import ValidationError

from mdha.errors import BundleError, UnavailableError, brief

from ..graph.tensorrt import lower_for_tensorrt
from .checked import CheckedTensor
from .files import ENGINE_FILE, Bundle, digest, file_hash
from .manifest import Manifest, Record

Flavour = Literal["tensorrt", "rtx"]
PACKAGES: dict[Flavour, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
Shapes = dict[str, tuple[list[int], list[int], list[int]]]
"""For each input: its least, usual and greatest shape."""

PREFILL, DECODE = 0, 1
_RTX_DEFAULT = ["sm80", "sm86", "sm89", "sm120", "sm121"]


class BuildOptions(Record):
    archs: list[str] = []
    plugin: bool = False
    workspace_bytes: int | None = None
    version_compatible: bool = False
    hardware_compatibility: Literal["none", "same_compute_capability", "ampere_plus"] = "none"


class EngineRecord(Record):
    """Kept as `engines/NAME.json`, outside the manifest, so that a build changes no file of the export."""

    name: str
    key: str
    """Of everything that the plans depend on."""
    graph_hash: str
    lowering: str | None = None
    """See `lowering_hash`. Engines of format 1's time have none, and only the self-check judges them."""
    flavour: Flavour
    version: str
    platform: str
    targets: list[str]
    """Empty for TensorRT-RTX's default: Ampere and later RTX cards."""
    options: BuildOptions
    plans: dict[str, str] = {}
    """For each graph, its file."""
    sha256: dict[str, str] = {}
    rewrites: dict[str, int] = {}
    notes: list[str] = []


def this_platform() -> str:
    return f"{sys.platform}-{platform.machine().lower()}"


def import_tensorrt(flavour: Flavour) -> Any:
    try:
        return importlib.import_module(PACKAGES[flavour])
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"{PACKAGES[flavour]} cannot be imported ({brief(error)}); install mdha's '{flavour}' extra"
        ) from None


def read_records(bundle: Bundle, strict: bool = True) -> list[EngineRecord]:
    """Newest first. Unless `strict`, a damaged record is passed over."""
    records = []
    for file in sorted((bundle.path / "engines").glob("*.json"), key=os.path.getmtime, reverse=True):
        try:
            records.append(EngineRecord.model_validate_json(file.read_bytes()))
        except ValidationError:
            if strict and ENGINE_FILE.fullmatch(file.name):
                raise BundleError(f"{file} is damaged; delete it, and run `mdha build` again") from None
    return records


def lowering_hash(bundle: Bundle, plugin: bool) -> str:
    """Of the graphs and profiles that TensorRT would be given today. `graph_hash` stands for the stored weights."""
    parts: list[Any] = []
    for graph in bundle.manifest.graphs:
        model = bundle.read_graph(graph)
        lower_for_tensorrt(model, plugin, True)
        for value in (value for inner in model.graphs() for value in inner.initializers.values()):
            if isinstance(tensor := value.const_value, CheckedTensor):
                value.const_value = ir.ExternalTensor(
                    tensor.file.path.name, tensor.start, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=""
                )
        lowered = ir.to_proto(model).SerializeToString(deterministic=True)
        parts += [hashlib.sha256(lowered).hexdigest(), profiles(bundle.manifest, graph)]
    if plugin:
        parts.append(resources.files("mdha.plugins").joinpath("causal_conv.cu").read_text("utf-8"))
    return digest(parts)


def staleness(record: EngineRecord, bundle: Bundle) -> str | None:
    if record.graph_hash != bundle.graph_hash:
        return "was built from another graph or other weights"
    if record.lowering is not None and record.lowering != lowering_hash(bundle, record.options.plugin):
        return "was built by an mdha that lowers the graph otherwise"
    return None


def damage(record: EngineRecord, bundle: Bundle) -> str | None:
    for graph in bundle.manifest.graphs:
        plan = bundle.path / "engines" / os.path.basename(record.plans.get(graph, graph))
        if not plan.is_file():
            return f"is missing its file {plan.name}"
        if file_hash(plan) != record.sha256.get(graph):
            return f"has a truncated or altered file, {plan.name}"
    return None


def check_engines(bundle: Bundle) -> None:
    for record in read_records(bundle):
        if problem := damage(record, bundle) or staleness(record, bundle):
            raise BundleError(
                f"the engine {record.name} {problem}; run `mdha build` again, or delete engines/{record.name}.json"
            )


def version_mismatch(record: EngineRecord, bundle: Bundle, version: str) -> str | None:
    if stale := staleness(record, bundle):
        return stale
    built, here = ([int(part) for part in text.split(".") if part.isdecimal()] for text in (record.version, version))
    newer = record.options.version_compatible and built[:1] == here[:1] and here >= built
    if record.version != version and not newer:
        return f"was built with {PACKAGES[record.flavour]} {record.version}, but this machine has {version}"
    if record.flavour == "tensorrt" and record.platform != this_platform():
        return f"was built on {record.platform}, but this machine is {this_platform()}"
    return None


def gpu_mismatch(record: EngineRecord, gpu_name: str, arch: str) -> str | None:
    targets = record.targets or _RTX_DEFAULT
    if arch in targets or (record.options.hardware_compatibility == "ampere_plus" and int(arch[2:]) >= 80):
        return None
    return f"was built for {', '.join(targets)}, but this GPU is {arch} ({gpu_name})"


def profiles(manifest: Manifest, graph: str) -> list[Shapes]:
    """A decoder has two: a chunk of one row, and one token for each of many rows.

    Each shape comes from one table of axis sizes, so axes that share a name cannot disagree.
    """
    spec = manifest.graphs[graph]
    shapes: dict[str, list[int | str]] = {tensor.name: tensor.shape for tensor in spec.inputs}
    usual = {"batch": 4, "selected": 1, "window": 512}
    base = {axis: (low, min(max(usual.get(axis, 128), low), high), high) for axis, (low, high) in spec.axes.items()}
    tables = [base]
    if base.get("batch") == (1, 1, 1):  # TensorRT-RTX 1.7 fails on some integer graphs with a fixed batch.
        tables = [base | {"batch": (1, 1, 2)}]
    if manifest.generates and graph == "model":
        shapes |= {state.name: ["batch", *state.shape] for state in manifest.state}
        # With a length that is always 1, TensorRT-RTX 1.7 finds no fused attention kernel.
        tables = [base | {"batch": (1, 1, 1)}, base | {"length": (1, 1, 2), "selected": (1, 1, 1)}]

    def sized(shape: list[int | str], table: dict[str, tuple[int, int, int]], which: int) -> list[int]:
        return [table[axis][which] if isinstance(axis, str) else axis for axis in shape]

    return [
        {
            name: (sized(shape, table, 0), sized(shape, table, 1), sized(shape, table, 2))
            for name, shape in shapes.items()
        }
        for table in tables
    ]
