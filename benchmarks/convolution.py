"""The plugin's kernel on a GPU, beside `conv1d` and a plain copy. It needs CUDA and torch's CUDA build, not TensorRT.

python -m benchmarks.convolution
"""

import ctypes
import statistics
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from mdha.cli.terminal import print_table
from mdha.plugins.kernel import BLOCK_THREADS, Variant, compile_kernel
from mdha.runtime.backends.gpu import _checked, cuda_driver, describe_gpu

FORMATS = {"Fp32": torch.float32, "Fp16": torch.float16, "Bf16": torch.bfloat16}
SHAPES = {"decode": (16, 1), "prefill": (1, 256), "past the L2 cache": (64, 1024)}
CHANNELS, TAPS, CALLS = 2304, 3, 50


@cache
def _function(variant: Variant) -> Any:
    """From PTX, as an engine has it."""
    driver, ptx = cuda_driver(), compile_kernel(variant, f"compute_{describe_gpu(0)['arch'][2:]}")
    return _checked(driver.cuModuleGetFunction, _checked(driver.cuModuleLoadData, ptx + b"\0"), variant.name.encode())


def launch(variant: Variant, inputs: Sequence[int], sizes: Sequence[int], outputs: Sequence[int], stream: int) -> None:
    """Takes addresses on GPU 0, whose context must be current."""
    types = (*[ctypes.c_void_p] * len(inputs), *[ctypes.c_int] * len(sizes), *[ctypes.c_void_p] * len(outputs))
    grid, block, arguments = (variant.blocks(*sizes), 1, 1), (BLOCK_THREADS, 1, 1), ((*inputs, *sizes, *outputs), types)
    _checked(cuda_driver().cuLaunchKernel, _function(variant), *grid, *block, 0, stream, arguments, 0)


def microseconds(call: Callable[[], object]) -> float:
    """Replayed as a CUDA graph, so that Python's time is left out."""
    call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(times)


def measure(format: str, batch: int, length: int) -> list[str]:
    shapes = (batch, length, CHANNELS), (batch, TAPS - 1, CHANNELS), (TAPS, CHANNELS), (CHANNELS,)
    x, state, taps, bias = (torch.randn(shape, dtype=FORMATS[format], device="cuda") for shape in shapes)
    counts = torch.full((batch,), length, dtype=torch.int32, device="cuda")
    y, new_state, weight = torch.empty_like(x), torch.empty_like(state), taps.T[:, None].contiguous()
    inputs, outputs = ([t.data_ptr() for t in side] for side in ((x, state, counts, taps, bias), (y, new_state)))

    def ours() -> None:
        launch(Variant(format, TAPS), inputs, x.shape, outputs, torch.cuda.current_stream().cuda_stream)

    def conv1d() -> tuple[torch.Tensor, torch.Tensor]:
        """All that the kernel replaces: the concatenation, both transposes and the new state."""
        history = torch.cat([state, x], 1)
        return F.conv1d(history.mT, weight, bias, groups=CHANNELS).mT.contiguous(), history[:, length:].contiguous()

    ours()
    torch.testing.assert_close((y, new_state), conv1d(), atol=16 * torch.finfo(x.dtype).eps, rtol=0.02)
    source = torch.cat([state, x], 1)
    target, bare = torch.empty_like(source), source.mT.contiguous()
    calls = ours, conv1d, lambda: F.conv1d(bare, weight, bias, groups=CHANNELS), lambda: target.copy_(source)
    times = [microseconds(call) for call in calls]
    return [f"{time:.1f}" for time in times] + [f"{2 * source.nbytes / times[i] / 1e3:.0f}" for i in (0, 3)]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: torch finds no GPU; this needs one, and torch's CUDA build")
    torch.backends.cudnn.allow_tf32 = False
    print(describe_gpu(0), f"{CHANNELS} channels, {TAPS} taps")
    head = ["", "", "kernel us", "the same by conv1d us", "conv1d alone us", "copy us", "kernel GB/s", "copy GB/s"]
    print_table([head, *([name, form, *measure(form, *shape)] for name, shape in SHAPES.items() for form in FORMATS)])


if __name__ == "__main__":
    main()
