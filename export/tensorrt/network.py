"""From a bundle's graph to the network that TensorRT's parser makes of it."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from mdha.errors import BackendError
from mdha.runtime.backends.tensorrt.records import profiles, step_vocabulary
from mdha.runtime.bundle.checked import private_weights
from mdha.runtime.bundle.files import Bundle
from mdha.runtime.bundle.interface import Interface
from mdha.runtime.lowering.gpu.tensorrt import Form, lower_for_tensorrt
from mdha.runtime.lowering.interface import describe


@dataclass
class Parsed:
    builder: Any
    network: Any
    parser: Any
    """It owns the network's weights, so it must live as long."""
    rewrites: dict[str, int]
    interface: Interface


def parse_graph(trt: Any, logger: Any, bundle: Bundle, graph: str, plugin: bool, form: Form = "fused") -> Parsed:
    path = bundle.path / bundle.manifest.graphs[graph].file
    model = bundle.read_graph(graph)
    rewrites = lower_for_tensorrt(model, plugin, form, step_vocabulary(bundle.manifest, graph))
    if plugin and graph == "model" and "plugin convolutions" not in rewrites:
        raise BackendError("this model has no causal depthwise convolution with state; leave --plugin out")
    builder = trt.Builder(logger)
    # TensorRT 10 needs the flag. TensorRT 11 and TensorRT-RTX are always strongly typed.
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = trt.OnnxParser(network, logger)
    with private_weights(model) as folder:  # The path locates the weights.
        parsed = parser.parse(ir.to_proto(model).SerializeToString(), str((folder or bundle.path) / path.name))
    if not parsed:
        if not parser.num_errors:
            raise BackendError(f"TensorRT cannot parse {path.name}")
        error = parser.get_error(0)
        raise BackendError(
            f"TensorRT cannot parse node {error.node_name()!r} ({error.node_operator()}) of {path.name}: "
            f"{' '.join(error.desc().split())[:300]}; change that operation, or use the cuda back end"
        )
    manifest = bundle.manifest
    interface = describe(manifest, manifest.graphs[graph], model, profiles(manifest, graph), "tensorrt")
    return Parsed(builder, network, parser, rewrites, interface)
