"""`mdha run`: a stateless model on a file."""

import io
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
    format: Format = None,
    column: Column = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz.")] = None,
    as_json: Json = False,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Run a stateless model. A classifier prints its five likeliest labels."""
    import numpy as np

    from mdha.runtime import load
    from mdha.runtime.inputs.arrays import read_inputs
    from mdha.runtime.inputs.fields import Record
    from mdha.runtime.inputs.records import read_records
    from mdha.runtime.state.shortlist import likeliest, log_sum_exp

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
        records = list[Record]()
        arrays = file is not None and (file.suffix.lower() == ".npz" or zipfile.is_zipfile(file))
        if (format or column) and (file is None or arrays or manifest.kind != "encoder"):
            raise InputError("--format and --column are for an encoder's file of texts; leave them out")
        if text is not None:
            results, records = _run_texts(
                model, (Record(number, None, x) for number, x in enumerate(text, 1)), "--text"
            )
        elif file and manifest.kind == "encoder" and not arrays:
            with open_file(file) as opened:
                results, records = _run_texts(model, read_records(opened, file.name, format, column), str(file))
        elif file:
            results = model.run(**read_inputs(file, manifest))
        say_backend(model, backend)
    if output is not None:
        lines = {"line": np.array([record.line for record in records])} if file and records else {}
        np.savez(stream := io.BytesIO(), allow_pickle=False, **results, **lines)
        write_file(output, stream.getvalue())
    if as_json:
        print(strict_json({name: array.tolist() for name, array in results.items()}))
    elif manifest.head and manifest.classifies:
        for index, scores in enumerate(results["scores"]):
            chances = np.exp(scores - log_sum_exp(scores))
            print(end="\n" * bool(index))
            if file and len(records) > 1:
                print(printable(str(records[index])))
            print_table((f"{chances[i]:.4f}", manifest.head.labels[i]) for i in likeliest(scores, 5))
    else:
        for name, array in results.items():
            print(f"{name} {array.dtype} {list(array.shape)}")
            if output is None:
                print(np.array2string(array, precision=4, threshold=200))


def _run_texts(model: "Model", records: Iterable["Record"], origin: str) -> tuple[dict[str, Any], list["Record"]]:
    """The outputs, and where each of their rows came from. Hidden states are padded with zeros to the longest text."""
    import numpy as np

    from mdha.runtime.inputs.texts import RecordReader, padded

    engine, rows, origins, where = model.engine, [], [], ""
    reader = RecordReader(engine.vocabulary, lambda message: say(f"warning: {origin}: {message}"))
    if engine.manifest.kind != "encoder":
        raise InputError(f"only an encoder takes text here, and this bundle's kind is {engine.manifest.kind}")
    try:
        for record in records:
            where = f"{record}: "
            rows.append(engine.vocabulary.ids(reader.read(record)[0]))
            origins.append(record._replace(value=None))
            where = ""
    except InputError as error:
        raise InputError(f"{origin}: {where}{error}") from None
    if not rows:
        raise InputError(f"{origin} holds no text")
    size, longest, parts = engine.manifest.limits.max_batch, max(map(len, rows)), []
    for start in range(0, len(rows), size):
        inputs = padded(rows[start : start + size])
        ((name, part),) = model.run(**inputs).items()
        if name == "hidden":
            part[inputs["padding_mask"]] = 0
            part = np.pad(part, [(0, 0), (0, longest - part.shape[1]), (0, 0)])
        parts.append(part)
    return {name: np.concatenate(parts)}, origins


def _members(archive: Path) -> set[str] | None:
    try:
        with zipfile.ZipFile(archive) as opened:
            return set(opened.namelist())
    except zipfile.BadZipFile:
        return None
