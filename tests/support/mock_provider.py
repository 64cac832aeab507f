"""The `cuda` back end on onnxruntime's real CUDA provider, over mocks of NVIDIA's libraries.

It shows where nodes are placed, which kernels are launched and what is uploaded. Nothing is computed. A process
cannot unload the mocks, so `observe` starts one of its own.
"""

import ctypes
import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import onnxruntime
from cuda.bindings import runtime as real

from mdha.runtime.backends import gpu
from mdha.runtime.backends.cuda import CudaBackend
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.parity.cases import load_cases
from mdha.runtime.state.pool import Pool
from mdha.runtime.state.slots import Feed
from tests.support.fake_cuda import FakeCuda

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
SOURCE, RUNTIME, CUDNN = Path(__file__).with_name("mock_cuda.c"), "libcudart.so.13", "libcudnn.so.9"


def observe(folder, jobs):
    """For each (bundle, arch): the bytes uploaded at load, the operators on the CPU, and the last run's calls."""
    command = [sys.executable, "-m", __name__, folder, json.dumps([(str(path), arch) for path, arch in jobs])]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=SOURCE.parents[2], timeout=600)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return json.loads((folder / "seen.json").read_text())


def _wanted_symbols():
    """By library. The provider links most of them, and looks cuDNN's up by name."""
    listed = subprocess.run(["nm", "-Du", PROVIDER], capture_output=True, text=True, check=True).stdout
    wanted = {RUNTIME: set(), "libcurand.so.10": set()}
    for name, library in re.findall(r" U (_*cu\w+)@?(\S*)", listed):
        wanted.setdefault(library or "libcuda.so.1", set()).add(name)
    search = ["grep", "-aoP", r"\x00\Kcudnn[A-Z]\w+(?=\x00)", PROVIDER]
    found = subprocess.run(search, capture_output=True, check=True, env={"LC_ALL": "C"})
    return wanted | {CUDNN: set(found.stdout.decode().split())}


def _load_mocks(folder):
    """Each function that mock_cuda.c lacks reports its name and succeeds."""
    own, loaded = SOURCE.read_text(), {}
    for library, names in _wanted_symbols().items():
        source = own if library == RUNTIME else "extern void (*report)(const char *, long);\n"
        for name in sorted(names - set(re.findall(r"(\w+)\(", own))):
            source += f'int {name}(void) {{ if (report) report("{name}", 0); return 0; }}\n'
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver,--no-as-needed", "-o", folder / library]
        flags += [] if library == RUNTIME else ["-xnone", folder / RUNTIME]
        subprocess.run(["cc", "-xc", "-", *flags], input=source, text=True, check=True)
        loaded[library] = ctypes.CDLL(str(folder / library), ctypes.RTLD_GLOBAL)
    return loaded[RUNTIME]


def _set_properties(mock, arch):
    card = real.cudaDeviceProp()
    card.major, card.minor = arch
    card.warpSize, card.multiProcessorCount, card.totalGlobalMem = 32, 40, 2**34
    card.maxThreadsPerBlock, card.maxThreadsPerMultiProcessor = 1024, 1024
    card.maxThreadsDim, card.maxGridSize = [1024, 1024, 64], [2**31 - 1, 65535, 65535]
    card.sharedMemPerBlock, card.sharedMemPerBlockOptin, card.sharedMemPerMultiprocessor = 49152, 65536, 65536
    properties = (ctypes.c_char * 800).in_dll(mock, "properties")
    ctypes.memmove(properties, card.getPtr(), len(properties))


def _watch(bundle, calls):
    """A generator's last run is a decode step, after a prompt."""
    backend = CudaBackend(bundle, 0, 1)
    with closing(backend):
        uploaded = sum(size for name, size in calls if name == "upload")
        parts = [x for session in backend._sessions.values() for x in session.get_provider_graph_assignment_info()]
        on_cpu = {node.op_type for x in parts if x.ep_name != "CUDAExecutionProvider" for node in x.get_nodes()}
        if bundle.manifest.generates:
            with closing(Pool(backend, slots=1)) as pool:
                slot = pool.acquire([1, 2, 3]) if bundle.manifest.kind == "encoder_decoder" else pool.acquire()
                for tokens in ([1, 2, 3, 4, 5], [6]):
                    calls.clear()
                    pool.run([feed := Feed(slot, tokens, 1)])
                    pool.commit(feed)
        else:
            calls.clear()
            backend.run("model", load_cases(bundle)[0].inputs)
        return {"uploaded": uploaded, "calls": list(calls), "on_cpu": sorted(on_cpu)}


def main(folder, jobs):
    mock, cuda, calls, seen = _load_mocks(folder), FakeCuda(), [], []
    report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_size_t)(lambda x, size: calls.append((x.decode(), size)))
    pointer = ctypes.c_void_p.in_dll(mock, "report")
    pointer.value = ctypes.cast(report, ctypes.c_void_p).value
    gpu.cuda_runtime = gpu.cuda_driver = lambda: cuda
    for path, arch in jobs:
        cuda.arch = divmod(arch, 10)
        _set_properties(mock, cuda.arch)
        calls.clear()
        seen.append(_watch(open_bundle(path), calls))
    pointer.value = None  # The provider makes calls after Python has gone.
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
