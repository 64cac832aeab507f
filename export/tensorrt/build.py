"""Building TensorRT engines for a bundle. The builder runs in a child process, as it can abort."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import ValidationError

from mdha import __version__
from mdha._progress import Progress, silent
from mdha.errors import BackendError, InputError, ParityError, UnavailableError, invalid_fields
from mdha.runtime.backends.gpu import describe_gpu
from mdha.runtime.backends.tensorrt.backend import verdict_on
from mdha.runtime.backends.tensorrt.records import (
    PACKAGES,
    BuildOptions,
    EngineRecord,
    Flavour,
    damage,
    default_targets,
    has_precision,
    import_tensorrt,
    lowering_hash,
    read_records,
    staleness,
    this_platform,
)
from mdha.runtime.bundle.files import ENGINE_FILE, Bundle, digest, open_bundle
from mdha.runtime.lowering.gpu.tensorrt import BUILDER_ENVIRONMENT, Form
from mdha.runtime.parity.self_check import failures, verdicts

from .cards import architecture, beyond_rtx
from .contract import check_contract
from .ladder import fault_of, gpu_for, rungs

_WORKER = [sys.executable, "-P", "-m", "mdha.export.tensorrt.builder_process"]
_UNCHECKED = "warning: the self-check is left to the first load, as {}"


@dataclass(frozen=True)
class Built:
    paths: list[Path]
    reused: bool
    notes: list[str]


def build(
    bundle: str | os.PathLike[str],
    *,
    archs: Sequence[str] = (),
    plugin: bool = False,
    workspace_bytes: int | None = None,
    version_compatible: bool = False,
    hardware_compatibility: str = "none",
    device: int = 0,
    progress: Progress = silent,
) -> Built:
    """Adds an engine to the bundle, unless an up-to-date one is there.

    TensorRT builds for the GPU `device`. TensorRT-RTX needs no GPU, and builds for `archs` such as "sm89" or "L4".
    Where the GPU runs the engine, only one that passes the self-check is kept. If no form does, raises `ParityError`.
    """
    opened = open_bundle(bundle)
    try:
        options = BuildOptions(
            archs=sorted({architecture(arch) for arch in archs}),
            plugin=plugin,
            workspace_bytes=workspace_bytes,
            version_compatible=version_compatible,
            hardware_compatibility=hardware_compatibility,  # type: ignore[arg-type]
        )
    except ValidationError as error:
        raise InputError(invalid_fields(error)) from None
    planned, folder = _planned(opened, options, device), opened.path / "engines"
    gpu, current = gpu_for(opened, planned, device), _up_to_date(opened, planned)
    fault = current and _fault_of_current(opened, current, gpu, device, progress)
    if current and not fault:
        return Built([folder / file for file in current.plans.values()], True, current.notes)
    planned.notes += (departures := check_contract(opened, options.plugin))
    try:
        folder.mkdir(exist_ok=True)
        with FileLock(folder / ".lock"), tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as work:
            faults = {current.form: fault} if current and fault else {}
            built = _first_to_pass(opened, rungs(opened, planned, current), faults, Path(work), gpu, device, progress)
            _publish(opened, built, Path(work))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; build in a writable copy") from None
    except BackendError as error:
        raise BackendError("; ".join([str(error), *departures])) from None
    return Built([folder / file for file in built.plans.values()], False, built.notes)


def _fault_of_current(
    bundle: Bundle, record: EngineRecord, gpu: dict[str, str] | None, device: int, progress: Progress
) -> str | None:
    """An engine that was built elsewhere, or under another driver, is checked before it is reused."""
    known = verdict_on(record, failures(bundle), gpu or {})
    if known or gpu is None or verdict_on(record, verdicts(bundle), gpu):
        return known
    try:
        return fault_of(bundle, record, bundle.path / "engines", device, progress)
    except UnavailableError as error:
        record.notes.append(_UNCHECKED.format(error))
        return None


def _first_to_pass(
    bundle: Bundle,
    records: Iterable[EngineRecord],
    faults: dict[Form, str],
    work: Path,
    gpu: dict[str, str] | None,
    device: int,
    progress: Progress,
) -> EngineRecord:
    """`faults` says why each form so far has failed. Without a GPU, the first that builds is taken."""
    any_built = bool(faults)
    for wanted in (record for record in records if record.form not in faults):
        try:
            record = _build_in_child(bundle, wanted, work, device, progress)
        except BackendError as error:
            if not any_built and wanted.form != "fused in fp32":
                raise
            faults[wanted.form] = str(error)
            continue
        any_built = True
        record.notes += [f"the form {form!r} failed: {fault}" for form, fault in faults.items()]
        if gpu is None:
            return record
        try:
            fault = fault_of(bundle, record, work, device, progress)
        except UnavailableError as error:
            record.notes.append(_UNCHECKED.format(error))
            return record
        if fault is None:
            record.self_check = f"passed on {gpu['gpu']}, driver {gpu['driver']}"
            record.notes.append(f"the form {record.form!r} {record.self_check}")
            return record
        faults[record.form] = fault
    raise ParityError(
        f"no engine passed the self-check, so none was kept (tried: {', '.join(faults)}). The last: "
        f"{list(faults.values())[-1]}; use the cuda back end, or another precision or release of TensorRT"
    )


def _flavour(options: BuildOptions) -> Flavour:
    installed = [flavour for flavour, package in PACKAGES.items() if importlib.util.find_spec(package)]
    if not installed:
        raise UnavailableError(
            "TensorRT is not installed; install mdha's 'tensorrt' extra, or its 'rtx' extra, which needs no GPU"
        )
    return installed[-1] if options.archs else installed[0]


def _planned(bundle: Bundle, options: BuildOptions, device: int) -> EngineRecord:
    flavour = _flavour(options)
    if flavour == "rtx" and options.plugin:
        raise InputError(
            "TensorRT-RTX does not support plugins; leave --plugin out, or install mdha's 'tensorrt' extra"
        )
    trt, gpu = import_tensorrt(flavour), {}
    if flavour == "rtx":
        known = [name.lower() for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
        if unknown := [arch for arch in options.archs if arch not in known]:
            raise beyond_rtx(unknown[0], known)
        if options.version_compatible or options.hardware_compatibility != "none":
            raise InputError("the compatibility options are TensorRT's; with TensorRT-RTX, name the GPUs with --arch")
        if device and not _has_gpu(device):
            raise InputError("TensorRT-RTX builds without a GPU; leave --device out, and name the GPUs with --arch")
        precision = bundle.manifest.precision
        if lacking := [arch for arch in options.archs if not has_precision(arch, precision)]:
            able = ", ".join(arch for arch in known if has_precision(arch, precision))
            raise InputError(f"{lacking[0]} has no {precision}; build for {able}, or export in another precision")
        targets = options.archs or default_targets(bundle.manifest)
    else:
        gpu = describe_gpu(device)
        targets = [gpu["arch"]]
        if options.archs not in ([], targets):
            raise InputError(
                f"TensorRT builds only for its own GPU ({targets[0]}); build on a machine with the other, "
                "or install mdha's 'rtx' extra for the cards that it covers"
            )
    fields: dict[str, Any] = {
        "name": "-".join([flavour, *(targets if gpu or options.archs else ["default"]), *["plugin"] * options.plugin]),
        "graph_hash": bundle.graph_hash,
        "lowering": lowering_hash(bundle, options.plugin),
        "flavour": flavour,
        "version": trt.__version__,
        "platform": this_platform(),
        "targets": targets,
        "options": options.model_dump(),
    }
    key = digest([fields, gpu.get("gpu"), bundle.manifest.limits.model_dump(), __version__])
    return EngineRecord(key=key, **fields)


def _has_gpu(device: int) -> bool:
    try:
        return bool(describe_gpu(device))
    except UnavailableError:
        return False


def _up_to_date(bundle: Bundle, wanted: EngineRecord) -> EngineRecord | None:
    for record in read_records(bundle, strict=False):
        same = record.model_dump(include={"key", "version", "targets"}).items() <= wanted.model_dump().items()
        if same and not damage(record, bundle) and (record.form == "fused" or not staleness(record, bundle)):
            return record
    return None


def _build_in_child(bundle: Bundle, record: EngineRecord, work: Path, device: int, progress: Progress) -> EngineRecord:
    """The child writes one JSON message a line to its stdout, and all else to the log."""
    job = {
        "bundle": str(bundle.path),
        "manifest": bundle.manifest.model_dump(),
        "record": record.model_dump(),
    }
    (work / "job.json").write_text(json.dumps(job | {"device": device}), "utf-8")
    environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(record.flavour == "rtx"))}
    environment |= BUILDER_ENVIRONMENT.get(record.form, {})
    last: dict[str, Any] = {}
    progress("Building the engine", 0, 0)
    with (work / "log").open("wb") as log:
        child = subprocess.Popen([*_WORKER, str(work)], stdout=subprocess.PIPE, stderr=log, env=environment)
        with child:
            try:
                for line in child.stdout or ():
                    last = json.loads(line)
                    if "progress" in last:
                        progress(*last["progress"])
            except BaseException:
                child.kill()
                raise
    if "record" in last:
        return EngineRecord.model_validate(last["record"])
    if "error" in last:
        raise BackendError(last["error"])
    how = signal.Signals(-child.returncode).name if child.returncode < 0 else f"exit code {child.returncode}"
    said = (work / "log").read_text(errors="replace").strip().splitlines()[-1:]
    raise BackendError(f"the TensorRT builder crashed with {how}; the bundle is unchanged. {''.join(said)[:300]}")


def _publish(bundle: Bundle, record: EngineRecord, work: Path) -> None:
    """The plans first and the record last, so that a record always names whole plans."""
    folder = work.parent
    for file in record.plans.values():
        (work / file).replace(folder / file)
    (work / "record").write_text(record.model_dump_json(indent=1), "utf-8")
    (work / "record").replace(folder / f"{record.name}.json")
    used = {file for known in read_records(bundle, strict=False) for file in known.plans.values()}
    for stale in folder.glob(f"{record.name}.*.engine"):
        if stale.name not in used and ENGINE_FILE.fullmatch(stale.name):
            stale.unlink()
    for left in folder.glob(".partial-*"):
        if left != work and ENGINE_FILE.fullmatch(left.name):
            shutil.rmtree(left, ignore_errors=True)
