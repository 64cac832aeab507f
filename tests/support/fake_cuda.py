"""A strict stand-in for `cuda.bindings.runtime`, with two GPUs.

Work is queued and happens only at a synchronise, new memory is full of NaN, and every address is
checked against live allocations when the work runs. A breach of the contract raises AssertionError.
"""

import ctypes
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
from cuda.bindings import runtime as real

from mdha.runtime.backends.onnx import open_session
from mdha.runtime.graph.editing import Builder, nodes_of

OK = real.cudaError_t.cudaSuccess


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8)


class FakeCuda:
    cudaMemcpyKind = real.cudaMemcpyKind
    cudaStreamCaptureMode = real.cudaStreamCaptureMode
    cudaStreamNonBlocking = real.cudaStreamNonBlocking

    def __init__(self):
        self._thread, self._handles = threading.local(), itertools.count(1)
        self._memory, self._freed, self._streams, self._graphs = {}, [], {}, {}
        self.started, self.spoils_captures, self.free = set(), False, 2**40
        self.arch, self.driver, self.fail, self.launches, self.downloaded = (8, 9), 13000, None, 0, 0
        self.synchronisations = self.allocations = self.returned = 0
        """`downloaded` counts the bytes that reach pageable memory, and `returned` all that reach the host."""

    def __getattribute__(self, name):
        if name == object.__getattribute__(self, "__dict__").get("fail"):

            def failing(*arguments):
                return (real.cudaError_t.cudaErrorUnknown, None)

            failing.__name__ = name
            return failing
        return object.__getattribute__(self, name)

    def leaks(self):
        return [*self._memory, *self._streams, *self._graphs]

    def device_bytes(self, address, size):
        assert self._kind(address, size) == self.cuCtxGetCurrent()[1], "not live memory of the current device"
        return bytes_at(address, size)

    def enqueue(self, stream, work):
        found = self._stream(stream)
        (found.queue if found.captured is None else found.captured).append(work)

    def drain(self, stream):
        """For a library that computes at once, in order on our stream."""
        before, found = self.cuCtxGetCurrent()[1], self._streams[stream]
        self.cuCtxSetCurrent(found.device)
        try:
            while found.queue:
                found.queue.pop(0)()
        finally:
            self.cuCtxSetCurrent(before)

    def capturing(self, stream):
        return self._stream(stream).captured is not None

    def _stream(self, stream):
        assert self._streams[stream].device == self.cuCtxGetCurrent()[1], "the stream is another device's"
        return self._streams[stream]

    def _kind(self, address, size):
        for start, (length, kind, _) in list(self._memory.items()):
            if start <= address < start + length:
                assert address + size <= start + length, "past the end of an allocation"
                return kind
        assert not any(start <= address < start + length for start, length, _ in self._freed), "use after free"
        return "pageable"

    def _allocate(self, size, kind):
        assert size > 0 and not any(stream.captured is not None for stream in list(self._streams.values()))
        self.allocations += 1
        block = np.full(size + 256, 0xFF, np.uint8)
        address = -(-block.ctypes.data // 256) * 256
        self._memory[address] = (size, kind, block)
        return OK, address

    def _release(self, address, pinned):
        size, kind, block = self._memory.pop(address)
        assert (kind == "pinned") == pinned
        self._freed.append((address, size, block))  # Kept, so that nothing else gets the address.
        return (OK,)

    def cudaGetLastError(self):
        return (OK,)

    def cudaMemGetInfo(self):
        return OK, self.free - sum(size for size, kind, _ in self._memory.values() if kind != "pinned"), 2**40

    def cudaGetDeviceCount(self):
        return OK, 2

    def cudaDriverGetVersion(self):
        return OK, self.driver

    def cudaGetDeviceProperties(self, device):
        properties = real.cudaDeviceProp()
        properties.name, (properties.major, properties.minor) = b"Stand-in GPU".ljust(256, b"\0"), self.arch
        return OK, properties

    def cudaSetDevice(self, device):
        self.started.add(device)
        self._thread.device = device
        return (OK,)

    def cuCtxGetCurrent(self):
        """A device's index stands for its context. A new thread has none."""
        return OK, getattr(self._thread, "device", None)

    def cuCtxSetCurrent(self, ctx):
        self._thread.device = ctx
        return (OK,)

    def cudaStreamCreateWithFlags(self, flags):
        handle = next(self._handles)
        self._streams[handle] = SimpleNamespace(queue=[], captured=None, device=self.cuCtxGetCurrent()[1])
        return OK, handle

    def cudaStreamDestroy(self, stream):
        assert not self._streams.pop(stream).queue
        return (OK,)

    def cudaStreamSynchronize(self, stream):
        assert not self.capturing(stream)
        self.synchronisations += 1
        self.drain(stream)
        return (OK,)

    def cudaMalloc(self, size):
        return self._allocate(size, self.cuCtxGetCurrent()[1])

    def cudaMallocHost(self, size):
        return self._allocate(size, "pinned")

    def cudaFree(self, devPtr):
        return self._release(devPtr, pinned=False)

    def cudaFreeHost(self, ptr):
        return self._release(ptr, pinned=True)

    def cudaMemsetAsync(self, devPtr, value, count, stream):
        self.enqueue(stream, lambda: self.device_bytes(devPtr, count).fill(value))
        return (OK,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        assert "pageable" not in (self._kind(dst, count), self._kind(src, count)), "staging must be pinned"
        return self.cudaMemcpy2DAsync(dst, count, src, count, count, 1, kind, stream)

    def cudaMemcpy2DAsync(self, dst, dpitch, src, spitch, width, height, kind, stream):
        assert kind == real.cudaMemcpyKind.cudaMemcpyDefault and 0 < width <= min(dpitch, spitch)

        def work():
            to, _ = (self._kind(at, pitch * (height - 1) + width) for at, pitch in ((dst, dpitch), (src, spitch)))
            self.downloaded += width * height * (to == "pageable")
            self.returned += width * height * (to in ("pageable", "pinned"))
            for row in range(height):
                assert abs(dst + row * dpitch - src - row * spitch) >= width, "overlapping copy"
                ctypes.memmove(dst + row * dpitch, src + row * spitch, width)

        self.enqueue(stream, work)
        return (OK,)

    def cudaStreamBeginCapture(self, stream, mode):
        assert not self.capturing(stream)
        self._streams[stream].captured = []
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        handle, found = next(self._handles), self._stream(stream)
        if self.spoils_captures:
            found.captured = None
            return real.cudaError_t.cudaErrorStreamCaptureInvalidated, None
        self._graphs[handle], found.captured = found.captured, None
        return OK, handle

    def cudaGraphInstantiate(self, graph, flags):
        handle = -next(self._handles)
        self._graphs[handle] = list(self._graphs[graph])
        return OK, handle

    def cudaGraphDestroy(self, graph):
        assert graph > 0
        del self._graphs[graph]
        return (OK,)

    def cudaGraphExecDestroy(self, graphExec):
        assert graphExec < 0
        del self._graphs[graphExec]
        return (OK,)

    def cudaGraphLaunch(self, graphExec, stream):
        assert graphExec < 0
        self.launches += 1
        for work in self._graphs[graphExec]:
            self.enqueue(stream, work)
        return (OK,)


def spell_out_fp8_products(model):
    """The CPU provider lacks this operator, so it gets what the operator's schema says."""
    for node in nodes_of(model, "MatMulBlockQuantizedFp8Weight", "com.microsoft"):
        op, (x, codes, scales, input_scale, bias) = Builder(), [*node.inputs, None, None][:5]
        assert input_scale is None
        weights = op("DequantizeLinear", codes, scales, axis=1, **node.attributes)
        y = op("MatMul", op("Cast", x, to=ir.DataType.FLOAT), op("Transpose", weights))
        y = op("CastLike", y, x)
        op.replace(node, [op("Add", y, bias) if bias else y])


class StreamSession:
    """onnxruntime's CPU provider in the place of its CUDA one. It sees our copies only if it was given our stream."""

    def __init__(self, cuda, model, options, providers):
        ((_, settings),) = providers
        self._cuda, self._stream = cuda, int(settings["user_compute_stream"])
        spell_out_fp8_products(model)
        self._session = open_session(model, options, ["CPUExecutionProvider"])

    def __getattr__(self, name):
        return getattr(self._session, name)

    def run_with_iobinding(self, binding, options):
        self._cuda.drain(self._stream)
        self._cuda.synchronisations += options.get_run_config_entry("disable_synchronize_execution_providers") != "1"
        self._session.run_with_iobinding(binding, options)
