"""`mdha bench`: the speed of each back end."""

import json
from typing import Annotated

import typer

from .options import (
    BackendName,
    BundlePath,
    Device,
    Json,
    KVType,
    Threads,
    app,
)
from .terminal import say


@app.command()
def bench(
    bundle: BundlePath,
    backend: Annotated[BackendName, typer.Option(help="auto times each one that this machine has.")] = "auto",
    context: Annotated[int | None, typer.Option(min=1, help="Prompt tokens. [default: 128, or what fits]")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Decode steps after the prompt. [default: 64]")] = None,
    kv_dtype: KVType = None,
    as_json: Json = False,
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Time prefill and decode, or a stateless model's run."""
    from mdha.runtime.diagnostics.timing import time_backends

    found = time_backends(bundle, backend, context, tokens, threads, device, kv_dtype)
    if as_json:
        print(json.dumps(found, indent=1))
        return
    for name, figures in found["backends"].items():
        print(f"{name}: " + ", ".join(f"{key.replace('_', ' ')} {value:,.5g}" for key, value in figures.items()))
    for name, reason in found["unavailable"].items():
        say(f"{name}: not timed ({reason})")
