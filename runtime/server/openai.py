"""The OpenAI routes. Parsing, tokenising and rendering run on other threads, as they may take long."""

import asyncio
import base64
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from mdha.errors import InputError

from ..engine.request import Request as Generating
from ..engine.request import Update
from ..text.chat_template import render_chat
from .choices import Choice, usage
from .guard import Exchange
from .registry import Registry
from .schemas import ChatBody, CompletionBody, EmbeddingBody, Generation, parse, prompts_of
from .workers import Arrays, BatchWorker, DecodeWorker

_MOST_INPUTS = 2048
_COMPLETION_TOKENS = 16  # OpenAI's default
Prepared = tuple[Generation, DecodeWorker, list[Generating]]


def openai_routes(registry: Registry) -> APIRouter:
    router = APIRouter()

    def card(name: str) -> dict[str, Any]:
        limit = registry.bundle(name).manifest.limits.max_length
        return {
            "id": name,
            "object": "model",
            "created": registry.created,
            "owned_by": "mdha",
            "max_model_len": limit,
        }

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card(name) for name in registry.bundles]})

    @router.get("/v1/models/{name}")
    async def model(name: str) -> Response:
        return JSONResponse(card(name))

    def prepare_completion(raw: bytes) -> Prepared:
        body = parse(CompletionBody, raw)
        worker = registry.worker(body.model, DecodeWorker)
        settings = body.sampling(_COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens, body.logprobs)
        return (
            body,
            worker,
            [worker.model._request(x, settings) for x in prompts_of(body.prompt, _MOST_INPUTS)],
        )

    def prepare_chat(raw: bytes) -> Prepared:
        body = parse(ChatBody, raw)
        worker = registry.worker(body.model, DecodeWorker)
        if body.top_logprobs is not None and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        limits = (body.max_completion_tokens, body.max_tokens, worker.model._manifest.limits.max_length)
        most = next(limit for limit in limits if limit is not None)
        settings = body.sampling(most, (body.top_logprobs or 0) if body.logprobs else None)
        prompt = render_chat(worker.chat, [x.model_dump(include={"role", "content", "name"}) for x in body.messages])
        return body, worker, [worker.model._request(prompt, settings, add_special_tokens=False)]

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _generate(
            request.scope["mdha"], *await asyncio.to_thread(prepare_completion, await request.body())
        )

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _generate(request.scope["mdha"], *await asyncio.to_thread(prepare_chat, await request.body()))

    def prepare_embedding(raw: bytes) -> tuple[EmbeddingBody, BatchWorker, list[list[int]]]:
        body = parse(EmbeddingBody, raw)
        worker = registry.worker(body.model, BatchWorker)
        if worker.model._manifest.kind != "encoder" or worker.model._manifest.classifies:
            raise InputError(f"{body.model} gives no embeddings; use /v2/models/NAME/infer")
        return body, worker, [worker.model._vocabulary.ids(x) for x in prompts_of(body.input, _MOST_INPUTS)]

    @router.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body, worker, rows = await asyncio.to_thread(prepare_embedding, await request.body())
        tokens, size = sum(map(len, rows)), worker.model._manifest.limits.max_batch
        request.scope["mdha"].facts.update(model=worker.name, prompt_tokens=tokens)
        vectors, head = [], worker.model._manifest.head
        assert head is not None
        for start in range(0, len(rows), size):  # A batch at a time, so that other requests get their turn.
            results = await worker.run([_one_row(ids) for ids in rows[start : start + size]])
            vectors += [_pooled(result, head.pooling) for result in results]
        return await asyncio.to_thread(_embedded, body, vectors, tokens)

    return router


def _embedded(body: EmbeddingBody, vectors: list[np.ndarray], tokens: int) -> Response:
    encode: Any = np.ndarray.tolist if body.encoding_format == "float" else lambda x: base64.b64encode(x).decode()
    data = [{"object": "embedding", "index": i, "embedding": encode(x)} for i, x in enumerate(vectors)]
    counts = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse({"object": "list", "model": body.model, "data": data, "usage": counts})


def _one_row(ids: list[int]) -> Arrays:
    return {"tokens": np.array([ids], np.int64), "padding_mask": np.zeros((1, len(ids)), bool)}


def _pooled(result: Arrays, pooling: str) -> np.ndarray:
    if "embedding" in result:
        return np.ascontiguousarray(result["embedding"][0], "<f4")
    hidden = result["hidden"][0]
    return np.ascontiguousarray(hidden[0] if pooling == "first" else hidden.mean(0), "<f4")


async def _generate(exchange: Exchange, body: Generation, worker: DecodeWorker, requests: list[Generating]) -> Response:
    chat = isinstance(body, ChatBody)
    head = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "text_completion" if not chat else "chat.completion.chunk" if body.stream else "chat.completion",
        "created": int(time.time()),
        "model": worker.name,
    }
    exchange.cleanup.callback(lambda: exchange.facts.update(id=head["id"], model=worker.name, usage=usage(requests)))
    updates = worker.submit(requests, exchange.cleanup)
    choices = [Choice(index, request, worker.model._tokenizer, chat) for index, request in enumerate(requests)]

    async def events() -> AsyncIterator[str]:
        async for index, update in updates:
            yield f"data: {json.dumps(head | {'choices': [choices[index].render([update], True)]})}\n\n"
            await asyncio.sleep(0)  # A backlog must not keep the event loop to itself.
        if body.stream_options.include_usage:
            yield f"data: {json.dumps(head | {'choices': [], 'usage': usage(requests)})}\n\n"
        yield "data: [DONE]\n\n"

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream", headers={"cache-control": "no-cache"})
    received: list[list[Update]] = [[] for _ in requests]
    async for index, update in updates:
        received[index].append(update)

    def whole() -> Response:
        rendered = [choice.render(all_of_it, False) for choice, all_of_it in zip(choices, received, strict=True)]
        return JSONResponse(head | {"choices": rendered, "usage": usage(requests)})

    return await asyncio.to_thread(whole)
