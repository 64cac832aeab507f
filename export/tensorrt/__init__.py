"""From a bundle to TensorRT engines."""
