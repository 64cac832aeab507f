"""NVIDIA's real Triton server, from the nvidia-pytriton wheel, with a Python that has numpy 1.26 and no torch."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from types import SimpleNamespace

import httpx

from mdha.runtime.server.settings import settings_from
from mdha.runtime.triton.repository import write_repository

ROOT = Path(__file__).parents[3]
PACKAGES = Path(sys.prefix, "triton-server")


def write(repository, *bundles, **options):
    return write_repository(settings_from({"bundles": bundles, "backend": "cpu", "threads": 1, **options}), repository)


def _environment(folder, own_numpy):
    """The backend's stub takes the `python` on PATH and ignores PYTHONPATH, so it gets a virtual environment."""
    venv.create(folder, symlinks=True)
    paths = [*[PACKAGES] * own_numpy, ROOT, sysconfig.get_path("purelib")]
    lines = [*map(str, paths), "import sys; sys.modules.update(torch=None, transformers=None)"]
    (next(folder.glob("lib/*/site-packages")) / "paths.pth").write_text("\n".join(lines))
    libraries = [sysconfig.get_config_var("LIBDIR"), str(PACKAGES / "nvidia_pytriton.libs")]
    return {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "LD_LIBRARY_PATH": ":".join(libraries)}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def triton_server(repository, work, own_numpy=True):
    assert PACKAGES.is_dir(), "`make test-slow` installs the Triton server"
    home, backend = PACKAGES / "pytriton/tritonserver", work / "backends/python"
    shutil.copytree(home / "backends/python", backend)
    shutil.copy(home / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub", backend)
    http, grpc = _free_ports(2)
    command = [
        *(home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={backend.parent}"),
        *("--http-address=127.0.0.1", f"--http-port={http}", "--grpc-address=127.0.0.1", f"--grpc-port={grpc}"),
        *("--allow-metrics=false", "--disable-auto-complete-config", "--exit-timeout-secs=20"),
    ]
    log, environment = work / "log", os.environ | _environment(work / "venv", own_numpy)
    with log.open("wb") as stream:
        process = subprocess.Popen(command, env=environment, stdout=stream, stderr=stream, cwd=work)
    try:
        deadline = time.monotonic() + 300
        while "Started HTTPService" not in log.read_text() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
        if "Started HTTPService" not in log.read_text():
            raise RuntimeError(f"Triton did not start:\n{log.read_text()[-20000:]}")
        with httpx.Client(base_url=f"http://127.0.0.1:{http}/v2/models", timeout=120, trust_env=False) as client:
            yield SimpleNamespace(web=client, http=f"127.0.0.1:{http}", grpc=f"127.0.0.1:{grpc}", log=log)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
    assert process.returncode == 0, log.read_text()[-3000:]
