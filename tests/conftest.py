import contextlib
import functools
import gc
import os
from types import SimpleNamespace

import pytest
import torch

from mdha.export import build, export
from mdha.runtime import load
from tests.support import models

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

# torch's modules are a million objects, which each full collection would visit again.
gc.set_threshold(50_000, 20, 100)

BACKENDS = [
    "cpu",
    "cpu with stock kernels",
    "tensorrt stand-in",
    "cuda stand-in",
    pytest.param("tensorrt", marks=pytest.mark.gpu),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """What earlier files imported and kept is left out of later collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MDHA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Exports each named model once per session. Tests must not change the bundle."""
    made = {}

    def bundle(name, make, **options):
        if name not in made:
            model, path = make(), tmp_path_factory.mktemp("bundles") / name
            made[name] = SimpleNamespace(model=model, path=path, report=export(model, path, **options))
        return made[name]

    return bundle


@pytest.fixture(scope="session")
def tiny(exported):
    # A slot's convolution state is 576 bytes here, so most slots are not 256-byte aligned.
    return exported("tiny", lambda: models.decoder(width=24, heads=3), max_batch=4)


@pytest.fixture(scope="session")
def demo(exported):
    return exported("demo", lambda: "demo").path


@pytest.fixture
def fake_gpu(monkeypatch):
    """The real GPU back ends over stand-ins for the libraries. Afterwards nothing may have leaked."""
    from tests.support.fake_cuda import FakeCuda
    from tests.support.fake_tensorrt import FakeTensorRT

    cuda = FakeCuda()
    trt = FakeTensorRT(cuda)
    monkeypatch.setattr("mdha.runtime.backends.gpu.cuda_runtime", lambda: cuda)
    monkeypatch.setattr("mdha.runtime.backends.gpu.cuda_driver", lambda: cuda)
    monkeypatch.setattr("mdha.runtime.backends.tensorrt.backend.import_tensorrt", lambda flavour: trt)
    monkeypatch.setattr("mdha.export.tensorrt.build.gpu_for", lambda *_: None)  # Engines are built elsewhere.
    yield SimpleNamespace(cuda=cuda, trt=trt)
    gc.collect()
    assert not cuda.leaks()


@pytest.fixture
def prepare(request, monkeypatch):
    """Gets a bundle ready for a back end of BACKENDS, and returns the name to load it by."""

    def ready(path, backend):
        if backend == "cpu with stock kernels":
            monkeypatch.setenv("MDHA_NATIVE", "0")
        elif backend == "tensorrt":
            build(path)
        elif backend == "tensorrt stand-in":
            build(path, archs=["sm89"])
            request.getfixturevalue("fake_gpu").trt.add(path)
        elif backend == "cuda stand-in":
            from tests.support.fake_cuda import StreamSession

            session = functools.partial(StreamSession, request.getfixturevalue("fake_gpu").cuda)
            monkeypatch.setattr("mdha.runtime.backends.cuda.open_session", session)
            monkeypatch.setattr("mdha.runtime.backends.cuda.PROVIDER", "CPUExecutionProvider")
            monkeypatch.setattr("mdha.runtime.backends.cuda.DEVICE_TYPE", "cpu")
        return backend.split()[0]

    return ready


@pytest.fixture(params=BACKENDS)
def on_backend(request, prepare):
    """Loads bundles on each back end in turn."""
    if "stand-in" in request.param:
        request.getfixturevalue("fake_gpu")  # So that its check for leaks runs after the models close.
    with contextlib.ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(
            load(path, prepare(path, request.param), threads=1, **options)
        )
