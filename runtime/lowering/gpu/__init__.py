"""The lowerings for TensorRT and for onnxruntime's CUDA provider."""
