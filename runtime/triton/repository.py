"""Writing bundles into a Triton model repository.

NAME/config.pbtxt   the signature, and the settings as parameters
NAME/1/model.py     one import
NAME/1/bundle/      a copy of the bundle, with its engines
"""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from mdha._folders import check_replaceable, replacing
from mdha.errors import InputError

from ..backends.tensorrt.copies import copy_engines
from ..bundle.files import MANIFEST, Bundle, digest, is_bundle, open_bundle
from ..server.registry import by_name, open_servable
from ..server.settings import Settings
from .signature import Tensor, max_batch_size, signature

PARAMETERS = (
    *("backend", "device", "threads", "max_queue", "request_timeout"),
    *("state_mib", "prefix_cache_mib", "speculate", "kv_dtype"),
)
"""The settings that config.pbtxt may hold."""
BUNDLE = "bundle"
_CONFIG, _VERSION = "config.pbtxt", "1"
_MODEL = "from mdha.runtime.triton.backend import TritonPythonModel  # noqa: F401\n"
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # Triton 2.51 passes a model's path through a shell, unquoted.
_WHAT = "an unedited model of `mdha triton`"


def write_repository(settings: Settings, repository: Path) -> list[Path]:
    """Each model's folder is replaced whole, and the repository's other models are left alone."""
    bundles = {name: open_servable(path) for name, path in by_name(settings.bundles).items()}
    for name, bundle in bundles.items():
        if repository.resolve().is_relative_to(bundle.path):
            raise InputError(f"{repository} is inside the bundle {bundle.path}; choose another path")
        if not _NAME.fullmatch(name):
            raise InputError(
                f"Triton takes no model name like {name!r}; give one of letters, digits, _, - and ., as NAME=BUNDLE"
            )
        check_replaceable(repository / name, _is_ours, _WHAT)
    for name, bundle in bundles.items():
        with replacing(repository / name, _is_ours, _WHAT) as folder:
            (folder / _VERSION / BUNDLE).mkdir(parents=True)
            (folder / _VERSION / "model.py").write_text(_MODEL, "utf-8")
            (folder / _CONFIG).write_text(_signed("\n".join(_config(bundle, settings)) + "\n"), "utf-8")
            for file in (MANIFEST, *bundle.manifest.files):
                shutil.copyfile(bundle.path / file, folder / _VERSION / BUNDLE / file)
            copy = open_bundle(folder / _VERSION / BUNDLE)
            if left := copy_engines(bundle.path, copy):
                raise InputError(f"in {bundle.path}, {left[0]}; run `mdha build` again, or delete it")
            copy_engines(repository / name / _VERSION / BUNDLE, copy)
    return [repository / name for name in bundles]


def _config(bundle: Bundle, settings: Settings) -> Iterator[str]:
    manifest = bundle.manifest
    (inputs, outputs), rows = signature(manifest), max_batch_size(manifest)
    yield 'backend: "python"'
    yield f"max_batch_size: {rows}"
    if manifest.generates:
        yield "model_transaction_policy { decoupled: true }"
    if rows:
        yield "dynamic_batching {}"
    yield "instance_group { count: 1 kind: KIND_MODEL }"
    for tensor in inputs:
        ragged = rows > 0 and -1 in tensor.dims
        flags = " optional: true" * tensor.optional + " allow_ragged_batch: true" * ragged
        yield f"input {{ {_fields(tensor)}{flags} }}"
    for tensor in outputs:
        yield f"output {{ {_fields(tensor)} }}"
    for key in PARAMETERS:
        if (value := getattr(settings, key)) is not None:
            yield f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def _fields(tensor: Tensor) -> str:
    name = json.dumps(tensor.name, ensure_ascii=False)
    return f"name: {name} data_type: TYPE_{tensor.datatype} dims: {list(tensor.dims)}"


def _signed(config: str) -> str:
    return f"# Written by `mdha triton`, which will not replace it once it is edited ({digest(config)[:8]}).\n{config}"


def _is_ours(folder: Path) -> bool:
    version = folder / _VERSION
    try:
        config, model = (file.read_text("utf-8") for file in (folder / _CONFIG, version / "model.py"))
    except (OSError, ValueError):
        return False
    others = {*folder.iterdir(), *version.iterdir()} - {folder / _CONFIG, version, version / BUNDLE}
    return (
        (config, model) == (_signed(config.partition("\n")[2]), _MODEL)
        and {entry.name for entry in others} <= {"model.py", "__pycache__", ".DS_Store"}
        and is_bundle(version / BUNDLE)
    )
