"""The inputs and outputs that a bundle has in Triton."""

import json
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from mdha.errors import InputError, brief

from ..bundle.manifest import Manifest, TensorSpec
from ..engine.settings import SamplingParams
from ..state.prefix_cache import SCOPE_OPTIONS

_SCALARS = {bool: "BOOL", int: "INT64", float: "FP64", str: "STRING"}
# A response has no place for several results, or for the prompt's. Only a model sets max_length.
_UNANSWERABLE = ("n", "echo", "max_length")


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    dims: tuple[int, ...] = (1,)
    optional: bool = False
    is_json: bool = False

    def value(self, array: np.ndarray) -> Any:
        """An option or a prompt, as Python takes it."""
        try:
            values = [x.decode() for x in array.flat] if self.datatype == "STRING" else array.ravel().tolist()
        except UnicodeDecodeError:
            raise InputError(f"{self.name} must be UTF-8") from None
        return self.parsed(values[0]) if self.dims == (1,) else values

    def parsed(self, value: Any) -> Any:
        try:
            return json.loads(value) if self.is_json and isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name} must be JSON in a string ({brief(error)})") from None


def _option(name: str, hint: Any) -> Tensor:
    kinds = [x for x in get_args(hint) if x is not NoneType] if get_origin(hint) in (Union, UnionType) else [hint]
    if len(kinds) == 1 and kinds[0] in _SCALARS:
        return Tensor(name, _SCALARS[kinds[0]], optional=True)
    if len(kinds) == 1 and get_origin(kinds[0]) in (tuple, list) and get_args(kinds[0])[0] in _SCALARS:
        return Tensor(name, _SCALARS[get_args(kinds[0])[0]], (-1,), optional=True)
    return Tensor(name, "STRING", optional=True, is_json=True)


def generation_inputs() -> dict[str, Tensor]:
    """The prompt, and each field of `SamplingParams`. One that no tensor can hold comes as JSON."""
    hints = get_type_hints(SamplingParams)
    options = [field.name for field in fields(SamplingParams) if field.name not in _UNANSWERABLE]
    inputs = [
        Tensor("text_input", "STRING", optional=True),
        Tensor("input_ids", "INT32", (-1,), optional=True),
        Tensor("stream", "BOOL", optional=True),
        *(_option(name, hints[name]) for name in options),
        *(Tensor(name, "STRING", optional=True) for name in SCOPE_OPTIONS),
    ]
    return {tensor.name: tensor for tensor in inputs}


GENERATION_OUTPUTS = [
    Tensor("text_output", "STRING"),
    Tensor("output_ids", "INT32", (-1,)),
    Tensor("finish_reason", "STRING"),
    Tensor("output_logprobs", "FP32", (-1,)),
    Tensor("top_logprobs", "STRING", (-1,)),
]


def max_batch_size(manifest: Manifest) -> int:
    """Triton's name for how many rows its dynamic batcher may gather. With 0 it passes requests on one by one."""
    graph = manifest.graphs["model"]
    shapes = [spec.shape for spec in graph.inputs + graph.outputs]
    rows = all(len(shape) > 1 and shape[0] == "batch" and shape.count("batch") == 1 for shape in shapes)
    return graph.axes["batch"][1] if rows and manifest.independent_rows and not manifest.generates else 0


def signature(manifest: Manifest) -> tuple[list[Tensor], list[Tensor]]:
    if manifest.generates:
        return list(generation_inputs().values()), GENERATION_OUTPUTS
    graph, batched = manifest.graphs["model"], max_batch_size(manifest) > 0

    def tensor(spec: TensorSpec) -> Tensor:
        """Triton leaves the batch axis out, and has no scalars."""
        dims = tuple(-1 if isinstance(axis, str) else axis for axis in spec.shape[batched:])
        optional = spec in graph.inputs and (
            bool(manifest.raw_inputs) or (manifest.kind == "encoder" and spec.name != "tokens")
        )
        return Tensor(spec.name, spec.dtype.upper().replace("FLOAT", "FP"), dims or (1,), optional)

    raw = [Tensor(name, "STRING", (1,) if batched else (-1,), optional=True) for name in manifest.raw_inputs]
    return [*map(tensor, graph.inputs), *raw], list(map(tensor, graph.outputs))
