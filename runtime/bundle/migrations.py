"""Opening format 1. It is brought to today's format in memory, and no other module knows about it."""

from typing import Any

import onnx_ir as ir


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept its settings in the untyped `config`, and what a state tensor is in its name."""
    if fields.get("format_version") != 1:
        return fields
    config, kind = fields["config"], fields["kind"]

    def taken(*names: str) -> dict[str, Any]:
        return {name: config[name] for name in names if name in config}

    # Format 1 only sampled whether a module's rows affect each other, so its requests never share a run.
    added: dict[str, Any] = {"independent_rows": kind != "module"}
    if "vocab_size" in config:
        added["text"] = taken("vocab_size", "source_vocab_size", "eos_ids", "start_id")
    if kind in ("encoder", "vision"):
        added["head"] = {"output": "scores"} | taken("output", "pooling", "labels")
    if kind == "vision":
        sizes = {name: config[f"image_{name}"] for name in ("size", "mean", "std")}
        added["image"] = sizes | taken("channels", "resample")
    parts = [(spec, *spec["name"].split(".")) for spec in fields["state"]]
    return added | fields | {"state": [spec | {"layer": int(layer), "role": role} for spec, _, layer, role in parts]}


def migrate_graph(model: ir.Model, format_version: int) -> None:
    """Format 1's graphs are still today's."""
