"""A bundle on disk: opening one with every file checked, and sealing a new one."""

import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from pydantic import ValidationError

from mdha._files import read_json
from mdha.errors import BundleError, InputError, invalid_fields

from ..graph.editing import read_graph, widen_halves
from ..graph.tables import dequantise_first
from .checked import CheckedFile, CheckedTensor
from .fingerprint import essence
from .manifest import FORMAT_VERSION, Manifest
from .migrations import migrate_divisions, migrate_graph, migrate_manifest

MANIFEST = "manifest.json"
ENGINE_FILE = re.compile(
    r"(rtx|tensorrt)(-(default|sm\d+|plugin))+(\.json|\.\w+\.[0-9a-f]{8}\.engine)|\.lock|\.partial-\w{8}|\.DS_Store"
)
"""What a build leaves in `engines/`. All else there is the user's."""
_REMEDY = "copy the bundle again, or export it again"


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    checked: dict[str, CheckedFile] | None = None
    """None while the export is still writing the folder, which nothing else knows of."""

    @property
    def graph_hash(self) -> str:
        """Changes with any node or weight."""
        return digest({name: sha for name, sha in self.manifest.files.items() if ".onnx" in name})

    @property
    def size(self) -> int:
        """In bytes, without its engines."""
        return sum(file.size for file in (self.checked or {}).values())

    @cached_property
    def fingerprint(self) -> str:
        """Changes with whatever determines the results. Ask while the model loads, as it reads the graphs."""
        return digest(essence(self.manifest, self.read))[:12]

    def read_graph(self, name: str) -> ir.Model:
        """A new copy, in today's format."""
        model = self.stored_graph(name)
        migrate_graph(model, self.manifest.format_version)
        if self.manifest.kind == "module" and self.manifest.format_version < 3:
            migrate_divisions(model)
        dequantise_first(model)
        if self.manifest.target == "cpu" and self.manifest.precision in ("int8", "int4"):
            widen_halves(model)
        return model

    def stored_graph(self, name: str) -> ir.Model:
        """A new copy, as it was written."""
        file = self.manifest.graphs[name].file
        if self.checked is None:
            return read_graph(self.path / file)
        model = ir.from_proto(onnx.load_model_from_string(self.read(file)))
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                value.const_value = CheckedTensor(tensor, self._listed(str(tensor.location)))
        return model

    def read(self, name: str) -> bytes:
        """The bytes that were hashed, or a `BundleError`. A model reads all that it needs while it loads."""
        return (self.path / name).read_bytes() if self.checked is None else self._listed(name).read_bytes()

    def file(self, name: str) -> CheckedFile | None:
        """An optional file. One that the manifest does not list is no part of the bundle."""
        return (self.checked or {}).get(name)

    def _listed(self, name: str) -> CheckedFile:
        if (file := self.file(name)) is None:
            raise BundleError(f"{self.path / MANIFEST} does not list {name}; {_REMEDY}")
        return file


@dataclass(frozen=True)
class Draft(Bundle):
    """One whose graphs are in memory. Its copies of them share their weights."""

    models: dict[str, ir.Model] = field(default_factory=dict)

    def stored_graph(self, name: str) -> ir.Model:
        return self.models[name].clone()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _checksum(fields: dict[str, Any]) -> str:
    # The files' hashes check themselves, so only their names are covered here.
    return digest(fields | {"files": sorted(fields.get("files", ()))})


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    folder = Path(path).resolve()
    if not (folder / MANIFEST).is_file():
        cause = f"has no {MANIFEST}, so it is not a bundle" if folder.exists() else "does not exist"
        raise BundleError(f"{path} {cause}; make a bundle with `mdha export`")
    return check_files(folder, _read_manifest(folder / MANIFEST))


def check_files(folder: Path, manifest: Manifest) -> Bundle:
    def check(name: str) -> CheckedFile:
        if Path(name).name != name or not (folder / name).is_file():
            raise BundleError(f"{folder / name} is missing; {_REMEDY}")
        try:
            file = CheckedFile.hashed(folder / name)
        except OSError as error:
            raise BundleError(f"cannot read {folder / name}: {error.strerror}") from None
        if file.sha256 != manifest.files[name]:
            raise BundleError(f"{folder / name} is truncated or altered (its SHA-256 differs); {_REMEDY}")
        return file

    with ThreadPoolExecutor() as pool:
        return Bundle(folder, manifest, dict(zip(manifest.files, pool.map(check, manifest.files), strict=True)))


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = read_json(path)
    except InputError as error:
        raise BundleError(f"{error}; {_REMEDY}") from None
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(
            f"{path.parent} has format version {version}, but this mdha reads up to {FORMAT_VERSION}; upgrade mdha"
        )
    checksum = fields.pop("checksum", None)
    if not isinstance(fields.get("files", {}), dict) or checksum != _checksum(fields):
        raise BundleError(f"{path} was altered (its checksum differs); {_REMEDY}")
    try:
        return Manifest.model_validate(migrate_manifest(fields))
    except ValidationError as error:
        raise BundleError(f"{path} is not a valid manifest ({invalid_fields(error)}); {_REMEDY}") from None


def seal(folder: Path, manifest: Manifest) -> Bundle:
    """Hashes the files in `folder` and writes its manifest."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != MANIFEST)
    checked = {file.name: CheckedFile.hashed(file) for file in files}
    manifest = manifest.model_copy(update={"files": {name: file.sha256 for name, file in checked.items()}})
    fields = manifest.model_dump(mode="json")
    (folder / MANIFEST).write_text(json.dumps(fields | {"checksum": _checksum(fields)}, indent=1), "utf-8")
    return Bundle(folder, manifest, checked)


def is_bundle(folder: Path) -> bool:
    """Whether `folder` is a bundle, damaged or not, with nothing of the user's in it."""
    try:
        fields = read_json(folder / MANIFEST)
    except InputError:
        return False
    if not {"format_version", "graphs", "checksum"} <= fields.keys():
        return False
    ours, engines = {MANIFEST, ".DS_Store", *fields.get("files", ())}, folder / "engines"
    if engines.is_dir() and not all(ENGINE_FILE.fullmatch(entry.name) for entry in engines.iterdir()):
        return False
    return all(entry == engines if entry.is_dir() else entry.name in ours for entry in folder.iterdir())
