"""`mdha serve`: the HTTP server."""

from pathlib import Path
from typing import Annotated

import typer

from .options import (
    Backend,
    Device,
    KVType,
    Speculate,
    Threads,
    app,
)


@app.command()
def serve(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="[NAME=]BUNDLE...", help="Without a NAME, it has its folder's.")
    ],
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    backend: Backend = "auto",
    max_body_mib: Annotated[float, typer.Option(help="The largest request body.")] = 8,
    max_queue: Annotated[int, typer.Option(help="Requests that may wait, per model.")] = 128,
    request_timeout: Annotated[float, typer.Option(help="Seconds that one request may take.")] = 300,
    shutdown_delay: Annotated[
        float, typer.Option(help="Seconds from SIGTERM, when /ready begins to fail, until the port closes.")
    ] = 0,
    public_metrics: Annotated[bool, typer.Option("--public-metrics", help="/metrics needs no API key.")] = False,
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
    """Serve bundles over the OpenAI API and the Open Inference Protocol.

    MDHA_API_KEY sets a key. SIGHUP loads the bundles again.
    """
    from mdha.runtime.server import app as server
    from mdha.runtime.server.settings import settings_from

    options = {
        "bundles": bundles,
        "backend": backend,
        "threads": threads,
        "device": device,
        "speculate": speculate,
        "kv_dtype": kv_dtype,
        "shutdown_delay": shutdown_delay,
        "public_metrics": public_metrics,
    }
    limits = {"max_body_mib": max_body_mib, "max_queue": max_queue, "request_timeout": request_timeout}
    memory = {"state_mib": state_mib, "prefix_cache_mib": prefix_cache_mib}
    server.serve(settings_from({**options, **limits, **memory}), host, port)
