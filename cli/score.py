"""`mdha score`: the log-probability of each sequence in a file."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from mdha._progress import silent
from mdha.errors import InputError, MdhaError

from .options import Backend, BundlePath, Column, Device, Format, KVType, Threads, app
from .terminal import progress_bar, say, say_backend


@app.command()
def score(
    bundle: BundlePath,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Lines of text, JSON Lines, CSV or FASTA. - is stdin.")],
    format: Format = None,
    column: Column = None,
    per_token: Annotated[bool, typer.Option("--per-token", help="Also print each token's log-probability.")] = False,
    reverse: Annotated[bool, typer.Option("--reverse", help="Read each sequence from its end.")] = False,
    source: Annotated[str | None, typer.Option(help="What an encoder-decoder decodes them from.")] = None,
    kv_dtype: KVType = None,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Print each sequence's log-probability, in order, as JSON Lines."""
    from mdha.runtime import load
    from mdha.runtime.inputs.records import Record, read_records
    from mdha.runtime.inputs.texts import RecordReader

    with ExitStack() as stack:
        opened: Any = sys.stdin.buffer if str(file) == "-" else stack.enter_context(file.open("rb"))
        records, size = read_records(opened, file.name, format, column), file.stat().st_size if file.is_file() else 0
        model = stack.enter_context(load(bundle, backend, threads=threads, device=device, kv_dtype=kv_dtype))
        reader = RecordReader(model.engine.vocabulary, lambda message: say(f"warning: {file}: {message}"))
        pending, unknown = deque[tuple[Record, int]](), deque[int]()  # With the hundredths of the file that were read

        def sequences() -> Iterator[Any]:
            for record in records:
                pending.append((record, min(100, 100 * opened.tell() // size) if size else 0))
                value, lacking = reader.read(record)
                unknown.append(lacking)
                yield value[::-1] if reverse else value

        results = model.engine.score(sequences(), None if source is None else model.engine.vocabulary.typed(source))
        out, shown, count = sys.stdout, 0, 0  # The bar takes sys.stdout over.
        progress = stack.enter_context(nullcontext(silent) if out.isatty() else progress_bar())
        try:
            for count, scores in enumerate(results, 1):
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
                print(_as_json(result), file=out, flush=True)
                for done in range(shown + (count > 1), read + 1):
                    progress("Scoring", done, 100 if size else 0)
                shown = read
        except MdhaError as error:
            error.args = (f"{file}: {pending[0][0]}: {error}" if pending else f"{file}: {error}",)
            raise
        if not count:
            raise InputError(f"{file} holds no sequence")


def _as_json(result: dict[str, Any]) -> str:
    """With null for minus infinity, which JSON lacks."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), separators=(",", ":"))
