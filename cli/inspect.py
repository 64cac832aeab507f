"""`mdha inspect` and `mdha doctor`: what a bundle holds, and what this machine has."""

import json
from typing import Any

from .options import BundlePath, Json, app
from .terminal import printable


@app.command()
def inspect(bundle: BundlePath, as_json: Json = False) -> None:
    """Show a bundle's model, graph, limits and engines, and what was verified where."""
    from mdha.runtime.diagnostics.describe import describe_bundle

    _show(describe_bundle(bundle), as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Report this machine's driver, GPUs and libraries, and what to install."""
    from mdha.runtime.diagnostics.doctor import diagnose

    _show(diagnose(), as_json)


def _show(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    for name, value in facts.items():
        lines = [_inline(item) for item in value] if isinstance(value, list) else [_inline(value)]
        for index, line in enumerate(lines or ["none"]):
            print(f"{'' if index else name.replace('_', ' '):16}{printable(line)}")


def _inline(value: Any, nested: bool = False) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{key} {_inline(item, True)}" for key, item in value.items() if item not in (None, [], {}))
        return f"({text})" if nested else text or "none"
    if isinstance(value, list):
        return f"[{', '.join(_inline(item, True) for item in value[:8])}{', ...' * (len(value) > 8)}]"
    return f"{value:.3g}" if isinstance(value, float) else "none" if value is None else str(value)
