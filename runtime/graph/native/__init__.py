"""The lowering to mdha's own CPU kernels."""
