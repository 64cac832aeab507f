"""`mdha train`: a text file to a checkpoint."""

import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mdha._files import open_file
from mdha._folders import KeptElsewhereError, check_replaceable
from mdha.errors import InputError

from .options import Column, Format, Heads, app
from .progress import progress_bar
from .terminal import say

if TYPE_CHECKING:
    from mdha.models import Decoder


@app.command()
def train(
    text: Annotated[Path, typer.Argument(help="Text, token ids, or a file of sequences.")],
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
    format: Format = None,
    column: Column = None,
) -> None:
    """Train a decoder on a text file."""
    from mdha.models import checkpoint, config
    from mdha.models import train as trainer

    if heads is not None and source in config.PRESETS:
        raise InputError(f"--heads is for a labml-nn file, and {source} has its own; leave it out")
    check_replaceable(output, checkpoint.is_checkpoint, "an mdha checkpoint")
    model, content = _read(text, format, column, lambda is_text: trainer.starting_model(source, heads, seed, is_text))
    if learning_rate is None:
        learning_rate = 3e-3 if taps_only or source in config.PRESETS else 1e-4
    with _keeping_weights(model, output) as stepped:
        with progress_bar() as progress:

            def report(description: str, done: int, total: int) -> None:
                stepped()
                progress(description, done, total)

            losses = trainer.train(
                model,
                content,
                steps=steps,
                batch_size=batch_size,
                length=length,
                learning_rate=learning_rate,
                taps_only=taps_only,
                seed=seed,
                rival=_replaced(output, source),
                progress=report,
            )
        if losses.diverged:
            raise InputError(f"training diverged: {losses.fault}, so {output} is not written; lower --learning-rate")
        if losses.fault and checkpoint.is_checkpoint(output):
            raise InputError(f"{losses.fault}, so {output} is left alone; try another --learning-rate or more --steps")
        model.save(output)
    print(f"Held-out loss {losses.after:.3f} nats per token, from {losses.before:.3f}. Wrote {output}")


def _read(
    path: Path, format: str | None, column: str | None, start: Callable[[bool], "Decoder"]
) -> tuple["Decoder", str | list[int]]:
    """The model, which `start` makes for text or for ids, and what it trains on."""
    from mdha.runtime.inputs.fields import spelled_ids
    from mdha.runtime.inputs.records import format_of, read_records
    from mdha.runtime.inputs.texts import naming, read_prose, record_ids
    from mdha.runtime.text.tokenizer import Vocabulary

    if (format or format_of(path.name) or "text") == "text" and column is None:
        content = read_prose(path, certain=format is not None, options=True)
        return start(isinstance(content, str)), content
    with open_file(path) as file, naming(path, options=True):
        records = list(read_records(file, path.name, format, column))
    model = start(any(isinstance(x.value, str) and spelled_ids(x.value) is None for x in records))
    with naming(path, options=True):
        rows = record_ids(records, Vocabulary(model.config.vocab_size, sys.maxsize, model.tokenizer), sys.maxsize)
    ends = model.config.eos_ids
    between, tokens = list(ends[:1]), list[int]()
    if model.tokenizer and not ends and not model.tokenizer.num_special_tokens_to_add(False):
        between = model.tokenizer.encode("\n").ids
    for row in rows:
        tokens += row if row[-1] in ends else row + between
    return model, tokens


def _replaced(output: Path, source: str) -> "Decoder | None":
    """The decoder that the result would replace, unless training starts from it."""
    from mdha.models import Decoder, load_model

    with suppress(InputError):
        if output.resolve() != Path(source).resolve() and isinstance(model := load_model(output), Decoder):
            return model
    return None


@contextmanager
def _keeping_weights(model: "Decoder", output: Path) -> Iterator[Callable[[], None]]:
    """However the block fails after it has called what this yields, the weights are saved, and the user told where."""
    trained = False

    def stepped() -> None:
        nonlocal trained
        trained = True

    try:
        with _on_signals(signal.default_int_handler):
            yield stepped
    except BaseException as error:
        if not trained or isinstance(error, KeptElsewhereError):
            raise
        with _on_signals(signal.SIG_IGN):
            outcome = _save_aside(model, output)
        if isinstance(error, InputError):
            raise InputError(f"{error}; {outcome}") from None
        with suppress(OSError):
            say(f"Training stopped, and {outcome}")
        raise


@contextmanager
def _on_signals(handler: Any) -> Iterator[None]:
    """Ctrl-C, a scheduler's time limit and a closed terminal, but none that is ignored, as under nohup."""
    numbers = (getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
    earlier = {x: signal.signal(x, handler) for x in numbers if signal.getsignal(x) not in (signal.SIG_IGN, None)}
    try:
        yield
    finally:
        for number, theirs in earlier.items():
            signal.signal(number, theirs)


def _save_aside(model: "Decoder", output: Path) -> str:
    """In a new private folder, in the first of three places that takes it."""
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        return "no usable weights are left"
    for place in (output.resolve().parent, Path(), None):
        with suppress(InputError, OSError):
            folder = Path(tempfile.mkdtemp(prefix=f"{output.resolve().name}.kept-", dir=place))
            try:
                model.save(folder)
            except KeptElsewhereError as error:
                return str(error)
            except InputError:
                folder.rmdir()
            else:
                return f"the trained weights are in {folder}"
    return "the trained weights could not be saved beside it, here or in the temporary folder"
