"""The child process of `build`: parses, configures and builds through Polygraphy."""

import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdha.errors import BackendError, MdhaError
from mdha.plugins import causal_conv
from mdha.plugins.kernel import check_compiler
from mdha.runtime.backends.gpu import describe_gpu, list_gpus, select_gpu
from mdha.runtime.backends.tensorrt.records import EngineRecord, import_tensorrt, profiles
from mdha.runtime.bundle.files import Bundle, check_files, digest, file_hash
from mdha.runtime.bundle.manifest import Manifest
from mdha.runtime.lowering.gpu.tensorrt import Form
from mdha.runtime.parity.self_check import cache_folder

from .network import Parsed, parse_graph

Send = Callable[[dict[str, Any]], None]
_MEMORY = re.compile(r"Total (Activation|Weights) Memory: (\d+)")
_WITHOUT_A_KERNEL: dict[Form, Form] = {"fused in fp32": "fused", "fused": "decomposed"}


def _logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.memory: dict[str, list[int]] = {}

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(" ".join(message.split()))
                print(message, file=sys.stderr, flush=True)
            elif found := _MEMORY.search(message):  # Without a GPU, the log is the only place that has these.
                self.memory.setdefault(found[1], []).append(int(found[2]))

    return Logger()


def _monitor(trt: Any, send: Send) -> Any:
    class Monitor(trt.IProgressMonitor):
        """Reports the outermost phase."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if not parent_phase:
                self.steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            if total := self.steps.get(phase_name):
                send({"progress": ["Building the engine", step + 1, total]})
            return True

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()


def make_config(
    trt: Any, parsed: Parsed, bundle: Bundle, graph: str, record: EngineRecord, monitor: Any, timings: str | None = None
) -> Any:
    from polygraphy.backend.trt import CreateConfig, Profile

    options, made = record.options, []
    inputs = [parsed.network.get_input(index).name for index in range(parsed.network.num_inputs)]
    for shapes in profiles(bundle.manifest, graph):
        made.append(profile := Profile())
        for name in inputs:
            profile.add(name, *shapes[name])
    settings: dict[str, Any] = {"profiles": made, "progress_monitor": monitor, "load_timing_cache": timings}
    if options.workspace_bytes is not None:
        settings["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: options.workspace_bytes}
    if record.flavour == "rtx":
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        capabilities = [divmod(int(arch[2:]), 10) for arch in record.targets]
        config = CreateConfigRTX(compute_capabilities=capabilities, **settings)(parsed.builder, parsed.network)
        if bundle.manifest.generates:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Capturing a CUDA graph needs it.
    else:
        level = getattr(trt.HardwareCompatibilityLevel, options.hardware_compatibility.upper())
        settings |= {"version_compatible": options.version_compatible, "hardware_compatibility_level": level}
        config = CreateConfig(**settings)(parsed.builder, parsed.network)
    config.clear_flag(trt.BuilderFlag.TF32)  # It would round fp32 products to 10 bits.
    return config


def _timing_cache(record: EngineRecord, device: int) -> str | None:
    """It only saves time, so a build goes without one that it could not write."""
    gpu = record.targets if record.flavour == "rtx" else describe_gpu(device)
    path = cache_folder() / "timing" / f"{record.name}-{record.version}-{digest(gpu)[:8]}.cache"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    return str(path) if os.access(path if path.exists() else path.parent, os.W_OK) else None


def _build_plan(parsed: Parsed, config: Any, timings: str | None) -> Any:
    """Returns None if the build fails."""
    from polygraphy.backend.trt import engine_bytes_from_network
    from polygraphy.exception import PolygraphyException

    try:
        network = parsed.builder, parsed.network, parsed.parser
        return engine_bytes_from_network(network, config, save_timing_cache=timings)
    except PolygraphyException:
        return None


def _best_plan(
    trt: Any, logger: Any, monitor: Any, bundle: Bundle, graph: str, record: EngineRecord, timings: str | None
) -> tuple[Parsed, Any]:
    """Builds the form in `record`, or the next for which TensorRT has kernels, and notes there what it gave up."""
    form = record.form
    while True:
        logger.errors.clear()
        logger.memory.clear()
        parsed = parse_graph(trt, logger, bundle, graph, record.options.plugin, form)
        try:
            config = make_config(trt, parsed, bundle, graph, record, monitor, timings)
        except TypeError:  # Polygraphy passes on the None that TensorRT makes of a damaged cache.
            config = make_config(trt, parsed, bundle, graph, record, monitor)
        plan = _build_plan(parsed, config, timings)
        if plan is not None or "fused attentions" not in parsed.rewrites:
            break
        form = _WITHOUT_A_KERNEL[form]
    if form == "decomposed" != record.form:
        record.notes.append(f"TensorRT has no fused attention kernel for the {graph} graph, so it is decomposed")
    unfused = form in _WITHOUT_A_KERNEL and "fused attentions" not in parsed.rewrites
    record.attention[graph] = "decomposed" if unfused else form
    return parsed, plan


def build_plans(bundle: Bundle, record: EngineRecord, work: Path, device: int, send: Send) -> None:
    trt, options = import_tensorrt(record.flavour), record.options
    logger, monitor = _logger(trt), _monitor(trt, send)
    if record.flavour == "tensorrt":
        select_gpu(device)
    if options.plugin:
        check_compiler(list_gpus()[0])
        arch = "80" if options.hardware_compatibility == "ampere_plus" else record.targets[0][2:]
        causal_conv.register(trt, importlib.import_module("tensorrt.plugin"), f"compute_{arch}")
    timings = _timing_cache(record, device)
    for graph in bundle.manifest.graphs:
        parsed, plan = _best_plan(trt, logger, monitor, bundle, graph, record, timings)
        if plan is None:
            cause = "".join(logger.errors[-1:])[:500] or "it gave no reason"
            raise BackendError(f"TensorRT could not build the {graph} graph: {cause}")
        file = record.plans[graph] = f"{record.name}.{graph}.{digest([record.key, record.form])[:8]}.engine"
        with (work / file).open("wb") as stream:
            stream.write(plan)
            stream.flush()
            os.fsync(stream.fileno())
        record.sha256[graph] = file_hash(work / file)
        record.interface[graph] = parsed.interface
        if scratch := logger.memory.get("Activation"):
            record.scratch_bytes[graph] = scratch
        record.weight_bytes[graph] = max(logger.memory.get("Weights", [(work / file).stat().st_size]))
        for name, count in parsed.rewrites.items():
            record.rewrites[name] = record.rewrites.get(name, 0) + count


def main(work: Path) -> None:
    channel, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)  # Polygraphy and TensorRT print on stdout.

    def send(message: dict[str, Any]) -> None:
        with lock:
            print(json.dumps(message), file=channel, flush=True)

    job = json.loads((work / "job.json").read_text("utf-8"))
    record = EngineRecord.model_validate(job["record"])
    try:
        bundle = check_files(Path(job["bundle"]), Manifest.model_validate(job["manifest"]))
        build_plans(bundle, record, work, job["device"], send)
        send({"record": record.model_dump()})
    except MdhaError as error:
        send({"error": str(error)})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
