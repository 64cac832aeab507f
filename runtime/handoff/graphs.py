"""Lowering each graph of a bundle to operators that the runtime has by itself, and writing it."""

import shlex
from pathlib import Path

import onnx_ir as ir

from mdha.errors import BundleError
from mdha.plugins import native

from ..backends.tensorrt.records import profiles, read_records, step_vocabulary
from ..bundle.files import Bundle
from ..bundle.interface import Interface
from ..bundle.manifest import GraphSpec, Manifest
from ..lowering.cpu.lower import lower_for_cpu
from ..lowering.gpu.in_place import drop_unread_inputs
from ..lowering.gpu.tensorrt import BUILDER_ENVIRONMENT, Form, lower_for_tensorrt, mark_attentions
from ..lowering.interface import Profile, Runtime, describe
from .description import Graph

PRECONDITIONS = "preconditions"


def write_graph(bundle: Bundle, name: str, runtime: Runtime, folder: Path) -> tuple[Graph, dict[str, int]]:
    """Also returns how often each rewrite applied."""
    manifest, model, file = bundle.manifest, bundle.read_graph(name), f"{name}.onnx"
    if any(node.domain == native.DOMAIN for node in model.graph.all_nodes()):
        raise BundleError(f"the graph has operators of {native.DOMAIN}, which no export writes; export it again")
    spec, vocabulary = manifest.graphs[name], step_vocabulary(manifest, name)
    ranges: list[Profile]
    if runtime == "tensorrt":
        rewrites, ranges = lower_for_tensorrt(model, False, _form(bundle), vocabulary), [*profiles(manifest, name)]
        mark_attentions(model, fused=False)  # It still fuses where it can, and no second build is needed where not.
    else:
        rewrites, ranges = lower_for_cpu(model, None), _ranges(manifest, spec, bool(vocabulary))
        if vocabulary:
            drop_unread_inputs(model)
    ir.save(model, folder / file, external_data=f"{file}.data", size_threshold_bytes=1024, alignment=4096)
    interface = describe(manifest, spec, model, ranges, runtime)
    command = _trtexec(name, interface, _form(bundle)) if runtime == "tensorrt" else None
    return Graph(**dict(interface), file=file, runtime=runtime, trtexec=command), rewrites


def write_preconditions(bundle: Bundle, spec: GraphSpec, folder: Path) -> Graph:
    """They are for the host, whatever runs the model."""
    (folder / (file := f"{PRECONDITIONS}.onnx")).write_bytes(bundle.read(spec.file))
    ranges = _ranges(bundle.manifest, spec, step=False)
    interface = describe(bundle.manifest, spec, ir.load(folder / file), ranges, "onnxruntime")
    return Graph(**dict(interface), file=file, runtime="onnxruntime")


def _form(bundle: Bundle) -> Form:
    """That of the bundle's newest engine, which a GPU's self-check may have made more careful."""
    return next((x.form for x in read_records(bundle, strict=False) if x.graph_hash == bundle.graph_hash), "fused")


def _ranges(manifest: Manifest, spec: GraphSpec, step: bool) -> list[Profile]:
    """onnxruntime's fused kernels take a chunk of one row, or one token for each of many rows."""
    shapes = {tensor.name: tensor.shape for tensor in spec.inputs}
    shapes |= {state.name: ["batch", *state.shape] for state in manifest.state if step}
    tables = [{"batch": (1, 1)}, {"length": (1, 1), "selected": (1, 1)}] if step else [{}]
    return [
        {
            name: [[(spec.axes | table)[x][end] if isinstance(x, str) else x for x in shape] for end in (0, 0, 1)]
            for name, shape in shapes.items()
        }
        for table in tables
    ]


def _trtexec(name: str, interface: Interface, form: Form) -> str:
    """TF32, which is on by default, would round fp32 products to 10 bits."""
    words = [f"--onnx={name}.onnx", f"--saveEngine={name}.engine", "--stronglyTyped", "--noTF32", "--skipInference"]
    declared = {x.name: x.shape for x in interface.inputs} | {x.name: x.shape for x in interface.state}
    dynamic = {tensor for tensor, shape in declared.items() if any(isinstance(size, str) for size in shape)}
    for index, profile in enumerate(interface.profiles if dynamic else ()):
        words += [f"--profile={index}"] * (len(interface.profiles) > 1)
        for end in ("min", "opt", "max"):
            shapes = {tensor: getattr(sizes, end) for tensor, sizes in profile.items() if tensor in dynamic}
            listed = (f"{_quoted(tensor)}:{'x'.join(map(str, shape))}" for tensor, shape in shapes.items())
            words.append(f"--{end}Shapes={','.join(listed)}")
    settings = [f"{key}={value}" for key, value in BUILDER_ENVIRONMENT.get(form, {}).items()]
    return shlex.join([*settings, "trtexec", *words])


def _quoted(name: str) -> str:
    return f"'{name}'" if ":" in name else name
