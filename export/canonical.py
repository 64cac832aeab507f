"""Finishing and writing the canonical graph: standard operators only, with its weights beside it."""

import json
from collections import Counter
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import CheckerPass, NameFixPass, ShapeInferencePass

from mdha import __version__
from mdha._progress import Progress
from mdha.errors import InputError, MdhaError, brief
from mdha.runtime.bundle.files import Draft
from mdha.runtime.bundle.manifest import Manifest
from mdha.runtime.graph.composites import expand
from mdha.runtime.graph.editing import attributes_of, inputs_of, nodes_of, read_graph

from .capture.tracing import reported


def finish_graph(model: ir.Model) -> None:
    """Writes out its composite ops, gives every value its type, and checks it. It reads no large weight."""
    NameFixPass()(model)
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
    model.producer_name, model.producer_version = "mdha", __version__
    expand(model)
    if foreign := sorted({f"{node.domain}::{node.op_type}" for node in model.graph.all_nodes() if node.domain}):
        raise InputError(f"the model uses operators outside standard ONNX: {', '.join(foreign)}")
    with reported():  # It logs a traceback for a graph that the checker then refuses.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    try:
        CheckerPass(full_check=True)(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"the traced graph is not valid ONNX: {brief(error)}") from None


def write_graphs(draft: Draft, progress: Progress) -> None:
    """The gate ran the draft, so each weight is read back and compared."""
    weights = [x.const_value for model in draft.models.values() for x in _weights(model) if x.const_value]
    total, done = sum(x.nbytes for x in weights), 0

    def count(tensor: ir.TensorProtocol, _: object) -> None:
        nonlocal done
        progress("Writing the bundle", done, total)
        done += tensor.nbytes

    for name, model in draft.models.items():
        path = draft.path / draft.manifest.graphs[name].file
        ir.save(
            model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024, alignment=4096, callback=count
        )
        progress("Reading the bundle back", 0, 0)
        written = {value.name: value.const_value for value in _weights(read_graph(path))}
        for value in _weights(model):
            if not _same_bytes(value.const_value, written.pop(value.name, None)):
                raise MdhaError(f"{value.name} changed as it was written to {path}; check the disk, and export again")


def _weights(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def _same_bytes(first: Any, second: Any) -> bool:
    return second is not None and np.array_equal(*(x.numpy().reshape(-1).view(np.uint8) for x in (first, second)))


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
