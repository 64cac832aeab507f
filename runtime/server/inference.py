"""The Open Inference Protocol over HTTP, with Triton's binary tensors, for stateless models."""

import asyncio
import json
import math
from typing import Annotated, Any, ClassVar

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from mdha import __version__
from mdha.errors import InputError

from ..bundle.manifest import TensorSpec
from ..inputs.arrays import checked
from .registry import Registry
from .schemas import Body, parse
from .settings import ApiError
from .workers import Arrays, BatchWorker

_HEADER = "Inference-Header-Content-Length"
_TYPES = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
Size = Annotated[int, Field(ge=0, le=2**40)]


class _Parameters(Body):
    neutral: ClassVar = {"priority": [0], "classification": [0]}
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class _Output(Body):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(_Output):
    shape: Annotated[list[Size], Field(max_length=16)]
    datatype: str
    data: Any = None


class _Inference(Body):
    id: str | None = None
    inputs: Annotated[list[_Input], Field(max_length=256, fail_fast=True)]
    outputs: Annotated[list[_Output], Field(max_length=256, fail_fast=True)] = []
    parameters: _Parameters = _Parameters()


def inference_routes(registry: Registry) -> APIRouter:
    router = APIRouter()

    def named(request: Request) -> str:
        name = request.path_params["name"]
        registry.bundle(name)
        if request.path_params.get("version", "1") != "1":
            raise ApiError(404, f"{name} has only version 1", "model_not_found")
        return str(name)

    def tensors(name: str) -> dict[str, list[dict[str, Any]]]:
        graph = registry.bundle(name).manifest.graphs["model"]
        return {
            "inputs": [_described(x) for x in graph.inputs],
            "outputs": [_described(x) for x in graph.outputs],
        }

    async def metadata(request: Request) -> Response:
        name = named(request)
        return JSONResponse({"name": name, "versions": ["1"], "platform": "mdha"} | tensors(name))

    async def config(request: Request) -> Response:
        name = named(request)
        lists = {
            side[:-1]: [{"name": x["name"], "data_type": f"TYPE_{x['datatype']}", "dims": x["shape"]} for x in specs]
            for side, specs in tensors(name).items()
        }
        return JSONResponse({"name": name, "platform": "mdha", "max_batch_size": 0} | lists)

    async def ready(request: Request) -> Response:
        named(request)
        registry.require_ready()
        return Response()

    async def infer(request: Request) -> Response:
        worker = registry.worker(named(request), BatchWorker)
        request.scope["mdha"].facts["model"] = worker.name
        body, arrays = await asyncio.to_thread(_read, await request.body(), request.headers.get(_HEADER), worker)
        (results,) = await worker.run([arrays])
        return await asyncio.to_thread(_written, body, results, worker.name)

    for base in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        router.get(base)(metadata)
        router.get(f"{base}/config")(config)
        router.get(f"{base}/ready")(ready)
        router.post(f"{base}/infer")(infer)

    @router.get("/v2")
    async def server() -> Response:
        return JSONResponse({"name": "mdha", "version": __version__, "extensions": ["binary_tensor_data"]})

    return router


def _described(spec: TensorSpec) -> dict[str, Any]:
    shape = [-1 if isinstance(axis, str) else axis for axis in spec.shape]
    return {"name": spec.name, "datatype": _NAMES[np.dtype(spec.dtype)], "shape": shape}


def _read(raw: bytes, header: str | None, worker: BatchWorker) -> tuple[_Inference, Arrays]:
    if header is not None and not (header.isdecimal() and len(header) < 19 and int(header) <= len(raw)):
        raise InputError(f"{_HEADER} must be the number of JSON bytes at the start of the body")
    offset = len(raw) if header is None else int(header)
    body, arrays = parse(_Inference, raw[:offset]), {}
    for tensor in body.inputs:
        if tensor.datatype not in _TYPES or tensor.name in arrays:
            raise InputError(f"{tensor.name!r:.80} must come once, with a datatype of {', '.join(_TYPES)}")
        dtype, size = _TYPES[tensor.datatype], tensor.parameters.binary_data_size
        try:
            if size is None:
                flat = np.array(_numbers(tensor.data))
                flat = flat.astype(dtype, casting="same_kind") if dtype.kind == "f" else flat
            else:
                flat, offset = np.frombuffer(raw[offset : offset + size], dtype), offset + size
            arrays[tensor.name] = flat.reshape(tensor.shape)
        except (ValueError, TypeError):
            wanted = f"{math.prod(tensor.shape)} {tensor.datatype} values"
            raise InputError(f"{tensor.name!r:.80} must hold {wanted} for its shape {tensor.shape}") from None
    if offset != len(raw):
        raise InputError("the inputs' binary_data_size do not add up to the bytes after the JSON")
    manifest = worker.model._manifest
    known = [spec.name for spec in manifest.graphs["model"].outputs]
    if unknown := [output.name for output in body.outputs if output.name not in known]:
        raise InputError(f"there is no output {unknown[0]!r:.80}; this model gives {', '.join(known)}")
    return body, checked(manifest, arrays)


def _numbers(data: Any) -> list[Any]:
    """Flat, and checked before numpy sees it: among many values, one long string would take gigabytes."""
    while isinstance(data, list) and data and all(isinstance(item, list) for item in data):
        data = [value for item in data for value in item]
    if not isinstance(data, list) or not all(isinstance(value, int | float) for value in data):
        raise TypeError
    return data


def _written(body: _Inference, results: Arrays, model: str) -> Response:
    outputs, blobs = [], []
    for name, binary in ({x.name: x.parameters.binary_data for x in body.outputs} or dict.fromkeys(results)).items():
        array = results[name]
        entry: dict[str, Any] = {"name": name, "datatype": _NAMES[array.dtype], "shape": list(array.shape)}
        if body.parameters.binary_data_output if binary is None else binary:
            blobs.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        elif np.isinf(array).any():
            raise InputError(f"{name} holds infinity, which JSON cannot; ask for it as binary data")
        else:
            entry["data"] = array.ravel().tolist()
        outputs.append(entry)
    identity = {} if body.id is None else {"id": body.id}
    head = json.dumps({"model_name": model, "model_version": "1", "outputs": outputs} | identity).encode()
    if not blobs:
        return Response(head, media_type="application/json")
    return Response(b"".join([head, *blobs]), media_type="application/octet-stream", headers={_HEADER: str(len(head))})
