"""One NVIDIA GPU through the CUDA runtime: checked calls, a stream, and memory for the state pool."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mdha.errors import BackendError, UnavailableError, brief

from .memory import Buffer, View, dense


class NoRoomError(UnavailableError):
    """The GPU has too little memory free."""


def cuda_runtime() -> Any:
    try:
        from cuda.bindings import runtime
    except ImportError:
        raise UnavailableError("cuda-bindings is not installed; pip install cuda-bindings") from None
    return runtime


def cuda_driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        cuda_runtime().cudaGetLastError()  # Or the next library to look would take it for its own.
        raise BackendError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def list_gpus() -> tuple[str, list[dict[str, Any]]]:
    """The CUDA version that the driver supports, and each GPU."""
    cuda = cuda_runtime()
    try:
        count = _checked(cuda.cudaGetDeviceCount)
    except RuntimeError as error:  # BackendError, or the bindings' own when the driver's library is absent
        raise UnavailableError(
            f"no NVIDIA GPU with a CUDA 13 driver (580 or later) was found ({brief(error)})"
        ) from None
    driver = _checked(cuda.cudaDriverGetVersion)
    found = [_checked(cuda.cudaGetDeviceProperties, index) for index in range(count)]
    return f"{driver // 1000}.{driver % 1000 // 10}", [
        {
            "name": gpu.name.rstrip(b"\0").decode(),
            "arch": f"sm{gpu.major}{gpu.minor}",
            "bytes": gpu.totalGlobalMem,
        }
        for gpu in found
    ]


def describe_gpu(index: int) -> dict[str, str]:
    driver, gpus = list_gpus()
    if index >= len(gpus):
        raise UnavailableError(f"there is no GPU {index}: this machine has {len(gpus)}")
    return {"gpu": gpus[index]["name"], "arch": gpus[index]["arch"], "driver": driver + _driver_build()}


def select_gpu(index: int) -> None:
    _checked(cuda_runtime().cudaSetDevice, index)


def _driver_build() -> str:
    """The kernel module's own version, which changes more often than the CUDA version that it supports."""
    try:
        with open("/sys/module/nvidia/version") as file:
            return f" ({file.read().strip()})"
    except OSError:
        return ""


class Gpu:
    """Implements `Memory`. All work goes on one stream, and `close` frees whatever is left."""

    alignment = 256

    def __init__(self, index: int) -> None:
        self.cuda, self._driver, self.index = cuda_runtime(), cuda_driver(), index
        self._buffers: set[Buffer] = set()
        self._stream = self.call("cudaStreamCreateWithFlags", self.cuda.cudaStreamNonBlocking)
        self.stream = int(self._stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU the thread's, then puts back the context that other libraries left there.

        Putting back the device instead would start a context on GPU 0 from any new thread.
        """
        before = _checked(self._driver.cuCtxGetCurrent)
        select_gpu(self.index)
        try:
            yield
        finally:
            _checked(self._driver.cuCtxSetCurrent, before)

    def call(self, name: str, *arguments: Any) -> Any:
        with self.current():
            return _checked(getattr(self.cuda, name), *arguments)

    def synchronise(self) -> None:
        self.call("cudaStreamSynchronize", self.stream)

    def free_bytes(self) -> int:
        return int(self.call("cudaMemGetInfo"))

    def allocate(self, size: int) -> Buffer:
        """Never a null address, which TensorRT refuses even for an empty tensor."""
        try:
            buffer = Buffer(int(self.call("cudaMalloc", max(size, 1))), size)
        except BackendError as error:
            if "cudaErrorMemoryAllocation" not in str(error):  # Any call may report an earlier kernel's fault.
                raise
            raise NoRoomError(
                f"cannot take {size >> 20} MiB on GPU {self.index} ({error}); lower state_bytes or --max-length"
            ) from None
        self._buffers.add(buffer)
        self.zero(buffer, 0, size)
        return buffer

    def allocate_pinned(self, size: int) -> Buffer:
        """Host memory that copies can use asynchronously. Its `owner` is an array over it."""
        address = int(self.call("cudaMallocHost", max(size, 1)))
        buffer = Buffer(address, size, np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address)))
        self._buffers.add(buffer)
        return buffer

    def free(self, buffer: Buffer) -> None:
        if buffer in self._buffers:
            self._buffers.remove(buffer)
            self.synchronise()
            self.call("cudaFree" if buffer.owner is None else "cudaFreeHost", buffer.address)
            buffer.owner = None

    def zero(self, buffer: Buffer, offset: int, size: int) -> None:
        if size:
            self.call("cudaMemsetAsync", buffer.address + offset, 0, size, self.stream)

    def transfer(self, target: int, source: int, size: int) -> None:
        if size:
            self.call(
                "cudaMemcpyAsync",
                target,
                source,
                size,
                self.cuda.cudaMemcpyKind.cudaMemcpyDefault,
                self.stream,
            )

    def copy(self, target: View, source: View) -> None:
        """One 2D copy for each index of the shorter axis."""
        if not source.size:
            return
        too_wide = max(source.strides[0], target.strides[0]) >= 2**31  # for a pitch
        loop, rows = (0, 1) if source.shape[0] <= source.shape[1] or too_wide else (1, 0)
        kind = self.cuda.cudaMemcpyKind.cudaMemcpyDefault
        for index in range(source.shape[loop]):
            to, start = (view.buffer.address + view.offset + index * view.strides[loop] for view in (target, source))
            pitched = (to, target.strides[rows], start, source.strides[rows])
            self.call("cudaMemcpy2DAsync", *pitched, source.shape[2], source.shape[rows], kind, self.stream)

    def upload(self, target: View, data: np.ndarray) -> None:
        data = np.ascontiguousarray(data)
        self.copy(target, dense(Buffer(data.ctypes.data, data.nbytes), target.shape))
        self.synchronise()

    def download(self, source: View) -> np.ndarray:
        data = np.empty(source.shape, np.uint8)
        self.copy(dense(Buffer(data.ctypes.data, data.nbytes), source.shape), source)
        self.synchronise()
        return data

    def close(self) -> None:
        if self._stream is not None:
            for buffer in list(self._buffers):
                self.free(buffer)
            self.call("cudaStreamDestroy", self._stream)
            self._stream = None
