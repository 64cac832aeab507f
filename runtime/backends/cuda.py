"""onnxruntime's CUDA provider on the canonical operators, with the state on the device."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mdha.errors import BackendError, UnavailableError, brief

from ..bundle.files import Bundle
from ..graph.editing import Builder
from ..lowering.gpu.cuda import lower_for_cuda
from ..lowering.gpu.shortlist import output_shapes
from .base import Arrays, Bindings, shared_call
from .footprint import footprint, require_room
from .gpu import Gpu, describe_gpu
from .onnx import OnnxBackend, open_session
from .staging import Staging

PROVIDER, DEVICE_TYPE = "CUDAExecutionProvider", "cuda"
_REMEDY = "pip install 'onnxruntime-gpu[cuda,cudnn]', and see `mdha doctor`"
# Shape arithmetic belongs on the CPU. These do not.
_HEAVY = {"Attention", "Conv", "FusedMatMul", "GatherND", "Gemm", "MatMul", "MatMulNBits", "TensorScatter"}
_HEAVY |= {"MatMulBlockQuantizedFp8Weight"}


class CudaBackend(OnnxBackend):
    """onnxruntime works on the stream that the pool copies on, so a step waits once, at its end."""

    name = "cuda"
    shortlists = True
    window_multiple = 16  # A masked attention over no multiple of 4 falls to the unfused kernel.

    def __init__(self, bundle: Bundle, device: int, threads: int | None, state_bytes: int = 0) -> None:
        self.identity = describe_gpu(device) | {"onnxruntime": ort.__version__}
        if PROVIDER not in ort.get_available_providers():
            raise UnavailableError(f"this onnxruntime has no CUDA provider; {_REMEDY}")
        with contextlib.redirect_stdout(io.StringIO()):  # It prints about each library that it misses.
            ort.preload_dlls()
        self.manifest, self.shared, self._device = bundle.manifest, shared_call(bundle.manifest), (DEVICE_TYPE, device)
        self._unsynchronised = ort.RunOptions()
        self._unsynchronised.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._gpu = Gpu(device)
        try:
            require_room(self._gpu, footprint(bundle, state_bytes))
            self._try_the_gpu()
            super().__init__(bundle, threads)
        except BaseException:
            self._gpu.close()
            raise
        self.memory, self._staging = self._gpu, Staging(self._gpu)

    def _try_the_gpu(self) -> None:
        """The provider also loads without cuDNN, and on a GPU that the wheel has no code for."""
        op, x = Builder(), ir.val("x", ir.DataType.FLOAT, [1, 1, 2])
        y = op("Sin", op("Conv", x, np.ones((1, 1, 2), np.float32)))
        op.name_nodes("trial")
        y.type = x.type
        model = ir.Model(ir.Graph([x], [y], nodes=op.nodes, opset_imports={"": 21}, name="trial"), ir_version=10)
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = self._session("trial", model, options)
        try:
            session.run(None, {"x": np.ones((1, 1, 2), np.float32)})
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise UnavailableError(
                f"onnxruntime cannot run a convolution on this GPU ({brief(error)}), so it lacks cuDNN or code for "
                f"the GPU; {_REMEDY}, or use the tensorrt back end"
            ) from None

    def _lower(self, model: ir.Model) -> Arrays:
        assert self.identity is not None
        step = self.manifest.generates and any(value.name == "select" for value in model.graph.inputs)
        rounds = lower_for_cuda(model, int(self.identity["arch"][2:]), self.manifest.vocab_size if step else 0)
        self.quantises_activations = self.quantises_activations or rounds
        return {}

    def _session(self, graph: str, model: ir.Model, options: Any) -> Any:
        """A provider that fails to load is only logged, so the session is asked what it really uses."""
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.disable_qdq_constant_folding", "1")  # It would upload floats.
        # Chunk lengths vary, and by default cuDNN would time every algorithm for each new one.
        settings = {"device_id": str(self._device[1]), "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
        settings["user_compute_stream"] = str(self._gpu.stream)
        try:
            session = open_session(model, options, [(PROVIDER, settings)])
        except BackendError as error:
            raise UnavailableError(str(error)) from None
        if PROVIDER not in session.get_providers():
            raise UnavailableError(f"onnxruntime could not load its CUDA provider's libraries; {_REMEDY}")
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER]
        if on_cpu := _HEAVY & {node.op_type for part in parts for node in part.get_nodes()}:
            raise UnavailableError(
                f"the CUDA provider has no {self.manifest.precision} kernel for {', '.join(sorted(on_cpu))}; "
                "use another precision or the tensorrt back end"
            )
        return session

    def run_shortlisted(
        self, arrays: Arrays, state: Bindings, whole: Sequence[tuple[int, int]]
    ) -> dict[str, np.ndarray]:
        session, staging = self._sessions["model"], self._staging
        staging.settle()
        layout = staging.lay_out({}, output_shapes(arrays["select"].shape, self.manifest.vocab_size))

        def enqueue() -> None:
            binding = state.cache = state.cache or self._bind_state(session, state)
            for name in arrays.keys() - self._unread:
                binding.bind_cpu_input(name, arrays[name])
            for name, address in staging.addresses(layout).items():
                host = layout.host[name]
                binding.bind_output(name, *self._device, int(ir.DataType.from_numpy(host.dtype)), host.shape, address)
            session.run_with_iobinding(binding, self._unsynchronised)
            staging.receive(layout)

        try:
            return staging.call(layout, enqueue, whole)
        except BackendError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise BackendError(f"onnxruntime could not run the graph: {brief(error)}") from None

    def whole_logits(self, row: int, count: int) -> np.ndarray:
        return self._staging.whole_logits(row, count)

    def close(self) -> None:
        super().close()
        self._gpu.close()
