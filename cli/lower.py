"""`mdha lower`: a bundle to graphs that run without mdha."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from .options import BundlePath, app
from .progress import progress_bar
from .terminal import printable, say


@app.command()
def lower(
    bundle: BundlePath,
    runtime: Annotated[Literal["onnxruntime", "tensorrt"], typer.Option("--for", help="What will run it.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Replaces only an earlier one.")],
) -> None:
    """Write graphs for stock onnxruntime or TensorRT, with their description and samples."""
    from mdha.runtime.handoff import folder
    from mdha.runtime.handoff.description import DESCRIPTION

    with progress_bar() as progress:
        written = folder.lower(bundle, runtime, output, progress)
    if runtime == "tensorrt":
        say("nothing was built or run: build.sh has the trtexec command, and the samples are for checking its engine")
    else:
        say(f"onnxruntime gave the expected outputs for all {len(written.samples)} sample calls")
    print(f"Wrote {printable(str(output))}, which {DESCRIPTION} describes")
