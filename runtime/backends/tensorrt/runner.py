"""Running one deserialised engine: its contexts and CUDA graphs."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mdha.errors import BackendError, brief

from ...bundle.manifest import Manifest
from ...lowering.gpu.shortlist import OUTPUTS, output_shapes
from ..base import Arrays, Bindings
from ..gpu import Gpu
from ..staging import Layout, Staging
from .kernel_cache import KernelCache
from .records import DECODE, PREFILL, SHARED

_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
MAX_GRAPHS = 32
CAPTURE_AT = 3
"""A shape gets a context and a graph of its own once it has come this often."""


@dataclass
class _Call:
    """A context that is set up for one set of shapes and addresses."""

    context: Any
    layout: Layout
    graph: Any = None


class Runner:
    """All contexts share one scratch buffer, since calls never overlap.

    It captures graphs if it has an `on_failed_capture`, which is told the cause if it has to stop.
    """

    def __init__(
        self,
        trt: Any,
        engine: Any,
        gpu: Gpu,
        manifest: Manifest,
        graph: str,
        kernels: KernelCache,
        on_failed_capture: Callable[[str], None] | None,
    ) -> None:
        self._trt, self._engine, self._gpu, self._on_failed_capture = trt, engine, gpu, on_failed_capture
        self._capture = on_failed_capture is not None
        self._names = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
        # Not always the manifest's: TensorRT has no float64, and few integer types.
        self._types = {name: _numpy_type(engine.get_tensor_dtype(name)) for name in self._names}
        self._outputs = {spec.name: np.dtype(spec.dtype) for spec in manifest.graphs[graph].results}
        self.shortlists = manifest.generates and self._names >= set(OUTPUTS)  # Format 1's engines have none.
        if self.shortlists:
            self._outputs = {name: dtype for name, (_, dtype) in output_shapes((), 0).items()}
        self.staging, self.profiles = Staging(gpu), engine.num_optimization_profiles
        self._captured: OrderedDict[Any, _Call] = OrderedDict()
        self._seen: dict[Any, int] = {}
        self._scratch = gpu.allocate(engine.device_memory_size_v2)
        self.kernels = kernels
        self._configs = [self._config(profile) for profile in range(self.profiles)]
        self._contexts = [self._context(profile) for profile in range(self.profiles)]

    def run(
        self, arrays: Arrays, state: Bindings | None, whole: Sequence[tuple[int, int]] = ()
    ) -> dict[str, np.ndarray]:
        self.staging.settle()
        profile = PREFILL
        if state is not None:
            batch, length = arrays["tokens"].shape
            profile = DECODE if length == 1 else SHARED if batch > 1 else PREFILL
        arrays = {name: array for name, array in arrays.items() if name in self._names}
        key = (state, *(array.shape for array in arrays.values()))
        call, capture = self._captured.get(key), False
        if call is not None:
            self._captured.move_to_end(key)
        else:
            capture = profile == DECODE and self._capture and self._is_due(key)
            call = self._prepare(self._context(DECODE) if capture else self._contexts[profile], arrays, state)
        for name, array in arrays.items():
            call.layout.host[name][...] = array
        results = self.staging.call(call.layout, partial(self._enqueue, call), whole)
        if capture:  # It has now run once uncaptured, as TensorRT requires.
            self._keep(key, call)
        return {name: array.astype(self._outputs[name], copy=False) for name, array in results.items()}

    def drop_graphs(self) -> None:
        self._seen.clear()
        while self._captured:
            self._gpu.call("cudaGraphExecDestroy", self._captured.popitem()[1].graph)

    def close(self) -> None:
        self.drop_graphs()
        self._contexts.clear()
        self._configs.clear()
        self.kernels.close()
        self._engine = None

    def _is_due(self, key: Any) -> bool:
        self._seen[key] = self._seen.get(key, 0) + 1
        return self._seen[key] == CAPTURE_AT

    def _config(self, profile: int) -> Any:
        config = _required(self._engine.create_runtime_config(), "create a runtime config")
        config.set_execution_context_allocation_strategy(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if hasattr(config, "create_runtime_cache"):  # TensorRT-RTX compiles kernels for each context.
            self.kernels.attach(config)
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
        bound = [x for x in state.inputs if x.name in self._names]
        for name, shape in ({name: x.shape for name, x in arrays.items()} | {x.name: x.shape for x in bound}).items():
            _required(context.set_input_shape(name, shape), f"take {name} with shape {list(shape)}")
        if missing := context.infer_shapes():
            raise BackendError(f"TensorRT has no shape for {', '.join(missing)}; run `mdha build` again")
        inputs = {name: (array.shape, self._types[name]) for name, array in arrays.items()}
        outputs = {name: (tuple(context.get_tensor_shape(name)), self._types[name]) for name in self._outputs}
        if any(size < 0 for shape, _ in outputs.values() for size in shape):
            raise BackendError("an output's shape depends on the data, which this back end cannot run; use another")
        layout = self.staging.lay_out(inputs, outputs, self.drop_graphs)
        for name, address in (
            self.staging.addresses(layout) | {x.name: x.address for x in bound + state.outputs}
        ).items():
            _required(context.set_tensor_address(name, address), f"bind {name}")
        return _Call(context, layout)

    def _enqueue(self, call: _Call) -> None:
        if call.graph is not None:
            self._gpu.call("cudaGraphLaunch", call.graph, self._gpu.stream)
            return
        self.staging.send(call.layout)
        _required(call.context.execute_async_v3(self._gpu.stream), "run the engine")
        self.staging.receive(call.layout)

    def _keep(self, key: Any, call: _Call) -> None:
        """The graph keeps its context, whose state it has frozen."""
        try:
            call.graph = self._record(call)
        except RuntimeError as error:  # BackendError, or TensorRT's own
            self._capture = False
            assert self._on_failed_capture is not None
            self._on_failed_capture(brief(error))
            return
        self._captured[key] = call
        if len(self._captured) > MAX_GRAPHS:
            oldest, evicted = self._captured.popitem(last=False)
            self._gpu.call("cudaGraphExecDestroy", evicted.graph)
            self._seen.pop(oldest, None)

    def _record(self, call: _Call) -> Any:
        """Capturing runs nothing."""
        gpu, capturable = self._gpu, getattr(call.context, "is_stream_capturable", None)
        if capturable is not None and not capturable(gpu.stream):
            raise BackendError("TensorRT says that this engine cannot be captured")
        gpu.call("cudaStreamBeginCapture", gpu.stream, gpu.cuda.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed)
        graph = None
        try:
            try:
                self._enqueue(call)
            finally:
                graph = gpu.call("cudaStreamEndCapture", gpu.stream)
            return gpu.call("cudaGraphInstantiate", graph, 0)
        finally:
            if graph is not None:
                gpu.call("cudaGraphDestroy", graph)


def _numpy_type(data_type: Any) -> np.dtype:
    return np.dtype(_NUMPY_NAMES.get(data_type.name, data_type.name.lower()))


def _required(result: Any, action: str) -> Any:
    """TensorRT reports failure as False or None, and logs the cause."""
    if result is None or result is False:
        raise BackendError(f"TensorRT could not {action}; its own message is above")
    return result
