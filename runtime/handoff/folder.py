"""Writing the whole folder."""

import json
import os
from pathlib import Path

from mdha._files import read_json
from mdha._folders import replacing
from mdha._progress import Progress, silent
from mdha.errors import InputError

from ..backends.onnx import STOCK_SETTINGS
from ..bundle.files import file_hash, open_bundle
from ..lowering.interface import Runtime
from .description import DESCRIPTION, Description
from .graphs import PRECONDITIONS, write_graph, write_preconditions
from .samples import write_samples

_TEXT_FILES = ("tokenizer.json", "chat.json")
_FROM_MANIFEST = {"kind", "source", "label", "precision", "limits", "text", "head", "image", "independent_rows"}


def lower(path: str | os.PathLike[str], runtime: Runtime, output: Path, progress: Progress = silent) -> Description:
    bundle = open_bundle(path)
    manifest = bundle.manifest
    if output.resolve().parent.is_relative_to(bundle.path):
        raise InputError(f"{output} is inside the bundle, which a later export could not replace; choose another path")
    with replacing(output, _is_ours, "a folder of `mdha lower`") as folder:
        graphs, integer_products = {}, False
        for name in manifest.graphs:
            progress(f"Lowering the {name} graph", 0, 0)
            graphs[name], rewrites = write_graph(bundle, name, runtime, folder)
            integer_products |= "integer products" in rewrites
        if manifest.preconditions:
            graphs[PRECONDITIONS] = write_preconditions(bundle, manifest.preconditions, folder)
        progress("Computing the samples", 0, 0)
        samples = write_samples(bundle, graphs, folder, integer_products)
        for name in filter(bundle.file, _TEXT_FILES):
            (folder / name).write_bytes(bundle.read(name))
        if commands := [graph.trtexec for graph in graphs.values() if graph.trtexec]:
            (folder / "build.sh").write_text("\n".join(["set -e", 'cd "$(dirname "$0")"', *commands, ""]), "utf-8")
        description = Description(
            **{name: getattr(manifest, name) for name in _FROM_MANIFEST},
            runtime=runtime,
            fingerprint=bundle.fingerprint,
            generation=json.loads(bundle.read("generation.json")) if bundle.file("generation.json") else {},
            session_options=STOCK_SETTINGS if runtime == "onnxruntime" else {},
            graphs=graphs,
            samples=samples,
            files={name: file_hash(folder / name) for name in _files_in(folder)},
        )
        (folder / DESCRIPTION).write_text(description.model_dump_json(indent=1), "utf-8")
    return description


def _files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir())


def _is_ours(folder: Path) -> bool:
    """With nothing of the user's in it, such as an engine."""
    try:
        fields = read_json(folder / DESCRIPTION)
    except InputError:
        return False
    if fields.get("format") != "mdha lower" or not isinstance(fields.get("files"), dict):
        return False
    return set(_files_in(folder)) <= {DESCRIPTION, ".DS_Store", *fields["files"]}
