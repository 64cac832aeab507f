"""`mdha run`: a stateless model on a file."""

import io
import json
import zipfile
from pathlib import Path
from typing import Annotated

import typer

from mdha._folders import check_overwritable, write_file
from mdha.errors import InputError

from .options import (
    Backend,
    BundlePath,
    Device,
    Json,
    Threads,
    app,
)
from .terminal import print_table, say_backend


@app.command()
def run(
    bundle: BundlePath,
    file: Annotated[Path, typer.Argument(metavar="INPUT", help="An image, or named arrays in an .npz file.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz.")] = None,
    as_json: Json = False,
    backend: Backend = "auto",
    threads: Threads = None,
    device: Device = 0,
) -> None:
    """Run a stateless model. A classifier prints its five likeliest labels."""
    import numpy as np

    from mdha.runtime import load
    from mdha.runtime.engine.sampler import likeliest
    from mdha.runtime.inputs.arrays import read_inputs
    from mdha.runtime.state.shortlist import log_sum_exp

    kept = [x for x in (file, *bundle.glob("*")) if x.exists()]
    if output is not None and output.exists() and any(map(output.samefile, kept)):
        raise InputError("--output would overwrite the input or a file of the bundle; choose another file")
    with load(bundle, backend, threads=threads, device=device) as model:
        manifest = model.engine.manifest
        if output is not None:
            names = {f"{spec.name}.npy" for spec in manifest.graphs["model"].outputs}
            check_overwritable(output, lambda old: _members(old) == names, "a result")
        results = model.run(**read_inputs(file, manifest))
        say_backend(model, backend)
    if output is not None:
        np.savez(stream := io.BytesIO(), allow_pickle=False, **results)
        write_file(output, stream.getvalue())
    if as_json:
        print(json.dumps({name: array.tolist() for name, array in results.items()}))
    elif manifest.head and manifest.classifies:
        for index, scores in enumerate(results["scores"]):
            chances = np.exp(scores - log_sum_exp(scores))
            print(end="\n" * bool(index))
            print_table((f"{chances[i]:.4f}", manifest.head.labels[i]) for i in likeliest(scores, 5))
    else:
        for name, array in results.items():
            print(f"{name} {array.dtype} {list(array.shape)}")
            if output is None:
                print(np.array2string(array, precision=4, threshold=200))


def _members(archive: Path) -> set[str] | None:
    try:
        with zipfile.ZipFile(archive) as opened:
            return set(opened.namelist())
    except zipfile.BadZipFile:
        return None
