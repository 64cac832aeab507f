"""Running one deserialised engine: contexts, staging buffers and CUDA graphs."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mdha.errors import BackendError

from ..bundle.engine_records import DECODE, PREFILL
from ..bundle.manifest import Manifest
from ..state.memory import Buffer, aligned
from .base import Arrays, Bindings
from .gpu import Gpu

MAX_GRAPHS = 32
_CAPTURE_AT = 3  # A shape gets a context and a graph of its own once it has come this often.


class _Staged(NamedTuple):
    offset: int
    host: np.ndarray


@dataclass
class _Call:
    """A context that is set up for one set of shapes and addresses."""

    context: Any
    inputs: dict[str, _Staged] = field(default_factory=dict)
    outputs: dict[str, _Staged] = field(default_factory=dict)
    input_bytes: int = 0
    total_bytes: int = 0
    graph: Any = None


class Runner:
    """Inputs and outputs pass through one pinned buffer and its twin on the device, one copy each way.

    All contexts share one scratch buffer, since calls never overlap.
    """

    def __init__(self, trt: Any, engine: Any, gpu: Gpu, manifest: Manifest, graph: str, capture: bool) -> None:
        self._trt, self._engine, self._gpu, self._capture = trt, engine, gpu, capture
        self._outputs = {spec.name: np.dtype(spec.dtype) for spec in manifest.graphs[graph].outputs}
        self._captured: OrderedDict[Any, _Call] = OrderedDict()
        self._seen: dict[Any, int] = {}
        self._host = self._device = Buffer(0, 0)
        self._scratch = gpu.allocate(engine.device_memory_size_v2)
        self._cache: Any = None
        self._enqueued = False
        self._configs = [self._config(profile) for profile in range(engine.num_optimization_profiles)]
        self._contexts = [self._context(profile) for profile in range(engine.num_optimization_profiles)]

    def run(self, arrays: Arrays, state: Bindings | None) -> dict[str, np.ndarray]:
        if self._enqueued:  # An interrupted call is still on the stream, and would read the inputs of this one.
            self._gpu.synchronise()
        decoding = state is not None and arrays["tokens"].shape[1] == 1
        key = (state, *(array.shape for array in arrays.values()))
        call, capture = self._captured.get(key), False
        if call is not None:
            self._captured.move_to_end(key)
        else:
            capture = decoding and self._capture and self._is_due(key)
            context = self._context(DECODE) if capture else self._contexts[DECODE if decoding else PREFILL]
            call = self._prepare(context, arrays, state)
        for name, array in arrays.items():
            call.inputs[name].host[...] = array
        self._enqueued = True
        if call.graph is not None:
            self._gpu.call("cudaGraphLaunch", call.graph, self._gpu.stream)
        else:
            self._enqueue(call)
        self._gpu.synchronise()
        self._enqueued = False
        results = {name: staged.host.copy() for name, staged in call.outputs.items()}
        if capture:  # It has now run once uncaptured, as TensorRT requires.
            self._record(key, call)
        return results

    def drop_graphs(self) -> None:
        self._seen.clear()
        while self._captured:
            self._gpu.call("cudaGraphExecDestroy", self._captured.popitem()[1].graph)

    def close(self) -> None:
        self.drop_graphs()
        self._contexts.clear()
        self._configs.clear()
        self._cache = self._engine = None

    def _is_due(self, key: Any) -> bool:
        self._seen[key] = self._seen.get(key, 0) + 1
        return self._seen[key] == _CAPTURE_AT

    def _config(self, profile: int) -> Any:
        config = _required(self._engine.create_runtime_config(), "create a runtime config")
        config.set_execution_context_allocation_strategy(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if hasattr(config, "create_runtime_cache"):  # TensorRT-RTX compiles kernels for each context.
            self._cache = self._cache or _required(config.create_runtime_cache(), "create a kernel cache")
            _required(config.set_runtime_cache(self._cache), "set the kernel cache")
            if profile == DECODE and self._capture:  # A graph would freeze the kernels that LAZY starts with.
                eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
                config.dynamic_shapes_kernel_specialization_strategy = eager
        return config

    def _context(self, profile: int) -> Any:
        context = _required(self._engine.create_execution_context(self._configs[profile]), "create a context")
        context.set_optimization_profile_async(profile, self._gpu.stream)  # It raises where others return False.
        context.set_device_memory(self._scratch.address, self._scratch.size)
        return context

    def _prepare(self, context: Any, arrays: Arrays, state: Bindings | None) -> _Call:
        state = state or Bindings()
        shapes = {name: array.shape for name, array in arrays.items()} | {x.name: x.shape for x in state.inputs}
        for name, shape in shapes.items():
            _required(context.set_input_shape(name, shape), f"take {name} with shape {list(shape)}")
        if missing := context.infer_shapes():
            raise BackendError(f"TensorRT has no shape for {', '.join(missing)}; run `mdha build` again")
        inputs = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        outputs = {name: (tuple(context.get_tensor_shape(name)), dtype) for name, dtype in self._outputs.items()}
        if any(size < 0 for shape, _ in outputs.values() for size in shape):
            raise BackendError("an output's shape depends on the data, which this back end cannot run; use another")

        call = _Call(context, input_bytes=_size(inputs.values()))
        call.total_bytes = call.input_bytes + _size(outputs.values())
        self._reserve(call.total_bytes)
        offset = 0
        for staged, tensors in ((call.inputs, inputs), (call.outputs, outputs)):
            for name, (shape, dtype) in tensors.items():
                staged[name] = _Staged(offset, np.ndarray(shape, dtype, self._host.owner, offset))
                offset += _size([(shape, dtype)])
        addresses = {name: self._device.address + x.offset for name, x in (call.inputs | call.outputs).items()}
        for name, address in (addresses | {x.name: x.address for x in state.inputs + state.outputs}).items():
            _required(context.set_tensor_address(name, address), f"bind {name}")
        return call

    def _reserve(self, size: int) -> None:
        if size > self._device.size:
            self.drop_graphs()
            old, self._device = (self._host, self._device), Buffer(0, 0)
            for buffer in old:
                self._gpu.free(buffer)
            size = 1 << (size - 1).bit_length()
            self._host = self._gpu.allocate_pinned(size)
            self._device = self._gpu.allocate(size)

    def _enqueue(self, call: _Call) -> None:
        host, device, split = self._host.address, self._device.address, call.input_bytes
        self._gpu.transfer(device, host, split)
        _required(call.context.execute_async_v3(self._gpu.stream), "run the engine")
        self._gpu.transfer(host + split, device + split, call.total_bytes - split)

    def _record(self, key: Any, call: _Call) -> None:
        """Capturing runs nothing. The graph keeps its context, whose state it has frozen."""
        gpu, capturable = self._gpu, getattr(call.context, "is_stream_capturable", None)
        if capturable is not None and not capturable(gpu.stream):
            return
        gpu.call("cudaStreamBeginCapture", gpu.stream, gpu.cuda.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed)
        graph = None
        try:
            try:
                self._enqueue(call)
            finally:
                graph = gpu.call("cudaStreamEndCapture", gpu.stream)
            call.graph = gpu.call("cudaGraphInstantiate", graph, 0)
        except BackendError as error:
            raise BackendError(f"cannot capture a CUDA graph ({error}); set MDHA_CUDA_GRAPHS=0") from None
        finally:
            if graph is not None:
                gpu.call("cudaGraphDestroy", graph)
        self._captured[key] = call
        if len(self._captured) > MAX_GRAPHS:
            oldest, evicted = self._captured.popitem(last=False)
            gpu.call("cudaGraphExecDestroy", evicted.graph)
            self._seen.pop(oldest, None)


def _size(tensors: Iterable[tuple[tuple[int, ...], np.dtype]]) -> int:
    return sum(aligned(max(1, math.prod(shape) * dtype.itemsize)) for shape, dtype in tensors)


def _required(result: Any, action: str) -> Any:
    """TensorRT reports failure as False or None, and logs the cause."""
    if result is None or result is False:
        raise BackendError(f"TensorRT could not {action}; its own message is above")
    return result
