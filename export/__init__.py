"""Model to ONNX bundle to TensorRT engine, and the parity gate. Only tracing imports torch."""

from mdha.export.engine import build
from mdha.export.gate import assert_parity, verify
from mdha.export.pipeline import export

__all__ = ["assert_parity", "build", "export", "verify"]
