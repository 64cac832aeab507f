"""Model to ONNX bundle to TensorRT engine, and the parity gate. Only tracing imports torch."""

from mdha.export.pipeline import export
from mdha.export.tensorrt.build import build
from mdha.export.verification.gate import assert_parity, verify

__all__ = ["assert_parity", "build", "export", "verify"]
