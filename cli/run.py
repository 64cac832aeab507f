"""`mdha run`: a stateless model on a file."""

import io
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mdha._files import open_file
from mdha._folders import check_overwritable, write_file
from mdha.errors import InputError

from .options import (
    Backend,
    BundlePath,
    Column,
    Device,
    Format,
    Json,
    Threads,
    app,
)
from .terminal import print_table, printable, say, say_backend, strict_json

if TYPE_CHECKING:
    from mdha.runtime import Model
    from mdha.runtime.inputs.encoder_texts import Encoded
    from mdha.runtime.inputs.fields import Record


@app.command()
def run(
    bundle: BundlePath,
    file: Annotated[
        Path | None, typer.Argument(metavar="INPUT", help="An image, named arrays in an .npz, or a file of texts.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="For an encoder, in place of INPUT. Repeat it for several.")
    ] = None,
    text_pair: Annotated[list[str] | None, typer.Option(help="The second text of each pair. Repeat it too.")] = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of an embedder's own prompts, such as query.")] = None,
    format: Format = None,
    column: Column = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz.")] = None,
    as_json: Json = False,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Run a stateless model. A classifier prints its five likeliest labels, or each token's likeliest."""
    import numpy as np

    from mdha.runtime import load
    from mdha.runtime.inputs.arrays import read_inputs
    from mdha.runtime.inputs.fields import Record
    from mdha.runtime.inputs.records import read_records

    if (file is None) == (text is None):
        raise InputError("give either INPUT or --text")
    kept = [x for x in (file, *bundle.glob("*")) if x and x.exists()]
    if output is not None and output.exists() and any(map(output.samefile, kept)):
        raise InputError("--output would overwrite the input or a file of the bundle; choose another file")
    with load(bundle, backend, threads=threads, device=device) as model:
        manifest = model.engine.manifest
        if output is not None:
            members = {f"{spec.name}.npy" for spec in manifest.graphs["model"].outputs}
            check_overwritable(output, lambda old: _members(old) in (members, members | {"line.npy"}), "a result")
        records, rows = list[Record](), list[Any]()
        arrays = file is not None and (file.suffix.lower() == ".npz" or zipfile.is_zipfile(file))
        if (format or column) and (file is None or arrays or manifest.kind != "encoder"):
            raise InputError("--format and --column are for an encoder's file of texts; leave them out")
        if (text_pair or prompt_name) and (manifest.kind != "encoder" or arrays):
            raise InputError("--text-pair and --prompt-name go with an encoder's texts; leave them out")
        if text is not None:
            given = [Record(number, None, x) for number, x in enumerate(text, 1)]
            rows, records = _read_texts(model, given, "--text", text_pair, prompt_name)
        elif file and manifest.kind == "encoder" and not arrays:
            with open_file(file) as opened:
                given_file = read_records(opened, file.name, format, column)
                rows, records = _read_texts(model, given_file, str(file), text_pair, prompt_name)
        results = (
            model.engine.run_checked(model.engine.texts.arrays(rows))
            if rows
            else model.run(**read_inputs(file or Path(), manifest))
        )
        say_backend(model, backend)
    if output is not None:
        lines = {"line": np.array([record.line for record in records])} if file and records else {}
        np.savez(stream := io.BytesIO(), allow_pickle=False, **results, **lines)
        write_file(output, stream.getvalue())
    if as_json:
        print(strict_json({name: array.tolist() for name, array in results.items()}))
    elif manifest.head and manifest.classifies:
        for index, scores in enumerate(results["scores"]):
            chances, labels, tokenizer = manifest.head.chances(scores), manifest.head.labels, model.engine.tokenizer
            print(end="\n" * bool(index))
            if file and len(records) > 1:
                print(printable(str(records[index])))
            if chances.ndim == 1:
                print_table((f"{chances[i]:.4f}", labels[i]) for i in np.argsort(-chances, kind="stable")[:5])
                continue
            names = map(tokenizer.id_to_token, rows[index].ids) if rows and tokenizer else range(len(chances))
            print_table(
                (str(name), f"{x.max():.4f}", labels[x.argmax()]) for name, x in zip(names, chances, strict=False)
            )
    else:
        for name, array in results.items():
            print(f"{name} {array.dtype} {list(array.shape)}")
            if output is None:
                print(np.array2string(array, precision=4, threshold=200))


def _read_texts(
    model: "Model", records: Iterable["Record"], origin: str, pairs: list[str] | None, prompt_name: str | None
) -> tuple[list["Encoded"], list["Record"]]:
    """The rows, and where each came from. One pair goes with every text, and one text with every pair."""
    from mdha.runtime.inputs.texts import RecordReader
    from mdha.runtime.text.tokenizer import Vocabulary

    engine, rows, origins, where = model.engine, list["Encoded"](), list["Record"](), ""
    if engine.manifest.kind != "encoder":
        raise InputError(f"only an encoder takes text here, and this bundle's kind is {engine.manifest.kind}")
    unlimited = Vocabulary(engine.vocabulary.size, sys.maxsize, engine.tokenizer)
    reader = RecordReader(unlimited, lambda message: say(f"warning: {origin}: {message}"))
    try:
        records = list(records)
        if pairs and len(pairs) != len(records) and 1 not in (len(pairs), len(records)):
            raise InputError(f"there are {len(records)} texts and {len(pairs)} of --text-pair; give one, or as many")
        for index in range(max(len(records), len(pairs or ())) if records else 0):
            record, pair = records[index % len(records)], pairs and pairs[index % len(pairs)]
            where = f"{record}: "
            value = reader.read(record)[0]
            if not isinstance(value, str) and (pairs or prompt_name):
                raise InputError("ids go with neither --text-pair nor --prompt-name; give text")
            rows += (
                engine.texts.read(value, pair, None, prompt_name)
                if isinstance(value, str)
                else [engine.texts.of_ids(value)]
            )
            origins.append(record._replace(value=None))
    except InputError as error:
        raise InputError(f"{origin}: {where}{error}") from None
    if not rows:
        raise InputError(f"{origin} holds no text")
    return rows, origins


def _members(archive: Path) -> set[str] | None:
    try:
        with zipfile.ZipFile(archive) as opened:
            return set(opened.namelist())
    except zipfile.BadZipFile:
        return None
