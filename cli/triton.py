"""`mdha triton`: a model repository for NVIDIA's Triton Inference Server."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from .serving_options import checked_settings, serving_command
from .terminal import printable, say


@serving_command
def triton(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="REPOSITORY", help="Its other models are left alone.")
    ],
    **shared: Any,
) -> None:
    """Write bundles into a model repository for NVIDIA's Triton Inference Server."""
    from mdha.runtime.triton.repository import write_repository

    for folder in write_repository(checked_settings(**shared), output):
        print(f"Wrote {printable(str(folder))}")
    if shlex.quote(place := os.path.abspath(output)) != place:
        say("warning: Triton can hang on a path with a space or a shell's character; move or mount it at a plain one")
