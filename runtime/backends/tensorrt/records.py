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

from ...bundle.checked import CheckedTensor
from ...bundle.files import ENGINE_FILE, Bundle, digest, file_hash
from ...bundle.interface import Interface
from ...bundle.manifest import Manifest, Record
from ...lowering.gpu.tensorrt import Form, lower_for_tensorrt
from ..base import SharedCall, shared_call

Flavour = Literal["tensorrt", "rtx"]
PACKAGES: dict[Flavour, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
Shapes = dict[str, tuple[list[int], list[int], list[int]]]
"""For each input: its least, usual and greatest shape."""

PREFILL, DECODE, SHARED = 0, 1, 2
_RTX_DEFAULT = ["sm80", "sm86", "sm89", "sm120", "sm121"]
_LONG_WINDOW, _SHARED_LENGTH_THERE = 1024, 32
_LEAST_ARCH = {"bf16": 80, "fp8": 89}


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
    """The GPUs that it has code for. Engines of format 1's time left TensorRT-RTX's default ones out."""
    options: BuildOptions
    plans: dict[str, str] = {}
    """For each graph, its file."""
    sha256: dict[str, str] = {}
    interface: dict[str, Interface] = {}
    """For each graph, how to call its plan."""
    rewrites: dict[str, int] = {}
    form: Form = "fused"
    """What the builder was asked for."""
    attention: dict[str, Form | Literal["in place"]] = {}
    """For each graph, the form that it got. Earlier releases built "in place", which gave attention K/V lengths."""
    scratch_bytes: dict[str, list[int]] = {}
    """For each graph and profile, the activation memory that the builder reserved."""
    weight_bytes: dict[str, int] = {}
    self_check: str | None = None
    """Where it passed during the build."""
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


def step_vocabulary(manifest: Manifest, graph: str) -> int:
    """0 unless the graph is a generator's step."""
    return manifest.vocab_size if manifest.generates and graph == "model" else 0


def lowering_hash(bundle: Bundle, plugin: bool, form: Form = "fused") -> str:
    """Of the graphs and profiles that TensorRT would be given today. `graph_hash` stands for the stored weights."""
    parts: list[Any] = []
    for graph in bundle.manifest.graphs:
        model = bundle.read_graph(graph)
        lower_for_tensorrt(model, plugin, form, step_vocabulary(bundle.manifest, graph))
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
    if "in place" in record.attention.values() or "attentions in place" in record.rewrites:
        return "gives attention the K/V lengths, a form that NVIDIA withdrew after it gave wrong tokens"
    if record.lowering is not None and record.lowering != lowering_hash(bundle, record.options.plugin, record.form):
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


def default_targets(manifest: Manifest) -> list[str]:
    """TensorRT-RTX's own default is these, but it silently leaves out a GPU that lacks the precision."""
    return [arch for arch in _RTX_DEFAULT if has_precision(arch, manifest.precision)]


def has_precision(arch: str, precision: str) -> bool:
    return int(arch[2:]) >= _LEAST_ARCH.get(precision, 0)


def gpu_mismatch(record: EngineRecord, manifest: Manifest, gpu_name: str, arch: str) -> str | None:
    targets = record.targets or default_targets(manifest)
    if arch in targets or (record.options.hardware_compatibility == "ampere_plus" and int(arch[2:]) >= 80):
        return None
    return f"was built for {', '.join(targets)}, but this GPU is {arch} ({gpu_name})"


def shared_profile(manifest: Manifest) -> SharedCall | None:
    """Its scratch is the largest: a copy of every row's window, and a mask of rows by tokens by window."""
    most = shared_call(manifest)
    if most and manifest.graphs["model"].axes.get("window", (0, 0))[1] > _LONG_WINDOW:
        return most._replace(length=min(most.length, _SHARED_LENGTH_THERE))
    return most


def profiles(manifest: Manifest, graph: str) -> list[Shapes]:
    """A decoder has three: a chunk of one row, one token for each of many rows, and several short prompts.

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
        shapes["targets"] = shapes["select"]
        # With a length that is always 1, TensorRT-RTX 1.7 finds no fused attention kernel.
        tables = [base | {"batch": (1, 1, 1)}, base | {"length": (1, 1, 2), "selected": (1, 1, 1)}]
        if most := shared_profile(manifest):
            sizes = {"batch": (1, most.rows, most.rows), "length": (1, min(16, most.length), most.length)}
            tables.append(base | sizes | {"selected": (1, 1, most.selected)})

    def sized(shape: list[int | str], table: dict[str, tuple[int, int, int]], which: int) -> list[int]:
        return [table[axis][which] if isinstance(axis, str) else axis for axis in shape]

    return [
        {
            name: (sized(shape, table, 0), sized(shape, table, 1), sized(shape, table, 2))
            for name, shape in shapes.items()
        }
        for table in tables
    ]
