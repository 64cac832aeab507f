"""From a PyTorch module to a clean ONNX graph, through `torch.export`."""

import ast
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition

from mdha.errors import InputError, MdhaError, brief
from mdha.runtime.bundle.manifest import TensorSpec
from mdha.runtime.graph.composites import DOMAIN
from mdha.runtime.graph.editing import add_weight, array_of, attributes_of, inputs_of, nodes_of, tidy

from .masks import expand_masks

OPSET = 24  # TensorRT 11 documents opsets up to 24.


def named(name: str, x: Tensor) -> Tensor:
    """Gives `x` this name in the graph."""
    return torch.onnx.ops.symbolic(f"{DOMAIN}::Name", [x], {"name": name}, dtype=x.dtype, shape=x.shape, version=1)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eager evaluation in full precision, after which each submodule is as the user left it."""
    modes = {part: part.training for part in module.modules()}
    # torch's fused inference path cannot be traced, and gives other values at padding.
    fast = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        module.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _without_autocast():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for part, training in modes.items():
            part.training = training


@contextmanager
def _without_autocast() -> Iterator[None]:
    """Also where the module's code asks for it: the bundle's precision is the export's choice."""
    with (
        torch.autocast("cpu", enabled=False),
        patch.multiple(torch.autocast, __enter__=lambda self: self, __exit__=lambda *_: None),
    ):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """torch's exporter logs about itself, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@contextmanager
def reported() -> Iterator[None]:
    try:
        with _quiet():
            yield
    except MdhaError:
        raise
    except Exception as error:  # tracing runs the user's code
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ else error
        raise InputError(f"torch.export cannot trace this model: {type(cause).__name__}: {brief(cause)}") from error


def trace(module: nn.Module, inputs: Sequence[Tensor], specs: Sequence[TensorSpec], outputs: list[str]) -> ir.Model:
    """`module.forward` takes the inputs as one list. The named axes of `specs` are dynamic."""
    return to_onnx(to_program(module, inputs, specs), specs, outputs)


def to_program(module: nn.Module, inputs: Sequence[Tensor], specs: Sequence[TensorSpec]) -> ExportedProgram:
    """The first half of `trace`."""
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)} for spec in specs
    ]
    with reported(), evaluating(module), _traceable(module):
        return torch.export.export(module, (list(inputs),), dynamic_shapes=(dynamic,), strict=False)


@contextmanager
def _traceable(module: nn.Module) -> Iterator[None]:
    """Swaps what reads a tensor's values or pins its size, for no need, with what gives the same result."""
    files = {getattr(type(part).forward, "__globals__", {}).get("__name__") for part in module.modules()}
    with ExitStack() as stack:
        stack.enter_context(_recurrent_at_any_length())
        stack.enter_context(patch("torch.nn.modules.transformer._detect_is_causal_mask", _causal_hint))
        stack.enter_context(patch("torch.max_pool1d", _max_pool1d))
        for file in (sys.modules[name] for name in files if name in sys.modules and not name.startswith("torch.")):
            if not hasattr(file, "len"):
                stack.enter_context(patch.object(file, "len", _length, create=True))
        yield


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.dim() else len(x)


def _max_pool1d(x: Tensor, *settings: Any, **named: Any) -> Tensor:
    pooled: Tensor = torch.max_pool1d_with_indices(x, *settings, **named)[0]
    return pooled


@contextmanager
def _recurrent_at_any_length() -> Iterator[None]:
    """Otherwise torch works out an LSTM's shapes step by step, and takes the length for a constant from there on."""
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        yield


def _causal_hint(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """Without a hint, torch's Transformer stacks read the mask's values to find one. The mask alone gives the same."""
    return is_causal is True


def to_onnx(program: ExportedProgram, specs: Sequence[TensorSpec], outputs: list[str]) -> ir.Model:
    """The second half of `trace`."""
    with reported(), torch.no_grad(), _recurrent_at_any_length():
        converted = torch.onnx.export(
            program,
            opset_version=OPSET,
            input_names=[spec.name for spec in specs],
            output_names=outputs,
            verbose=False,
            optimize=False,
        )
        assert converted is not None
        _fold_weights(converted.model)  # Before the optimiser, which would copy them and lose their names.
        converted.optimize()
    model = converted.model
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
    module = ""
    for index, node in enumerate(model.graph):
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            module = (["", *ast.literal_eval(scopes)][-2]).partition(".")[2]
        node.name = f"{module}/{node.op_type}_{index}".removeprefix("/")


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
