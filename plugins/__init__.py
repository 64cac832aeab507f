"""Native code: the TensorRT plugin with its CUDA kernel, and the optional CPU operators."""
