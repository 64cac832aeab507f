"""The parts of a bundle that determine its results."""

import hashlib
from collections.abc import Callable
from typing import Any

import onnx

from .manifest import Manifest

_RECORDS = {"format_version", "source", "label", "config", "stages", "reference", "notes", "tolerances", "tools"}
_CHECKS = {"parity", "files", "independent_rows", "rounding"}


def essence(manifest: Manifest, read: Callable[[str], bytes]) -> dict[str, Any]:
    """Settings at their defaults are left out, so that a release that adds one changes no fingerprint."""
    files = {name: sha for name, sha in manifest.files.items() if not name.startswith("cases.")}
    files |= {spec.file: _graph_hash(read(spec.file)) for spec in manifest.graphs.values()}
    return manifest.model_dump(mode="json", exclude=_RECORDS | _CHECKS, exclude_defaults=True) | {"files": files}


def _graph_hash(data: bytes) -> str:
    model = onnx.load_model_from_string(data)
    _strip(model.graph)
    parts = (model.graph, *model.opset_import)
    return hashlib.sha256(b"".join(part.SerializeToString(deterministic=True) for part in parts)).hexdigest()


def _strip(graph: onnx.GraphProto) -> None:
    """Removes what tells of the exporting machine, such as the file and line behind each node."""
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for node in graph.node:
        node.ClearField("name")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip(attribute.g)
