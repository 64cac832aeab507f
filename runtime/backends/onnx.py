"""What the back ends on onnxruntime share, and the one that runs the canonical graph as it stands."""

import math
import os
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mdha.errors import BackendError, brief

from ..bundle.checked import private_weights
from ..bundle.files import Bundle
from ..graph.editing import values_of
from ..lowering.emulation import emulate_narrow_floats
from .base import Arrays, Backend, Bindings
from .memory import HostMemory

_INLINE_BYTES, _FLOAT = 4096, int(ir.DataType.FLOAT)
_KEPT_ROWS = 64
STOCK_SETTINGS = {"session.disable_quant_qdq": "1"}
"""Otherwise onnxruntime quantises activations wherever it sees Q/DQ weights, unasked."""


class OnnxBackend(Backend):
    """`probes` names inner tensors to return as well, where a graph has them."""

    _device: tuple[str, int] = ("cpu", 0)

    def __init__(self, bundle: Bundle, threads: int | None = None, probes: Collection[str] = ()) -> None:
        self.manifest, self.memory, self._probes = bundle.manifest, HostMemory(), probes
        self._sessions: dict[str, Any] = {}
        self._constants: dict[str, Arrays] = {}
        self._outputs: dict[str, list[str]] = {}
        self._logits = np.empty(max(_KEPT_ROWS, self.manifest.limits.max_batch) * self.manifest.vocab_size, np.float32)
        self._logits_view = self._logits
        for name, spec in bundle.manifest.graphs.items():
            model = bundle.read_graph(name)
            self._constants[name] = self._lower(model)
            if name == "model" and bundle.manifest.generates:  # Fused kernels leave some inputs with no reader.
                self._unread = {value.name for value in model.graph.inputs if not value.uses()}
                for value in [value for value in model.graph.inputs if not value.uses()]:
                    model.graph.inputs.remove(value)
            values = values_of(model) if probes else {}
            found = [values[x] for x in probes if x in values and not values[x].is_graph_output()]
            model.graph.outputs.extend(found)
            self._outputs[name] = [out.name for out in spec.results] + [value.name or "" for value in found]
            with private_weights(model) as folder:
                options = session_options(model, folder or bundle.path, threads)
                self._sessions[name] = self._session(name, model, options)

    def _lower(self, model: ir.Model) -> Arrays:
        """Returns the values of any inputs that it adds."""
        raise NotImplementedError

    def _session(self, graph: str, model: ir.Model, options: Any) -> Any:
        return open_session(model, options, ["CPUExecutionProvider"])

    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        session, names = self._sessions[graph], self._outputs[graph]
        try:
            if state is None:
                return dict(zip(names, session.run(names, {**arrays, **self._constants[graph]}), strict=True))
            return self._step(session, names, arrays, state)
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise BackendError(f"onnxruntime could not run the graph: {brief(error)}") from None

    def _step(self, session: Any, names: list[str], arrays: Arrays, state: Bindings) -> dict[str, np.ndarray]:
        """Binds only what has moved since the last step on this state.

        `bound` forgets an array before its binding changes, so an interrupt cannot leave the two at odds.
        """
        if state.cache is None:
            state.cache = self._bind_state(session, state), {}
        binding, bound = state.cache
        for name, array in arrays.items():
            if name not in self._unread and bound.get(name) is not array:
                bound[name] = None
                binding.bind_cpu_input(name, array)
                bound[name] = array
        outputs, probes = {}, names
        if names[0] == "logits":
            logits = self._logits_for((*arrays["select"].shape, self.manifest.vocab_size))
            if bound.get("logits") is not logits:
                bound["logits"] = None
                binding.bind_output("logits", "cpu", 0, _FLOAT, logits.shape, logits.ctypes.data)
                bound["logits"] = None if logits.base is None else logits  # A long chunk's are not kept alive.
            outputs, probes = {"logits": logits}, names[1:]
        for name in probes:
            binding.bind_output(name)
        self._execute(session, binding)
        if probes:
            found = binding.get_outputs()[-len(probes) :]
            outputs |= {name: x.numpy().copy() for name, x in zip(probes, found, strict=True)}
        return outputs

    def _logits_for(self, shape: tuple[int, ...]) -> np.ndarray:
        """Where a step's logits go: the same buffer each time, unless they are many."""
        if self._logits_view.shape != shape:
            if math.prod(shape) > self._logits.size:
                return np.empty(shape, np.float32)
            self._logits_view = self._logits[: math.prod(shape)].reshape(shape)
        return self._logits_view

    def _bind_state(self, session: Any, state: Bindings) -> Any:
        binding = session.io_binding()
        for bind, tensors in ((binding.bind_input, state.inputs), (binding.bind_output, state.outputs)):
            for name, address, shape, dtype in (x for x in tensors if x.name not in self._unread):
                bind(name, *self._device, int(ir.DataType.from_numpy(dtype)), shape, address)
        for name, array in self._constants["model"].items():
            binding.bind_cpu_input(name, array)
        return binding

    def _execute(self, session: Any, binding: Any) -> None:
        session.run_with_iobinding(binding)

    def close(self) -> None:
        self._sessions.clear()
        self._constants.clear()


class CanonicalBackend(OnnxBackend):
    """The graph's own standard operators, with no lowering. The parity gate runs this."""

    name = "canonical"
    ragged = True

    def _lower(self, model: ir.Model) -> Arrays:
        self.simulated = bool(emulate_narrow_floats(model)) or self.simulated
        return {}


def session_options(model: ir.Model, folder: os.PathLike[str], threads: int | None) -> Any:
    """Options that let onnxruntime find the model's weights, on disk in `folder` or in memory."""
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Its failures reach us as exceptions.
    options.intra_op_num_threads = threads or default_threads()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    for key, value in STOCK_SETTINGS.items():
        options.add_session_config_entry(key, value)
    return options


def default_threads() -> int:
    """0 is onnxruntime's one per physical core, which ignores the process's CPU affinity and its container's quota."""
    from loky import cpu_count

    allowed = int(cpu_count())
    return allowed if allowed < (os.cpu_count() or 0) else 0


def open_session(model: ir.Model, options: Any, providers: list[Any]) -> Any:
    """Weights that a rewrite made go in beside the protobuf, which cannot hold more than 2 GB."""
    made: dict[str, ir.TensorProtocol] = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.nbytes <= _INLINE_BYTES:
            continue
        if tensor.dtype.bitwidth >= 8:
            made[name] = tensor
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor("memory", 0, tensor.nbytes, tensor.dtype, shape=shape, name=name)
    try:
        serialised = ir.to_proto(model).SerializeToString()
    finally:
        for name, tensor in made.items():
            model.graph.initializers[name].const_value = tensor
    wrap = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
    arrays = [np.ascontiguousarray(x.numpy()) for x in made.values()]
    values = [wrap(array, int(x.dtype)) for array, x in zip(arrays, made.values(), strict=True)]
    if made:
        options.add_external_initializers(list(made), values)  # The session copies them.
    try:
        return ort.InferenceSession(serialised, options, providers, enable_fallback=0)
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise BackendError(f"onnxruntime could not load the graph: {brief(error)}") from None
