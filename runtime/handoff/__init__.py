"""`mdha lower`: a folder that runs on stock onnxruntime or builds on stock TensorRT. See docs/handoff.md."""
