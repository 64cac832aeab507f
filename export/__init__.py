"""Model to ONNX bundle to TensorRT engine, and the parity gate. Only tracing imports torch."""

from .pipeline import export
from .tensorrt.build import build
from .verification.gate import assert_parity, verify

__all__ = ["assert_parity", "build", "export", "verify"]
