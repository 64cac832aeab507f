"""Commands that make something: a checkpoint, a bundle or an engine."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mdha.cli.options import BundlePath, Device, Heads, Json, ReportFile, Tolerances, app, parse_tolerances
from mdha.cli.parity import showing_parity
from mdha.cli.terminal import progress_bar, say


@app.command()
def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="demo, a checkpoint folder, a labml-nn file, hf:NAME, random:PRESET or package.module:function.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")],
    precision: Literal["fp32", "fp16", "bf16", "int8", "int4", "fp8"] = "fp32",
    max_length: Annotated[int | None, typer.Option(help="[default: the model's own, up to 4096]")] = None,
    max_batch: Annotated[int, typer.Option(help="Rows in one step.")] = 16,
    heads: Heads = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your text or .npz arrays, below fp32.")
    ] = None,
    tolerance: Tolerances = None,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Export a model to an ONNX bundle, and check it against the model."""
    from mdha import export as pipeline

    with showing_parity(as_json, report) as show, progress_bar() as progress:
        show(
            pipeline.export(
                source,
                output,
                precision,
                max_length=max_length,
                max_batch=max_batch,
                heads=heads,
                calibration=calibration,
                tolerances=parse_tolerances(tolerance),
                progress=progress,
            )
        )
    say(f"Wrote {output}")


@app.command()
def build(
    bundle: BundlePath,
    arch: Annotated[
        list[str] | None,
        typer.Option(help="TensorRT-RTX only: a target such as sm89. Repeat it for several."),
    ] = None,
    plugin: Annotated[bool, typer.Option("--plugin", help="Use the fused convolution plugin.")] = False,
    workspace_mib: Annotated[int | None, typer.Option(min=1, max=2**24, help="The workspace limit.")] = None,
    version_compatible: Annotated[
        bool, typer.Option("--version-compatible", help="Let later releases of this major version run it.")
    ] = False,
    hardware_compatibility: Annotated[
        Literal["none", "same_compute_capability", "ampere_plus"], typer.Option(help="Let other GPUs run it.")
    ] = "none",
    device: Device = 0,
) -> None:
    """Build a TensorRT engine into a bundle."""
    from mdha import export as pipeline

    with progress_bar() as progress:
        built = pipeline.build(
            bundle,
            archs=[part for text in arch or () for part in text.split(",")],
            plugin=plugin,
            workspace_bytes=workspace_mib and workspace_mib * 2**20,
            version_compatible=version_compatible,
            hardware_compatibility=hardware_compatibility,
            device=device,
            progress=progress,
        )
    for note in built.notes:
        say(note)
    for path in built.paths:
        print(f"{'Up to date, reused' if built.reused else 'Built'}: {path} ({path.stat().st_size / 1e6:.1f} MB)")


@app.command()
def train(
    text: Annotated[Path, typer.Argument(help="A text file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The checkpoint folder to write.")],
    source: Annotated[
        str, typer.Option("--from", help="primer-tiny, primer-small, primer-base or any SOURCE.")
    ] = "primer-tiny",
    steps: Annotated[int, typer.Option(min=1)] = 500,
    batch_size: Annotated[int, typer.Option(min=1)] = 8,
    length: Annotated[int, typer.Option(min=1, help="Tokens per window, up to the model's limit.")] = 512,
    learning_rate: Annotated[
        float | None, typer.Option(min=0, help="[default: 3e-3 for a preset or the taps, else 1e-4]")
    ] = None,
    taps_only: Annotated[bool, typer.Option("--taps-only", help="Train only the convolutions.")] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    heads: Heads = None,
) -> None:
    """Train a decoder on a text file."""
    from mdha._files import read_text
    from mdha._folders import check_replaceable
    from mdha.models import checkpoint, config
    from mdha.models import train as trainer

    check_replaceable(output, checkpoint.is_checkpoint, "an mdha checkpoint")
    content, model = read_text(text), trainer.starting_model(source, heads, seed)
    if learning_rate is None:
        learning_rate = 3e-3 if taps_only or source in config.PRESETS else 1e-4
    with progress_bar() as progress:
        losses = trainer.train(
            model,
            content,
            steps=steps,
            batch_size=batch_size,
            length=length,
            learning_rate=learning_rate,
            taps_only=taps_only,
            seed=seed,
            progress=progress,
        )
    model.save(output)
    print(f"Held-out loss {losses.after:.3f} nats per token, from {losses.before:.3f}. Wrote {output}")
