"""`mdha triton`: a model repository for NVIDIA's Triton Inference Server."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from .options import Backend, Device, KVType, Speculate, Threads, app
from .terminal import printable, say


@app.command()
def triton(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="[NAME=]BUNDLE...", help="Without a NAME, it has its folder's.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="REPOSITORY", help="Its other models are left alone.")
    ],
    backend: Backend = "auto",
    max_queue: Annotated[int, typer.Option(help="Requests that may wait, per model.")] = 128,
    request_timeout: Annotated[float, typer.Option(help="Seconds that one generation may take.")] = 300,
    state_mib: Annotated[
        float | None, typer.Option(help="State memory per model. [default: --max-batch sequences]")
    ] = None,
    prefix_cache_mib: Annotated[
        int | None, typer.Option(help="Per model; 0 turns it off. [default: 8 sequences, up to 1024]")
    ] = None,
    speculate: Speculate = False,
    kv_dtype: KVType = None,
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Write bundles into a model repository for NVIDIA's Triton Inference Server."""
    from mdha.runtime.server.settings import settings_from
    from mdha.runtime.triton.repository import write_repository

    options = {"backend": backend, "threads": threads, "device": device, "speculate": speculate, "kv_dtype": kv_dtype}
    limits = {"max_queue": max_queue, "request_timeout": request_timeout}
    memory = {"state_mib": state_mib, "prefix_cache_mib": prefix_cache_mib}
    for folder in write_repository(settings_from({"bundles": bundles, **options, **limits, **memory}), output):
        print(f"Wrote {printable(str(folder))}")
    if shlex.quote(place := os.path.abspath(output)) != place:
        say("warning: Triton can hang on a path with a space or a shell's character; move or mount it at a plain one")
