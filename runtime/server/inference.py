"""The Open Inference Protocol over HTTP, with Triton's binary tensors, for stateless models."""

import asyncio
import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NoReturn

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BeforeValidator, ConfigDict, Field
from pydantic_core import to_json

from mdha import __version__
from mdha.errors import InputError

from ..bundle.manifest import TensorSpec
from ..inputs.arrays import raw_elements
from .batching import Arrays, BatchWorker
from .bodies import Body, numbers, parse, without_tensors
from .registry import Registry, wrong_kind
from .settings import ApiError

_HEADER = "Inference-Header-Content-Length"
_TYPES = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_MOST_TENSORS, _CHUNK_VALUES = 256, 2**15
Size = Annotated[int, Field(ge=0, le=2**40)]


def _refuse(value: Any) -> NoReturn:
    raise ValueError("this server does not support it")


_Refused = Annotated[None, BeforeValidator(_refuse)]


class _Parameters(Body):
    """The protocol lets a client send any. Only those of Triton's extensions that change an answer are refused."""

    model_config = ConfigDict(extra="ignore")
    neutral: ClassVar = {"classification": [0], "sequence_id": [0, ""]}
    classification: _Refused = None
    sequence_id: _Refused = None
    shared_memory_region: _Refused = None
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: Annotated[int, Field(ge=0, lt=2**64, strict=False)] = 0
    """In microseconds, as in Triton."""


class _Output(Body):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(_Output):
    shape: Annotated[list[Size], Field(max_length=16, fail_fast=True)]
    datatype: str
    data: Any = None


class _Inference(Body):
    ignored: ClassVar = {"model_name", "model_version"}  # The URL decides, as in KServe's own server.
    id: str | None = None
    inputs: Annotated[list[_Input], Field(max_length=_MOST_TENSORS, fail_fast=True)]
    outputs: Annotated[list[_Output], Field(max_length=_MOST_TENSORS, fail_fast=True)] = []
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
        if (manifest := registry.bundle(name).manifest).generates:
            raise wrong_kind(name, manifest)
        graph = manifest.graphs["model"]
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
        name = named(request)
        registry.require_ready()
        registry.require_alive(name)
        return JSONResponse({"name": name, "ready": True})

    async def infer(request: Request) -> Response:
        worker = registry.worker(named(request), BatchWorker)
        request.scope["mdha"].facts["model"] = worker.name
        body, arrays = await asyncio.to_thread(_read, await request.body(), request.headers.get(_HEADER), worker)
        try:
            (results,) = await asyncio.wait_for(worker.run([arrays]), body.parameters.timeout / 1e6 or None)
        except TimeoutError:
            raise ApiError(503, "the request took longer than its own timeout", "timeout") from None
        return await asyncio.to_thread(_written, body, results, worker)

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
    head, texts = without_tensors(raw[:offset], _MOST_TENSORS)
    body, arrays, manifest = parse(_Inference, head), dict[str, Any](), worker.engine.manifest
    for tensor in body.inputs:
        size = tensor.parameters.binary_data_size
        if tensor.name in manifest.raw_inputs and tensor.datatype == "BYTES" and tensor.name not in arrays:
            binary = None if size is None else raw[offset : offset + size]
            arrays[tensor.name] = _elements(tensor, binary, manifest.limits.max_batch)
            offset += size or 0
            continue
        if tensor.datatype not in _TYPES or tensor.name in arrays:
            types = f"{', '.join(_TYPES)}, or BYTES for an encoder's 'text' and a vision model's 'image'"
            raise InputError(f"{tensor.name!r:.80} must come once, with a datatype of {types}")
        dtype = _TYPES[tensor.datatype]
        try:
            if size is None:
                (index,) = tensor.data
                flat = numbers(texts[index], dtype)
            else:
                flat, offset = np.frombuffer(raw[offset : offset + size], dtype), offset + size
                flat = flat.view(np.uint8) != 0 if dtype.kind == "b" else flat
            arrays[tensor.name] = flat.reshape(tensor.shape)
        except (ValueError, TypeError, IndexError):
            wanted = f"{math.prod(tensor.shape)} {tensor.datatype} values"
            raise InputError(f"{tensor.name!r:.80} must hold {wanted} for its shape {tensor.shape}") from None
    if offset != len(raw):
        raise InputError("the inputs' binary_data_size do not add up to the bytes after the JSON")
    known = [spec.name for spec in manifest.graphs["model"].outputs]
    if unknown := [output.name for output in body.outputs if output.name not in known]:
        raise InputError(f"there is no output {unknown[0]!r:.80}; this model gives {', '.join(known)}")
    return body, worker.engine.inputs(arrays)


def _elements(tensor: _Input, binary: bytes | None, most: int) -> list[Any]:
    """Texts or images. As binary data, each follows its length, of four bytes."""
    name, count = tensor.name, math.prod(tensor.shape)
    if tensor.shape not in ([count], [count, 1]) or count > most:
        raise InputError(f"{name} must have the shape [n] or [n, 1], with n up to {most}, not {tensor.shape}")
    found, end = list[Any](), 0
    if binary is not None:
        for _ in range(count):
            start = end + 4
            end = start + int.from_bytes(binary[end:start], "little")
            found.append(binary[start:end])
    elif isinstance(tensor.data, list):
        found = [x[0] if isinstance(x, list) and len(x) == 1 else x for x in tensor.data]
    if len(found) != count or end != len(binary or b""):
        raise InputError(f"{name} must hold {count} strings for its shape {tensor.shape}")
    return raw_elements(name, found)


def _written(body: _Inference, results: Arrays, worker: BatchWorker) -> Response:
    wanted = {x.name: x.parameters.binary_data for x in body.outputs} or dict.fromkeys(results)
    binary = [
        name for name, asked in wanted.items() if (body.parameters.binary_data_output if asked is None else asked)
    ]
    for name in wanted.keys() - binary:
        if np.isinf(results[name]).any():
            raise InputError(f"{name} holds infinity, which JSON cannot; ask for it as binary data")

    def pieces() -> Iterator[bytes]:
        identity = {} if body.id is None else {"id": body.id}
        model = {"model_name": worker.name, "model_version": "1"}
        release = {"parameters": {"system_fingerprint": worker.fingerprint}}
        yield to_json(model | identity | release)[:-1] + b',"outputs":['
        for index, name in enumerate(wanted):
            array, comma = results[name], b"," if index else b""
            entry = {"name": name, "datatype": _NAMES[array.dtype], "shape": array.shape}
            if name in binary:
                yield comma + to_json(entry | {"parameters": {"binary_data_size": array.nbytes}})
                continue
            yield comma + to_json(entry)[:-1] + b',"data":['
            for start in range(0, array.size, _CHUNK_VALUES):
                yield (b"," if start else b"") + to_json(array.flat[start : start + _CHUNK_VALUES].tolist())[1:-1]
            yield b"]}"
        yield b"]}"

    if binary:
        head = b"".join(pieces())
        whole = b"".join([head, *(results[name].tobytes() for name in binary)])
        return Response(whole, media_type="application/octet-stream", headers={_HEADER: str(len(head))})
    if sum(results[name].size for name in wanted) <= 16 * _CHUNK_VALUES:
        return Response(b"".join(pieces()), media_type="application/json")
    return StreamingResponse(pieces(), media_type="application/json")  # As text it is five times the array.
