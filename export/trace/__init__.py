"""From a PyTorch model to the canonical ONNX graph."""
