"""Compiling the convolution kernel, and sizing its launch."""

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mdha.errors import BackendError, brief

SOURCE = Path(__file__).with_name("causal_conv.cu")
BLOCK_THREADS = 256


@dataclass(frozen=True)
class Variant:
    format: str
    """Fp32, Fp16 or Bf16."""
    taps: int

    @property
    def name(self) -> str:
        return f"mdha_causal_conv_{self.format.lower()}_{self.taps}"

    @property
    def defines(self) -> list[str]:
        return [f"-DKERNEL={self.name}", f"-DFORMAT={self.format}", f"-DTAPS={self.taps}"]

    def blocks(self, batch: Any, length: Any, channels: Any) -> Any:
        """The grid's size, for numbers or for TensorRT's symbolic sizes."""
        lanes = 4 if self.format == "Fp32" else 8
        threads = batch * (length + (self.taps - 1)) * ((channels + (lanes - 1)) // lanes)
        return (threads + (BLOCK_THREADS - 1)) // BLOCK_THREADS


def _compiler() -> tuple[Any, list[int]]:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        major, minor = nvrtc.nvrtcVersion()[1:]
        # NVRTC opens this by name, and some of its wheels do not tell the loader to look beside it.
        library = Path(load_nvidia_dynamic_lib("nvrtc").abs_path or ".")
        if (builtins := library.parent / f"libnvrtc-builtins.so.{major}.{minor}").is_file():
            ctypes.CDLL(str(builtins.absolute()))
        return nvrtc, [major, minor]
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"the plugin needs NVRTC: pip install nvidia-cuda-nvrtc ({brief(error)})") from None


def check_compiler(driver: str) -> None:
    """A driver reads no PTX from a later CUDA release than its own, such as "13.0"."""
    _, version = _compiler()
    if version > [int(part) for part in driver.split(".")]:
        raise BackendError(
            f"NVRTC {version[0]}.{version[1]} writes PTX that this CUDA {driver} driver cannot read; "
            f"pip install 'nvidia-cuda-nvrtc=={driver}.*', or update the driver"
        )


@cache
def compile_kernel(variant: Variant, target: str) -> bytes:
    """PTX for a target such as "compute_80", or machine code for one such as "sm_80"."""
    nvrtc, _ = _compiler()
    program = _checked(nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], []))

    def fetch(what: str) -> bytes:
        data = b" " * _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
        return data

    try:
        options = [option.encode() for option in (f"--gpu-architecture={target}", "-std=c++17", *variant.defines)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = fetch("ProgramLog").rstrip(b"\0").decode()
            raise BackendError(f"the plugin's kernel does not compile for {target}: {' '.join(log.split())}")
        return fetch("CUBIN") if target.startswith("sm_") else fetch("PTX").rstrip(b"\0")
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise BackendError(f"NVRTC failed with {result[0].name}")
    return result[-1]
