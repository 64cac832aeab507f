"""The export, from a model to a verified bundle."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import onnx_ir as ir

from mdha._folders import check_replaceable, replacing
from mdha._progress import Progress, silent
from mdha._scratch import scratch_in
from mdha.errors import InputError
from mdha.runtime.backends.tensorrt.copies import copy_engines
from mdha.runtime.bundle.files import Draft, is_bundle, seal
from mdha.runtime.bundle.manifest import Manifest, Precision, Target
from mdha.runtime.inputs.preconditions import Preconditions
from mdha.runtime.lowering.cpu.lower import missed_kernels
from mdha.runtime.parity.cases import Case, save_cases
from mdha.runtime.parity.check import versions
from mdha.runtime.parity.report import Report
from mdha.runtime.parity.tolerances import check_overrides

from .verification.gate import check_before_rounding, run_gate

if TYPE_CHECKING:
    from torch import nn

    from .tasks.task import Task

MAX_BATCH = 1024

_log = logging.getLogger("mdha")
_LONGEST_LABEL = 128


def export(
    model: "nn.Module | str | os.PathLike[str]",
    path: str | os.PathLike[str],
    precision: Precision = "fp32",
    *,
    target: Target = "cpu",
    max_length: int | None = None,
    max_batch: int = 16,
    heads: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    tolerances: Mapping[str, float] | None = None,
    example_inputs: Mapping[str, Any] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    reference: Callable[..., Any] | None = None,
    task: Literal["generate"] | None = None,
    output: str | None = None,
    tokenizer: Any = None,
    eos_ids: Iterable[int] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    label: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Writes the bundle at `path` if it passes the parity gate. If not, raises `ParityError` and writes nothing.

    `model` is one of our architectures, a SOURCE, or any module with its `example_inputs` by argument
    name. With `task="generate"` such a module gets a KV cache and convolution state, derived from its own
    forward pass, and `output` names the logits where several of its results could be them.
    `tokenizer`, `eos_ids` and `chat_template` go with any model that generates. `weights` is a
    training checkpoint to load into it. `reference` is the module that a `Decoder` was mapped from, whose
    logits it must give. `target` is what a reduced `precision` is shaped for. `label` is your name for this release
    of the model. An adapter, in a folder or as a `PeftModel`, is merged into a copy of the weights.
    """
    _check_options(precision, target, max_length, max_batch, calibration, task)
    _check_label(label)
    check_overrides(precision, tolerances or {}, exporting=True)
    check_replaceable(Path(path), is_bundle, "an mdha bundle")
    progress("Loading the model", 0, 0)
    from .canonical import write_graphs
    from .room import Room
    from .tasks.select import Options, task_for

    options = Options(
        example_inputs,
        dynamic_axes,
        reference,
        heads,
        task,
        weights,
        tokenizer,
        eos_ids,
        chat_template,
        trust_remote_code,
        output,
    )
    with replacing(Path(path), is_bundle, "an mdha bundle") as folder, scratch_in(folder):
        room = Room(folder, Path(path), precision, target)
        job = task_for(model, options, max_length, max_batch, progress, room.admit)
        room.admit_task(job)
        settings = {"source": _describe(model), "label": label or None, "tolerances": dict(tolerances or {})}
        draft, cases = _drafted(job, folder, progress, precision=precision, target=target, **settings)
        if precision == "fp32":
            report = _gated(draft, cases, progress)
        else:
            data = job.calibration_from(Path(calibration), draft.manifest) if calibration else job.calibration()
            del job
            draft, report = _reduced(draft, cases, data, not calibration, progress)
        report.require("; no bundle was written")
        write_graphs(draft, progress)
        save_cases(folder, cases)
        draft.manifest.parity = _summary(report)
        bundle = seal(folder, draft.manifest)
        report.fingerprint, dropped = bundle.fingerprint, copy_engines(Path(path), bundle)
    for problem in dropped:
        _log.warning("%s, so the new bundle is without it; run `mdha build` again", problem)
    return report


def _drafted(job: "Task", folder: Path, progress: Progress, **settings: Any) -> tuple[Draft, list[Case]]:
    """The fp32 graphs, and the gate's cases with the source's results. Only small files are written so far."""
    from .canonical import describe_convolutions, describe_graph, finish_graph
    from .quantization.matrices import split_gemms
    from .tensorrt.buildable import require_buildable

    job.check_text()
    job.write_files(folder)
    progress("Building the graph", 0, 0)
    graphs, preconditions = job.trace(), job.preconditions()
    manifest = Manifest(
        kind=job.kind,
        config=job.config,
        limits=job.limits,
        graphs={name: graph.spec for name, graph in graphs.items()},
        preconditions=preconditions.spec if preconditions else None,
        state=job.state(),
        stages=job.stages(),
        routes=list(job.routes),
        text=job.text,
        head=job.head,
        image=job.image,
        independent_rows=job.independent_rows,
        reference=job.reference,
        tools=versions("torch", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu"),
        **settings,
    )
    draft = Draft(folder, manifest, models={name: graph.model for name, graph in graphs.items()})
    for model in draft.models.values():
        describe_graph(model, manifest)
        split_gemms(model)
        finish_graph(model)
    if manifest.target == "tensorrt":
        require_buildable(draft, draft.models.values())
    manifest.notes = [*job.notes, describe_convolutions(list(draft.models.values()))]
    cases = job.record(job.cases(), progress)
    if preconditions is not None:
        finish_graph(preconditions.model)
        ir.save(preconditions.model, folder / preconditions.spec.file)
        job.check_preconditions(Preconditions(draft).check, cases)
    return draft, cases


def _reduced(
    exact: Draft, cases: list[Case], data: list[Case], built_in: bool, progress: Progress
) -> tuple[Draft, Report]:
    """Some tokens amplify rounding far more than any in `data`. So a narrow miss gets one more attempt."""
    from .quantization.formats import Scheme
    from .quantization.precision import reduce_precision

    unrounded, notes = check_before_rounding(exact, cases, progress), list[str]()
    for careful in (False, True):
        draft = replace(exact, manifest=exact.manifest.model_copy(deep=True), models=dict(exact.models))
        scheme = Scheme(draft.manifest.precision, draft.manifest.target, careful)
        draft.manifest.notes += notes
        reduce_precision(draft, scheme, data, progress, built_in)
        report = _gated(draft, cases, progress, unrounded)
        missed = [found for found in report.measurements if not found.passed]
        if not (missed and scheme.rounds_weights and all(found.near for found in missed)):
            break
        notes = [f"a first attempt missed the gate ({missed[0].metric} {missed[0]}), so more weights are kept wide"]
    return draft, report


def _gated(draft: Draft, cases: list[Case], progress: Progress, unrounded: Report | None = None) -> Report:
    manifest = draft.manifest
    manifest.notes += missed_kernels(draft.read_graph("model"), manifest.state if manifest.generates else None)
    return run_gate(draft, cases, progress, unrounded)


def _check_options(precision: str, target: str, max_length: Any, max_batch: Any, calibration: Any, task: Any) -> None:
    if task not in (None, "generate"):
        raise InputError(f"there is no task {task!r}; pass 'generate', or none for a stateless module")
    if precision not in get_args(Precision):
        raise InputError(f"there is no precision {precision!r}; choose {', '.join(get_args(Precision))}")
    if target not in get_args(Target):
        raise InputError(f"there is no target {target!r}; choose {' or '.join(get_args(Target))}")
    if max_length is not None and (not isinstance(max_length, int) or max_length < 2):
        raise InputError(f"--max-length must be a whole number, 2 or more, not {max_length!r}")
    if not isinstance(max_batch, int) or not 1 <= max_batch <= MAX_BATCH:
        raise InputError(f"--max-batch must be 1 to {MAX_BATCH}, not {max_batch!r}")
    if calibration is not None and precision == "fp32":
        raise InputError("fp32 needs no calibration; leave --calibration out, or choose a --precision")
    if calibration is not None and not Path(calibration).is_file():
        raise InputError(f"the calibration file {calibration} does not exist")


def _check_label(label: Any) -> None:
    if label is not None and not (isinstance(label, str) and label.isprintable() and len(label) <= _LONGEST_LABEL):
        raise InputError(f"--label must be one line of text, up to {_LONGEST_LABEL} characters, not {label!r:.80}")


def _describe(model: Any) -> str:
    """Without the folders above a checkpoint, which are no business of whoever gets the bundle."""
    if not isinstance(model, str | os.PathLike):
        return type(model).__name__
    return Path(model).resolve().name if os.path.exists(model) else str(model)


def _summary(report: Report) -> dict[str, Any]:
    worst: dict[str, dict[str, float]] = {}
    for found in (found for found in report.measurements if found.reference == "source"):
        values = worst.setdefault(found.backend, {})
        values[found.metric] = max(found.value, values.get(found.metric, found.value))
    return {
        "passed": report.passed,
        "verdict": report.verdict(),
        "backends": report.backends,
        "worst": worst,
        "tolerances": report.tolerances,
    }
