"""What `mdha inspect` shows."""

import math
import os
from collections import Counter
from typing import Any

from ..backends.footprint import footprint, sequence_bytes
from ..backends.tensorrt.records import EngineRecord, damage, read_records, staleness
from ..bundle.files import Bundle, open_bundle
from ..lowering.cpu.lower import missed_kernels
from ..parity.self_check import verdicts


def describe_bundle(path: str | os.PathLike[str]) -> dict[str, Any]:
    bundle = open_bundle(path)
    manifest, graphs, missed = bundle.manifest, [], []
    for name, spec in manifest.graphs.items():
        model = bundle.read_graph(name)
        graphs.append(
            {
                "file": spec.file,
                "opset": model.opset_imports[""],
                "inputs": {tensor.name: tensor.shape for tensor in spec.inputs},
                "outputs": {tensor.name: tensor.shape for tensor in spec.outputs},
                "operators": dict(Counter(node.op_type for node in model.graph).most_common()),
            }
        )
        missed += missed_kernels(model, manifest.state if name == "model" and manifest.generates else None)
    state = Counter((x.role, x.dtype, tuple(x.shape), x.update) for x in manifest.state)
    checked, records = verdicts(bundle), read_records(bundle)
    return {
        "kind": manifest.kind,
        "source": manifest.source,
        "label": manifest.label,
        "fingerprint": bundle.fingerprint,
        "reference": str(manifest.reference),
        "precision": manifest.precision,
        "format_version": manifest.format_version,
        "bytes": bundle.size,
        "config": manifest.config,
        "limits": manifest.limits.model_dump(),
        "tokenizer": bundle.file("tokenizer.json") is not None,
        "chat_template": bundle.file("chat.json") is not None,
        "graphs": graphs,
        "state": [
            {"name": name, "layers": count, "dtype": dtype, "shape": list(shape), "update": update}
            for (name, dtype, shape, update), count in state.items()
        ],
        "notes": [note for note in manifest.notes if note not in missed],
        "missed_kernels": missed,
        "engines": [_engine(record, bundle, checked) for record in records],
        "device_memory": [_device_memory(record, bundle) for record in records] or [_device_memory(None, bundle)],
        "verified": [
            {
                "backend": name,
                "where": f"{how} on the exporting machine's CPU",
                "worst": manifest.parity["worst"][name],
            }
            for name, how in manifest.parity["backends"].items()
        ]
        + [{"backend": x["backend"], "where": f"run here on {x['gpu']}", "verdict": x["verdict"]} for x in checked],
        "tools": manifest.tools,
    }


def _engine(record: EngineRecord, bundle: Bundle, checked: list[dict[str, Any]]) -> dict[str, Any]:
    problem = damage(record, bundle) or staleness(record, bundle)
    return record.model_dump(
        include={"name", "flavour", "version", "targets", "form", "self_check", "rewrites", "notes"}
    ) | {
        "up_to_date": not problem,
        "status": f"unusable: it {problem}; run `mdha build` again" if problem else _status(record.sha256, checked),
    }


def _device_memory(record: EngineRecord | None, bundle: Bundle) -> dict[str, Any]:
    """With `max_batch` sequences."""
    manifest = bundle.manifest
    state = sequence_bytes(manifest) * manifest.limits.max_batch
    needed = footprint(bundle, state, record.weight_bytes, record.scratch_bytes) if record else footprint(bundle, state)
    sizes = needed._asdict() | {"total": needed.total}
    return (
        {"engine": record.name if record else None}
        | {f"{name}_mib": size and math.ceil(size / 2**20) for name, size in sizes.items()}
        | {"sequences": manifest.limits.max_batch if manifest.state else None}
        | ({"note": "without scratch, which `mdha build` finds"} if needed.scratch is None else {})
    )


def _status(plans: dict[str, str], checked: list[dict[str, Any]]) -> str:
    runs = [verdict["passed"] for verdict in checked if verdict.get("plans") == str(plans)]
    return "built, not run here" if not runs else "passed here" if all(runs) else "failed here"
