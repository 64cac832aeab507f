"""onnxruntime's CUDA provider on the canonical operators, with the state on the device."""

import contextlib
import io
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from mdha.errors import BackendError, UnavailableError

from ..bundle.files import Bundle
from ..graph.editing import tidy
from ..graph.integer import fuse_integer_products, gather_integer_rows
from .base import Arrays
from .gpu import Gpu, describe_gpu
from .onnx import OnnxBackend, open_session

PROVIDER, DEVICE_TYPE = "CUDAExecutionProvider", "cuda"
_REMEDY = "pip install 'onnxruntime-gpu[cuda,cudnn]', and see `mdha doctor`"
# Shape arithmetic belongs on the CPU. These do not.
_HEAVY = {"Attention", "Conv", "FusedMatMul", "GatherND", "Gemm", "MatMul", "MatMulNBits", "TensorScatter"}


class CudaBackend(OnnxBackend):
    name = "cuda"
    ragged = True
    _binding_copies = True

    def __init__(self, bundle: Bundle, device: int, threads: int | None) -> None:
        self.identity = describe_gpu(device) | {"onnxruntime": ort.__version__}
        if PROVIDER not in ort.get_available_providers():
            raise UnavailableError(f"this onnxruntime has no CUDA provider; {_REMEDY}")
        with contextlib.redirect_stdout(io.StringIO()):  # It prints about each library that it misses.
            ort.preload_dlls()
        self._device = (DEVICE_TYPE, device)
        super().__init__(bundle, threads)
        self.memory = self._gpu = Gpu(device)

    def _lower(self, model: ir.Model) -> Arrays:
        fuse_integer_products(model, quantise_activations=False)
        gather_integer_rows(model)
        tidy(model)
        return {}

    def _session(self, graph: str, model: ir.Model, options: Any) -> Any:
        """A provider that fails to load is only logged, so the session is asked what it really uses."""
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # Chunk lengths vary, and by default cuDNN would time every algorithm for each new one.
        settings = {"device_id": str(self._device[1]), "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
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

    def _execute(self, session: Any, binding: Any) -> None:
        # The pool's copies are on our stream, and onnxruntime has its own.
        self._gpu.synchronise()
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    def close(self) -> None:
        super().close()
        self._gpu.close()
