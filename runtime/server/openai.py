"""The OpenAI routes. Parsing, tokenising and rendering run on other threads, as they may take long."""

import asyncio
import base64
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import to_json

from mdha.errors import InputError

from ..engine.request import Update
from ..engine.sampler import NonFiniteError
from ..engine.settings import SamplingParams
from ..inputs.texts import padded
from ..state.prefix_cache import cache_scope
from .batching import Arrays, BatchWorker
from .bodies import parse
from .choices import Choice, usage
from .guard import Exchange
from .registry import Registry
from .schemas import ChatBody, CompletionBody, EmbeddingBody, Generation
from .settings import ApiError
from .workers import MOST_LOGPROBS, DecodeWorker

_MOST_INPUTS, _MOST_TOKENS = 2048, 300_000  # OpenAI's limits for embeddings
_MOST_CHARACTERS = 2_000_000
_COMPLETION_TOKENS = 16  # OpenAI's default


class Prepared(NamedTuple):
    body: Generation
    worker: DecodeWorker
    settings: SamplingParams
    scope: bytes
    ids: list[list[int]]
    prompts: list[Any]
    """As they were given."""
    message_ends: Sequence[int] = ()
    answers: Sequence[range] | None = None


def openai_routes(registry: Registry) -> APIRouter:
    router = APIRouter()

    def card(name: str) -> dict[str, Any]:
        bundle = registry.bundle(name)
        return {
            "id": name,
            "object": "model",
            "created": registry.created,
            "owned_by": "mdha",
            "max_model_len": bundle.manifest.limits.max_length,
            "fingerprint": bundle.fingerprint,
            "label": bundle.manifest.label,
        }

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card(name) for name in registry.bundles]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(card(name))

    def prepare_completion(raw: bytes) -> Prepared:
        body = parse(CompletionBody, raw)
        worker = registry.worker(body.model, DecodeWorker)
        settings = body.sampling(worker.engine.defaults, _COMPLETION_TOKENS, body.logprobs, body.echo)
        prompts = _prompts(body.prompt, _MOST_INPUTS, settings.n)
        ids = _within_limit(map(worker.engine.prompt_ids, prompts), settings.n if body.echo else 1)
        echoed = sum(map(len, ids)) * settings.n * body.echo
        if len(ids) * settings.n > 1 and echoed * (1 + (body.logprobs or 0)) > MOST_LOGPROBS:
            raise _too_much(MOST_LOGPROBS, "echoed log-probabilities, alternatives included")
        return Prepared(body, worker, settings, cache_scope(vars(body)), ids, prompts)

    def prepare_chat(raw: bytes) -> Prepared:
        body = parse(ChatBody, raw)
        worker = registry.worker(body.model, DecodeWorker)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        most = worker.engine.pool.max_length
        settings = body.sampling(worker.engine.defaults, most, (body.top_logprobs or 0) if body.logprobs else None)
        chat = worker.chat.encode([x.model_dump(include={"role", "content", "name"}) for x in body.messages])
        return Prepared(
            body, worker, settings, cache_scope(vars(body)), [chat.ids], [None], chat.message_ends, chat.answers
        )

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _generate(request.scope["mdha"], await asyncio.to_thread(prepare_completion, await request.body()))

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _generate(request.scope["mdha"], await asyncio.to_thread(prepare_chat, await request.body()))

    def prepare_embedding(raw: bytes) -> tuple[EmbeddingBody, BatchWorker, list[list[int]]]:
        body = parse(EmbeddingBody, raw)
        worker = registry.worker(body.model, BatchWorker)
        if worker.engine.manifest.kind != "encoder" or worker.engine.manifest.classifies:
            raise InputError(f"{body.model} gives no embeddings; use /v2/models/NAME/infer")
        width = worker.engine.manifest.graphs["model"].outputs[0].shape[-1]
        if body.dimensions not in (None, width):
            message = f"{body.model} gives {width} dimensions, and was not trained to give others"
            raise ApiError(400, message, "unsupported_parameter", "dimensions")
        return body, worker, _within_limit(map(worker.engine.vocabulary.ids, _prompts(body.input, _MOST_INPUTS)))

    @router.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body, worker, rows = await asyncio.to_thread(prepare_embedding, await request.body())
        tokens, head = sum(map(len, rows)), worker.engine.manifest.head
        request.scope["mdha"].facts.update(model=worker.name, prompt_tokens=tokens)
        assert head is not None
        vectors = await worker.run([padded([ids]) for ids in rows], partial(_pooled, pooling=head.pooling))
        return await asyncio.to_thread(_embedded, body, vectors, tokens, worker.fingerprint)

    return router


def _too_much(limit: int, what: str) -> ApiError:
    return ApiError(400, f"a request takes at most {limit} {what}; send several", "too_many_inputs")


def _prompts(given: Any, most: int, n: int = 1) -> list[Any]:
    """Text, ids, or a list of either. Each counts `n` times."""
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) * n > most:
        raise _too_much(most, "inputs")
    if len(prompts) > 1 and sum(len(prompt) for prompt in prompts if isinstance(prompt, str)) > _MOST_CHARACTERS:
        raise _too_much(_MOST_CHARACTERS, "characters")
    return prompts


def _within_limit(prompts: Iterable[list[int]], copies: int = 1) -> list[list[int]]:
    """Stops tokenising as soon as there is too much. The bundle alone limits a single prompt."""
    taken, tokens = list[list[int]](), 0
    for prompt in prompts:
        tokens += len(prompt) * copies
        if (taken or copies > 1) and tokens > _MOST_TOKENS:
            raise _too_much(_MOST_TOKENS, "tokens")
        taken.append(prompt)
    return taken


def _embedded(body: EmbeddingBody, vectors: list[np.ndarray], tokens: int, fingerprint: str) -> Response:
    encode: Any = np.ndarray.tolist if body.encoding_format == "float" else lambda x: base64.b64encode(x).decode()
    if not all(np.isfinite(vector).all() for vector in vectors):
        raise NonFiniteError("the model's result is not finite; run `mdha verify`, or use a wider precision")
    data = [{"object": "embedding", "index": i, "embedding": encode(x)} for i, x in enumerate(vectors)]
    counts = {"prompt_tokens": tokens, "total_tokens": tokens}
    answer = {"object": "list", "model": body.model, "system_fingerprint": fingerprint, "data": data, "usage": counts}
    return Response(to_json(answer), media_type="application/json")


def _pooled(result: Arrays, pooling: str) -> np.ndarray:
    if "embedding" in result:
        return np.ascontiguousarray(result["embedding"][0], "<f4")
    hidden = result["hidden"][0]
    return np.ascontiguousarray(hidden[0] if pooling == "first" else hidden.mean(0), "<f4")


async def _generate(exchange: Exchange, prepared: Prepared) -> Response:
    body, worker, chat = prepared.body, prepared.worker, isinstance(prepared.body, ChatBody)
    requests, choices = await worker.requests(prepared.ids, prepared.settings, prepared.scope), []
    for index, request in enumerate(requests):
        request.message_ends, request.answers = prepared.message_ends, prepared.answers
        choices.append(Choice(index, request, worker.spelling, chat, prepared.prompts[index // prepared.settings.n]))
    head = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "text_completion" if not chat else "chat.completion.chunk" if body.stream else "chat.completion",
        "created": int(time.time()),
        "model": worker.name,
        "system_fingerprint": worker.fingerprint,
    }
    exchange.cleanup.callback(lambda: exchange.facts.update(id=head["id"], model=worker.name, usage=usage(requests)))
    updates = worker.submit(requests, exchange.cleanup)

    async def events() -> AsyncIterator[str]:
        chunk = head | ({"usage": None} if body.stream_options.include_usage else {})

        def event(choice: dict[str, Any]) -> str:
            return f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n"

        for choice in choices if chat and len(choices) > 1 else ():
            yield event(choice.opening())
        async for index, update in updates:
            render = partial(choices[index].render, [update], True)
            yield event(await asyncio.to_thread(render) if choices[index].echoes else render())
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
        rendered = (choice.render(all_of_it, False) for choice, all_of_it in zip(choices, received, strict=True))
        return Response(to_json(head | {"choices": rendered, "usage": usage(requests)}), media_type="application/json")

    return await asyncio.to_thread(whole)
