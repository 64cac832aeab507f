"""OpenAI's /v1/embeddings, and /v1/rerank in Jina's form."""

import asyncio
import base64
import uuid
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from mdha.errors import InputError

from ..engine.sampler import NonFiniteError
from ..inputs.encoder_texts import Encoded
from .batching import Arrays, BatchWorker
from .bodies import parse
from .limits import MOST_CHARACTERS, prompts_of, too_much, within_limit
from .registry import Registry
from .schemas import EmbeddingBody, RerankBody
from .settings import ApiError

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def embedding_routes(registry: Registry) -> APIRouter:
    router = APIRouter()

    def prepare_embedding(raw: bytes) -> tuple[EmbeddingBody, BatchWorker, list[Encoded]]:
        body = parse(EmbeddingBody, raw)
        worker = registry.worker(body.model, BatchWorker)
        if worker.engine.manifest.kind != "encoder" or worker.engine.manifest.classifies:
            raise InputError(f"{body.model} gives no embeddings of texts; use /v2/models/NAME/infer")
        width, texts = worker.engine.manifest.graphs["model"].outputs[0].shape[-1], worker.engine.texts
        if body.dimensions not in (None, width):
            message = f"{body.model} gives {width} dimensions; leave dimensions out"
            raise ApiError(400, message, "unsupported_parameter", "dimensions")
        given = prompts_of(body.input)
        if any(isinstance(x, str) for x in given) or body.prompt_name is not None:
            return body, worker, within_limit(texts.read(given, prompt_name=body.prompt_name))
        return body, worker, within_limit(map(texts.of_ids, given))

    @router.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body, worker, rows = await asyncio.to_thread(prepare_embedding, await request.body())
        vectors, usage = await _run(request, worker, rows)
        return await asyncio.to_thread(_embedded, body, vectors, usage, worker.fingerprint)

    def prepare_rerank(raw: bytes) -> tuple[RerankBody, BatchWorker, list[str], list[Encoded]]:
        body = parse(RerankBody, raw)
        worker = registry.worker(body.model, BatchWorker)
        manifest, documents = worker.engine.manifest, [x.text for x in body.documents]
        if not manifest.text or (manifest.classifies and manifest.graphs["model"].outputs[0].shape[1:] != [1]):
            raise InputError(f"{body.model} gives neither one score for a pair of texts nor embeddings, so cannot rank")
        read, prompts = worker.engine.texts.read, manifest.text.prompts
        if manifest.classifies:
            if len(documents) > 1 and len(body.query) * len(documents) > MOST_CHARACTERS:
                raise too_much(MOST_CHARACTERS, "characters, with the query counted for each document")
            return body, worker, documents, within_limit(read(body.query, prompts_of(documents)))
        query, document = (
            max((x for x in names if x in prompts), key=lambda x: bool(prompts[x]), default=None)
            for names in (["query"], _DOCUMENT_PROMPTS)
        )
        rows = [*read(body.query, prompt_name=query), *within_limit(read(prompts_of(documents), prompt_name=document))]
        return body, worker, documents, rows

    @router.post("/v1/rerank")
    async def rerank(request: Request) -> Response:
        body, worker, documents, rows = await asyncio.to_thread(prepare_rerank, await request.body())
        vectors, usage = await _run(request, worker, rows)
        scores = _relevance(worker, np.array(vectors, np.float64))
        results = [
            {
                "index": i,
                "relevance_score": scores[i],
                **({"document": {"text": documents[i]}} if body.return_documents else {}),
            }
            for i in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
        ]
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": body.model, "system_fingerprint": worker.fingerprint}
        return Response(to_json(head | {"usage": usage, "results": results}), media_type="application/json")

    return router


async def _run(request: Request, worker: BatchWorker, rows: list[Encoded]) -> tuple[list[np.ndarray], dict[str, int]]:
    """A vector for each row, and the usage."""
    tokens, head = sum(map(len, rows)), worker.engine.manifest.head
    request.scope["mdha"].facts.update(model=worker.name, prompt_tokens=tokens)

    def pooled(result: Arrays) -> np.ndarray:
        ((name, (x,)),) = result.items()
        vector = x if name != "hidden" else x[0] if head and head.pooling == "first" else x.mean(0)
        if not np.isfinite(vector).all():
            raise NonFiniteError("the model's result is not finite; run `mdha verify`, or use a wider precision")
        return np.ascontiguousarray(vector, "<f4")

    order = np.argsort(list(map(len, rows)), kind="stable")  # So that a batch has like lengths.
    batches = await asyncio.to_thread(lambda: [worker.engine.texts.arrays([rows[at]]) for at in order])
    vectors = await worker.run(batches, pooled)
    return [vectors[at] for at in order.argsort()], {"prompt_tokens": tokens, "total_tokens": tokens}


def _relevance(worker: BatchWorker, vectors: np.ndarray) -> np.ndarray:
    """A cross-encoder's scores, or each document's cosine with the query."""
    manifest = worker.engine.manifest
    if manifest.head and manifest.classifies:
        return manifest.head.chances(vectors)[:, 0]
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return np.asarray(vectors[1:] @ vectors[0])


def _embedded(body: EmbeddingBody, vectors: list[np.ndarray], usage: dict[str, int], fingerprint: str) -> Response:
    encode: Any = np.ndarray.tolist if body.encoding_format == "float" else lambda x: base64.b64encode(x).decode()
    data = [{"object": "embedding", "index": i, "embedding": encode(x)} for i, x in enumerate(vectors)]
    answer = {"object": "list", "model": body.model, "system_fingerprint": fingerprint, "data": data, "usage": usage}
    return Response(to_json(answer), media_type="application/json")
