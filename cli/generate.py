"""`mdha generate`: a prompt's continuation."""

import sys
from typing import Annotated

import typer

from .options import (
    Backend,
    BundlePath,
    Device,
    KVType,
    Speculate,
    Threads,
    app,
)
from .terminal import say_backend


@app.command()
def generate(
    bundle: BundlePath,
    prompt: Annotated[str, typer.Option(help="Text, or ids such as '1 2 3' for a model without a tokenizer.")],
    max_tokens: int = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. Repeat it for several.")] = None,
    speculate: Speculate = False,
    kv_dtype: KVType = None,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Continue a prompt, printing the new text as it is decoded."""
    from mdha.runtime import load
    from mdha.runtime.text.tokenizer import parse_ids

    with load(bundle, backend, threads=threads, device=device, speculate=speculate, kv_dtype=kv_dtype) as model:
        model.engine.require_generator()
        given = prompt if model.engine.tokenizer else parse_ids(prompt)
        pieces = model.stream(
            given, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop
        )
        say_backend(model, backend)
        for index, piece in enumerate(pieces):
            sys.stdout.write(piece if model.engine.tokenizer else " " * bool(index) + str(piece))
            sys.stdout.flush()
    print()
