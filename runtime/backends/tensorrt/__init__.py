"""TensorRT engines: their records in a bundle, and loading and running them."""
