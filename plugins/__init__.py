"""The TensorRT plugin for MDHA's convolution, and its CUDA kernel."""
