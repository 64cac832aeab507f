"""Checking a mixture of experts, where the least rounding can send a token to another expert.

That token's results then differ by much, and nothing is wrong. So the worst errors are taken on the source model's
routes, which a copy of the graph takes as inputs. The graph as it stands is judged by its means and its medians.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..bundle.files import Bundle, Draft
from ..bundle.manifest import Manifest
from ..graph.editing import tidy, values_of
from .cases import Case

PREFIX = "routes:"
"""Of the source's recorded routes, and of the inputs that take them."""


def each_routing(bundle: Bundle) -> Iterator[Bundle]:
    """The bundle itself comes last."""
    if bundle.manifest.routes:
        yield _on_given_routes(bundle)
    yield bundle


def takes_routes(manifest: Manifest) -> bool:
    return bool(manifest.routes) and manifest.graphs["model"].inputs[-1].name.startswith(PREFIX)


def routes_of(case: Case, row: int, start: int, count: int) -> dict[str, np.ndarray]:
    """For so many tokens from `start`."""
    first, arrays = sum(len(x.tokens) - 1 for x in case.rows[:row]) + start, case.expected["source"].arrays
    return {name: x[first : first + count].astype(np.int64) for name, x in arrays.items() if name.startswith(PREFIX)}


def _on_given_routes(bundle: Bundle) -> Draft:
    manifest, models = bundle.manifest, {name: bundle.read_graph(name) for name in bundle.manifest.graphs}
    model, values = models["model"], values_of(models["model"])
    specs = [spec.model_copy(update={"name": PREFIX + spec.name}) for spec in manifest.routes]
    for route, spec in zip(manifest.routes, specs, strict=True):
        given = ir.val(spec.name, ir.DataType.INT64, spec.shape)
        model.graph.inputs.append(given)
        if (own := values.get(route.name)) is not None:
            op = ir.node("Identity", [given], outputs=[ir.val(route.name, ir.DataType.INT64, spec.shape)])
            model.graph.insert_before(model.graph[0], op)
            own.name = f"{route.name}/own"  # Composite ops know their inputs by name.
            own.replace_all_uses_with(op.outputs[0])
    tidy(model)
    step = manifest.graphs["model"].model_copy(update={"inputs": [*manifest.graphs["model"].inputs, *specs]})
    return Draft(bundle.path, manifest.model_copy(update={"graphs": manifest.graphs | {"model": step}}), None, models)
