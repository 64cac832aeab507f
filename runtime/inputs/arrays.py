"""Checking a stateless model's named inputs against its manifest, and reading them from files."""

import base64
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mdha.errors import InputError, brief

from ..bundle.manifest import Manifest, TensorSpec

MAX_ARCHIVE_BYTES = 2**31
_BASE64 = re.compile(rb"[A-Za-z0-9+/]*=*")


def checked(manifest: Manifest, given: Mapping[str, Any], graph_name: str = "model") -> dict[str, np.ndarray]:
    graph, given = manifest.graphs[graph_name], dict(given)
    names = [spec.name for spec in graph.inputs]
    optional = set(names) - {"tokens"} if manifest.kind == "encoder" else set()
    if given.keys() - set(names) or set(names) - optional - given.keys():
        raw = "text, or " if optional else "image, or " if manifest.image else ""
        raise InputError(
            f"this model takes {raw}{', '.join(names)}, but got {', '.join(map(str, given)) or 'nothing':.200}"
        )
    arrays: dict[str, np.ndarray] = {}
    sizes: dict[str, int] = {}
    for spec in graph.inputs:
        value = given[spec.name] if spec.name in given else np.zeros(arrays["tokens"].shape, spec.dtype)
        array = arrays[spec.name] = _converted(spec, value)
        fixed = zip(spec.shape, array.shape, strict=False)
        if array.ndim != len(spec.shape) or any(isinstance(axis, int) and axis != n for axis, n in fixed):
            wanted = ", ".join(map(str, spec.shape))
            raise InputError(f"{spec.name} must have shape [{wanted}], not {list(array.shape)}")
        for axis, size in zip(spec.shape, array.shape, strict=True):
            if isinstance(axis, str):
                least, most = graph.axes[axis]
                if not least <= size <= most:
                    raise InputError(
                        f"{spec.name} has {axis} {size}, but this bundle takes {least} to {most}; "
                        "change the input, or export with other limits"
                    )
                if sizes.setdefault(axis, size) != size:
                    raise InputError(f"{spec.name} has {axis} {size}, but another input has {sizes[axis]}")
    for spec in graph.inputs:
        if spec.below is not None:
            ids = arrays[spec.name][~arrays["padding_mask"]] if optional else arrays[spec.name]
            if (outside := ids[(ids < 0) | (ids >= spec.below)]).size:
                raise InputError(f"{spec.name} holds the id {outside[0]}; ids are 0 to {spec.below - 1}")
    return arrays


def _converted(spec: TensorSpec, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{spec.name} is not a rectangular array ({brief(error)})") from None
    wanted = np.dtype(spec.dtype)
    if array.size and array.dtype.kind not in {"f": "fiu", "b": "b"}.get(wanted.kind, "iub"):
        raise InputError(f"{spec.name} must be {wanted}, not {array.dtype}")
    converted = np.asarray(array, wanted, order="C")
    if wanted.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"{spec.name} holds values that do not fit {wanted}")
    return converted


def raw_elements(name: str, elements: Iterable[Any]) -> list[Any]:
    """What a client sent as `text`, `text_pair` or `image`. An image may be in base64, and is never a path."""
    found = list[Any]()
    for element in elements:
        try:
            if name != "image":
                found.append(element.decode() if isinstance(element, bytes) else element)
            elif isinstance(element, bytes) and not _BASE64.fullmatch(element):
                found.append(element)
            else:
                found.append(base64.b64decode(element, validate=True))
        except (ValueError, TypeError):
            wanted = "an image file's bytes, or those in base64" if name == "image" else "UTF-8"
            raise InputError(f"{name} {len(found)} is not {wanted}") from None
    return found


def read_inputs(path: Path, manifest: Manifest) -> dict[str, np.ndarray]:
    if manifest.generates:
        raise InputError("this bundle decodes with state; use `mdha generate`")
    if manifest.image is not None and not zipfile.is_zipfile(path):
        from .images import read_image

        return {"pixels": read_image(path, manifest.image)}
    return read_arrays(path)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The named arrays in an `.npz` file. Pickled objects are refused."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_ARCHIVE_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_ARCHIVE_BYTES >> 30} GiB")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as named arrays ({brief(error)}); write it with numpy.savez") from None
