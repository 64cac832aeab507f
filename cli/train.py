"""`mdha train`: a text file to a checkpoint."""

import math
from pathlib import Path
from typing import Annotated

import typer

from mdha.errors import InputError

from .options import Heads, app
from .terminal import progress_bar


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
    diverged = losses.after > 2 * max(losses.before, math.log(model.config.vocab_size))  # Guessing gives the latter.
    if diverged and checkpoint.is_checkpoint(output):
        raise InputError(
            f"the held-out loss rose from {losses.before:.3g} to {losses.after:.3g}, so {output} is left alone; "
            "lower --learning-rate, or choose another path"
        )
    model.save(output)
    print(f"Held-out loss {losses.after:.3f} nats per token, from {losses.before:.3f}. Wrote {output}")
