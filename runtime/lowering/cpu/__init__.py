"""The lowering to mdha's own CPU kernels, and to onnxruntime's for the rest."""
