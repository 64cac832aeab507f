"""Serving bundles from NVIDIA's Triton Inference Server, through its Python backend."""
