"""What `mdha doctor` finds. It works with any of the libraries missing or broken."""

import platform
from typing import Any

from mdha.errors import BackendError, InputError, brief
from mdha.plugins import native

from ..backends.gpu import list_gpus
from ..parity.check import versions


def diagnose() -> dict[str, Any]:
    installed = versions("torch", "onnxruntime", "onnxruntime-gpu", "cuda-bindings", "tensorrt", "tensorrt-rtx")
    advice = []
    try:
        driver, gpus = list_gpus()
    except BackendError as error:
        driver, gpus = None, []
        advice.append(f"{error}, so only the cpu back end can run")
    try:
        import onnxruntime

        providers = onnxruntime.get_available_providers()
    except (ImportError, AttributeError) as error:
        providers = []
        advice.append(f"onnxruntime does not load ({brief(error)}): pip install --force-reinstall onnxruntime-gpu")

    if {"onnxruntime", "onnxruntime-gpu"} <= installed.keys():
        advice.append(
            "onnxruntime and onnxruntime-gpu are both installed, and clash by overwriting each other: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    elif gpus and "CUDAExecutionProvider" not in providers:
        advice.append("for the cuda back end: pip uninstall -y onnxruntime && pip install onnxruntime-gpu")
    if gpus and len(versions("nvidia-cudnn-cu13")) == 1:
        advice.append("unless CUDA and cuDNN are installed system-wide: pip install 'onnxruntime-gpu[cuda,cudnn]'")
    flavours = {name: installed[name] for name in ("tensorrt", "tensorrt-rtx") if name in installed}
    if not flavours:
        advice.append("to build engines: pip install tensorrt, or tensorrt-rtx, which builds without a GPU")
    if "tensorrt" not in flavours and any(gpu["arch"] in ("sm90", "sm100", "sm103") for gpu in gpus):
        advice.append("TensorRT-RTX has no target for this GPU: pip install tensorrt")
    if "torch" not in installed:
        advice.append("to export or train, install mdha with all its dependencies, which bring torch")
    try:
        chosen = native.chosen_set()
        kernels = (
            f"mdha's own, for {native.SETS[chosen]}" if chosen else f"onnxruntime's, as {native.why_unavailable()}"
        )
    except InputError as error:
        kernels = "none"
        advice.append(str(error))
    return {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "packages": installed,
        "driver": driver and f"CUDA {driver}",
        "gpus": gpus,
        "tensorrt": flavours,
        "providers": {"compiled in": providers},
        "cpu_kernels": kernels,
        "advice": advice,
    }
