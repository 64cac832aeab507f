"""Writing the canonical graph: standard operators only, with its weights beside it."""

import json
from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass

from mdha import __version__
from mdha.errors import InputError, brief
from mdha.runtime.bundle.manifest import Manifest
from mdha.runtime.graph.composites import expand
from mdha.runtime.graph.editing import attributes_of, inputs_of, nodes_of

from .capture.tracing import reported


def write_graph(model: ir.Model, path: Path, one_file: bool = False) -> None:
    NameFixPass()(model)
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
    model.producer_name, model.producer_version = "mdha", __version__
    expand(model)
    if foreign := sorted({f"{node.domain}::{node.op_type}" for node in model.graph.all_nodes() if node.domain}):
        raise InputError(f"the model uses operators outside standard ONNX: {', '.join(foreign)}")
    with reported():  # It logs a traceback for a graph that the checker then refuses.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    if one_file:
        ir.save(model, path)
    else:
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024, alignment=4096)
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"the traced graph is not valid ONNX: {brief(error)}") from None


def describe_graph(model: ir.Model, manifest: Manifest) -> None:
    """Puts in `metadata_props` what someone who has only the ONNX file needs to drive it."""
    fields = manifest.model_dump(
        mode="json", include={"format_version", "kind", "source", "precision", "limits", "text"}
    )
    fields["state"] = [x.model_dump(include={"name", "output", "role", "update", "initial"}) for x in manifest.state]
    for name, value in fields.items():
        if value:
            model.metadata_props[f"mdha.{name}"] = value if isinstance(value, str) else json.dumps(value)


def describe_convolutions(models: list[ir.Model]) -> str:
    found: Counter[str] = Counter()
    for node in (node for model in models for node in nodes_of(model, "Conv")):
        shape, groups = inputs_of(node)[1].shape, attributes_of(node).get("group", 1)
        if shape is not None and shape[1] == 1 and shape[0] == groups:
            found[f"{groups} channels and kernel {'x'.join(map(str, shape[2:]))}"] += 1
    details = ", ".join(f"{count} with {kind}" for kind, count in found.items())
    return (
        f"{found.total()} depthwise convolutions, as grouped Conv: {details}"
        if found
        else "no depthwise convolutions found"
    )
