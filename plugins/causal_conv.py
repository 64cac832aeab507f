"""The kernel as an ahead-of-time TensorRT V3 plugin. The engine holds its PTX, and runs without Python.

`tensorrt.plugin` reads the annotations below at run time, so they must not become strings.
"""

from typing import Any

from .kernel import BLOCK_THREADS, Variant, compile_kernel

NAMESPACE, NAME = "mdha_plugins", "CausalConv"


def register(trt: Any, trtp: Any, target: str) -> None:
    """Call once per process, before parsing, with `tensorrt`, `tensorrt.plugin` and a target like "compute_80"."""
    formats = {trt.DataType.FLOAT: "Fp32", trt.DataType.HALF: "Fp16", trt.DataType.BF16: "Bf16"}

    @trtp.register(f"{NAMESPACE}::{NAME}")
    def describe(
        x: trtp.TensorDesc,
        state: trtp.TensorDesc,
        counts: trtp.TensorDesc,
        taps: trtp.TensorDesc,
        bias: trtp.TensorDesc,
    ) -> tuple[trtp.TensorDesc, trtp.TensorDesc]:
        return x.like(), state.like()

    @trtp.aot_impl(f"{NAMESPACE}::{NAME}")
    def launch(
        x: trtp.TensorDesc,
        state: trtp.TensorDesc,
        counts: trtp.TensorDesc,
        taps: trtp.TensorDesc,
        bias: trtp.TensorDesc,
        outputs: tuple[trtp.TensorDesc, trtp.TensorDesc],
        tactic: int,
    ) -> tuple[str, bytes, trtp.KernelLaunchParams, trtp.SymIntExprs]:
        # Not an attribute: TensorRT 10.16 and 11.1 cannot read an int one under NumPy 2.4.
        variant = Variant(formats[x.dtype], int(taps.shape[0]))
        sizes = [x.shape_expr[axis] for axis in range(3)]
        parameters = trtp.KernelLaunchParams()
        parameters.grid_x = variant.blocks(*sizes)
        parameters.block_x = BLOCK_THREADS
        parameters.shared_mem = 0
        scalars = trtp.SymIntExprs(len(sizes))
        for index, size in enumerate(sizes):
            scalars[index] = trtp.SymInt32(size)
        return variant.name, compile_kernel(variant, target), parameters, scalars
