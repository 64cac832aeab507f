"""From an ATen program to a clean ONNX graph."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.utils._pytree import tree_structure

from mdha.errors import InputError
from mdha.runtime.bundle.manifest import REFUSED, GraphSpec, TensorSpec
from mdha.runtime.graph.composites import DOMAIN
from mdha.runtime.graph.editing import add_weight, array_of, attributes_of, inputs_of, nodes_of, tidy

from ..capture.checks import Decision
from ..capture.nodes import name_of
from ..capture.patches import recurrent_at_any_length
from ..capture.places import PLACE, Place
from ..capture.refusals import described, line_of
from ..capture.tracing import reported, to_program
from .empty_rows import expand_masks
from .exact import make_exact
from .refusing import add_refusals
from .translations import TRANSLATIONS, exact_optimiser

OPSET = 24  # TensorRT 11 documents opsets up to 24.


@dataclass
class Traced:
    model: ir.Model
    """With each block still one node."""
    spec: GraphSpec


def with_spec(
    model: ir.Model, inputs: list[TensorSpec], axes: dict[str, tuple[int, int]], checks: Sequence[str] = ()
) -> Traced:
    outputs = [
        TensorSpec(
            name=value.name or "",
            dtype=(value.dtype or ir.DataType.FLOAT).numpy().name,
            shape=[x if isinstance(x, int) else x.value or "any" for x in value.shape or ()],
        )
        for value in model.graph.outputs
        if value.name != REFUSED
    ]
    return Traced(model, GraphSpec(file="model.onnx", inputs=inputs, outputs=outputs, axes=axes, checks=list(checks)))


def named(name: str, x: Tensor) -> Tensor:
    """Gives `x` this name in the graph."""
    return torch.onnx.ops.symbolic(f"{DOMAIN}::Name", [x], {"name": name}, dtype=x.dtype, shape=x.shape, version=1)


def trace(module: nn.Module, inputs: Sequence[Tensor], specs: Sequence[TensorSpec], outputs: list[str]) -> ir.Model:
    """`module.forward` takes the inputs as one list. The named axes of `specs` are dynamic."""
    return _cleaned(_converted(to_program(module, inputs, specs), specs, outputs), specs)


def to_onnx(
    program: ExportedProgram, specs: Sequence[TensorSpec], outputs: list[str], checks: Sequence[Decision]
) -> tuple[ir.Model, list[str]]:
    """A user's module, and what each value of its output `REFUSED` says."""
    with _also_returning(program, [check.holds for check in checks]):
        converted = _converted(program, specs, outputs + [f"{REFUSED}/{number}" for number in range(len(checks))])
    # With one such axis its limit sees to those indices.
    several = len({axis for spec in specs for axis in spec.shape if isinstance(axis, str)} - {"batch"}) > 1
    causes = add_refusals(converted.model, [check.text for check in checks], by_shapes=several)
    return _cleaned(converted, specs, users=True), causes


@contextmanager
def _also_returning(program: ExportedProgram, nodes: list[fx.Node]) -> Iterator[None]:
    """torch's exporter drops assertions, and all that leads only to them."""
    output, call = program.graph.output_node(), program.module_call_graph[0].signature
    assert call is not None
    results: Any = output.args[0]
    specs, structure = program.graph_signature.output_specs, call.out_spec
    output.args, call.out_spec = ((*results, *nodes),), tree_structure([0] * (structure.num_leaves + len(nodes)))
    specs += [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in nodes]
    try:
        yield
    finally:
        output.args, call.out_spec = (results,), structure
        del specs[len(results) :]


def _converted(program: ExportedProgram, specs: Sequence[TensorSpec], outputs: list[str]) -> torch.onnx.ONNXProgram:
    with reported(), _blaming(program), torch.no_grad(), recurrent_at_any_length():
        converted = torch.onnx.export(
            program,
            opset_version=OPSET,
            input_names=[spec.name for spec in specs],
            output_names=outputs,
            verbose=False,
            optimize=False,
            custom_translation_table=TRANSLATIONS,
        )
    assert converted is not None
    return converted


@contextmanager
def _blaming(program: ExportedProgram) -> Iterator[None]:
    """torch names the node that it cannot convert, in its own words."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        if not (found := re.search(r"target=torch\.ops\.\w+\.(\w+)", str(error.__cause__))):
            raise
        # It may have been decomposed into one with a like name.
        nodes = {name_of(node): node for node in reversed(program.graph.nodes) if line_of(node)}
        place = next((line_of(nodes[name]) for name in get_close_matches(found[1], nodes, 1, 0.4)), None)
        raise InputError(
            f"{described(place)} uses {found[1]} in a way that has no ONNX form; compute that with other operators"
        ) from error


def _cleaned(converted: torch.onnx.ONNXProgram, specs: Sequence[TensorSpec], users: bool = False) -> ir.Model:
    with reported(), exact_optimiser():
        _fold_weights(converted.model)  # Before the optimiser, which would copy them and lose their names.
        converted.optimize()
    model = converted.model
    make_exact(model, model.graph.inputs, nan=users)
    _name_axes(model, specs)
    _apply_names(model)
    expand_masks(model)
    _fold_weights(model)
    for name, value in list(model.graph.initializers.items()):
        value.name = name.removeprefix("model.") if name.count(".") > 1 else name
    _name_nodes(model)
    ClearMetadataAndDocStringPass()(model)  # Stack traces would put the user's paths in the bundle.
    return model


def _name_axes(model: ir.Model, specs: Sequence[TensorSpec]) -> None:
    names: dict[Any, str] = {}
    for value, spec in zip(model.graph.inputs, specs, strict=True):
        for traced, axis in zip(value.shape or (), spec.shape, strict=True):
            if isinstance(axis, str):
                if isinstance(traced, int):
                    raise InputError(
                        f"the model's code bakes in the {axis} of {spec.name} as {traced}; remove the constant "
                        "(often a view, a Python loop or int(...)), or leave that axis out of dynamic_axes"
                    )
                names.setdefault(traced.value, axis)
        value.shape = ir.Shape(spec.shape)
    for value in (value for node in model.graph for value in node.outputs if value.shape is not None):
        value.shape = ir.Shape([x if isinstance(x, int) else names.get(x.value) for x in value.shape or ()])


def _name_nodes(model: ir.Model) -> None:
    """By the module that each comes from, or where the optimiser lost that, the module of the node before."""
    module, place = "", None
    for index, node in enumerate(model.graph):
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            module = (["", *ast.literal_eval(scopes)][-2]).partition(".")[2]
        frames = re.findall(r'File "(.*?)", line (\d+)', node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        if own := [(file, int(line)) for file, line in frames if not file.startswith(torch.__path__[0])]:
            place = Place(*own[-1], module)
        node.name, node.meta[PLACE] = f"{module}/{node.op_type}_{index}".removeprefix("/"), place


def _apply_names(model: ir.Model) -> None:
    for node in nodes_of(model, "Name", DOMAIN):
        (value,) = inputs_of(node)
        node.outputs[0].replace_all_uses_with(value)
        model.graph.remove(node, safe=True)
        value.name = attributes_of(node)["name"]


def _fold_weights(model: ir.Model) -> None:
    """Transposes matrices and repeats shared taps ahead of time. A tied weight stays one tensor."""
    for node in list(model.graph):
        inputs = inputs_of(node)
        if node.op_type not in ("Transpose", "Gather") or node.outputs[0].is_graph_output():
            continue
        if not all(value.is_initializer() for value in inputs) or len(inputs[0].consumers()) > 1:
            continue
        weight, settings = inputs[0], attributes_of(node)
        if node.op_type == "Gather":
            data: Any = np.take(array_of(weight), array_of(inputs[1]), settings.get("axis", 0))
        else:
            data = _transposed(weight.const_value, settings["perm"])
        name, weight.name = weight.name, f"{weight.name}/unfolded"
        node.outputs[0].replace_all_uses_with(add_weight(model.graph, name, data))
        model.graph.remove(node, safe=True)
    tidy(model)


def _transposed(tensor: ir.TensorProtocol, order: Sequence[int]) -> ir.TensorProtocol:
    """Made only when it is written, so that export never holds a second copy of the model."""

    def make() -> ir.TensorProtocol:
        return ir.tensor(torch.from_numpy(tensor.numpy()).permute(*order).contiguous().numpy())

    return ir.LazyTensor(make, tensor.dtype, ir.Shape([tensor.shape.numpy()[axis] for axis in order]))
