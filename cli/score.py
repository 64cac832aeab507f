"""`mdha score`: the log-probability of each sequence in a file."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from mdha._files import open_file
from mdha._progress import silent
from mdha.errors import InputError, MdhaError

from .options import Backend, BundlePath, Column, Device, Format, KVType, Threads, app
from .progress import progress_bar
from .terminal import say, say_backend, strict_json


@app.command()
def score(
    bundle: BundlePath,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Lines of text, JSON Lines, CSV or FASTA. - is stdin.")],
    format: Format = None,
    column: Column = None,
    per_token: Annotated[bool, typer.Option("--per-token", help="Also print each token's log-probability.")] = False,
    reverse: Annotated[bool, typer.Option("--reverse", help="Read each sequence from its end.")] = False,
    source: Annotated[
        str | None, typer.Option(help="What an encoder-decoder decodes from, for records without a source field.")
    ] = None,
    kv_dtype: KVType = None,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Print each sequence's log-probability, in order, as JSON Lines."""
    from mdha.runtime import load
    from mdha.runtime.inputs.fields import Record
    from mdha.runtime.inputs.records import read_records
    from mdha.runtime.inputs.texts import RecordReader

    with ExitStack() as stack:
        opened: Any = sys.stdin.buffer if str(file) == "-" else stack.enter_context(open_file(file))
        records, size = read_records(opened, file.name, format, column), file.stat().st_size if file.is_file() else 0
        model = stack.enter_context(load(bundle, backend, threads=threads, device=device, kv_dtype=kv_dtype))
        model.engine.require_generator()
        reader = RecordReader(model.engine.vocabulary, lambda message: say(f"warning: {file}: {message}"))
        pending, unknown = deque[tuple[Record, int]](), deque[int]()  # With the hundredths of the file that were read

        def sequences(group: Iterable[Record]) -> Iterator[Any]:
            for record in group:
                pending.append((record, min(100, 100 * opened.tell() // size) if size else 0))
                value, lacking = reader.read(record)
                unknown.append(lacking)
                yield value[::-1] if reverse else value

        def source_of(record: Record) -> Any:
            if record.source is None or model.engine.manifest.kind != "encoder_decoder":
                return source
            if source not in (None, record.source):
                raise InputError(f"{record} has a source of its own; leave out --source, or rename that field")
            return record.source

        def results() -> Iterator[Any]:
            for given, group in itertools.groupby(records, source_of):
                try:
                    scores = model.engine.score(sequences(group), model.engine.vocabulary.typed(given))
                except InputError as error:
                    raise InputError(f"{next(group)}: {error}") from None  # noqa: B031
                yield from scores

        out, shown, count = sys.stdout, 0, 0  # The bar takes sys.stdout over.
        progress = stack.enter_context(nullcontext(silent) if out.isatty() else progress_bar())
        try:
            for count, scores in enumerate(results(), 1):
                if count == 1:
                    say_backend(model, backend)
                record, read = pending.popleft()
                total = float(scores.sum(dtype="float64"))
                result = {"line": record.line} if record.name is None else {"id": record.name}
                result |= {
                    "tokens": len(scores),
                    "logprob": total,
                    "mean": total / len(scores) if len(scores) else None,
                }
                result |= {"unknown": lacking} if (lacking := unknown.popleft()) else {}
                result |= {"logprobs": scores.tolist()} if per_token else {}
                print(strict_json(result, separators=(",", ":")), file=out, flush=True)
                for done in range(shown + (count > 1), read + 1):
                    progress("Scoring", done, 100 if size else 0)
                shown = read
        except MdhaError as error:
            error.args = (f"{file}: {pending[0][0]}: {error}" if pending else f"{file}: {error}",)
            raise
        if not count:
            raise InputError(f"{file} holds no sequence")
