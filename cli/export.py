"""`mdha export`: a model to a verified bundle."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from .options import Heads, Json, ReportFile, Tolerances, TrustRemoteCode, app, parse_tolerances
from .parity_report import showing_parity
from .progress import progress_bar
from .terminal import say


@app.command()
def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="demo, a checkpoint, a LoRA, a labml-nn file, hf:NAME, random:PRESET or package.module:function.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")],
    precision: Literal["fp32", "fp16", "bf16", "int8", "int4", "fp8"] = "fp32",
    target: Annotated[Literal["cpu", "tensorrt"], typer.Option(help="What a reduced precision is shaped for.")] = "cpu",
    max_length: Annotated[int | None, typer.Option(help="[default: the model's own, up to 4096]")] = None,
    max_batch: Annotated[int, typer.Option(help="Rows in one step.")] = 16,
    task: Annotated[Literal["generate"] | None, typer.Option(help="Derive a cache from your module's forward.")] = None,
    logits: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of its results are the logits, if several could be.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE[:KEY]", help="A training checkpoint to load into it.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FILE", help="A tokenizer.json, a transformers folder or hf:NAME.")
    ] = None,
    eos_id: Annotated[
        list[int] | None, typer.Option(help="A token that ends generation. Repeat it for several.")
    ] = None,
    chat_template: Annotated[Path | None, typer.Option(metavar="FILE", help="A Jinja chat template.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    heads: Heads = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your text or .npz arrays, below fp32.")
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="TEXT", help="Your name for this release.")] = None,
    tolerance: Tolerances = None,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Export a model to an ONNX bundle, and check it against the model."""
    # Python works between torch's operators, and spinning meanwhile would only burn the other cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from mdha import export as pipeline

    if_failed = Path(f"{output.absolute()}.failed.html")
    with showing_parity(as_json, report, if_failed) as show, progress_bar() as progress:
        show(
            pipeline.export(
                source,
                output,
                precision,
                target=target,
                max_length=max_length,
                max_batch=max_batch,
                heads=heads,
                task=task,
                output=logits,
                weights=weights,
                tokenizer=tokenizer,
                eos_ids=eos_id,
                chat_template=chat_template,
                trust_remote_code=trust_remote_code,
                calibration=calibration,
                tolerances=parse_tolerances(tolerance),
                label=label,
                progress=progress,
            )
        )
    say(f"Wrote {output}")
