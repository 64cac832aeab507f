"""OpenAI's routes that generate. Parsing, tokenising and rendering run on other threads, as they may take long."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import to_json

from mdha.errors import InputError

from ..engine.chat import next_turn
from ..engine.request import Request as Generating
from ..engine.request import Update
from ..engine.settings import SamplingParams
from ..state.prefix_cache import cache_scope
from ..text.replies import ReplyReader
from .bodies import parse
from .choices import Choice, usage
from .guard import Exchange
from .limits import prompts_of, too_much, within_limit
from .registry import Registry
from .schemas import ChatBody, CompletionBody, Generation
from .workers import MOST_LOGPROBS, DecodeWorker

_COMPLETION_TOKENS = 16  # OpenAI's default


class Prepared(NamedTuple):
    body: Generation
    worker: DecodeWorker
    settings: SamplingParams
    scope: bytes
    requests: Callable[[], list[Generating]]
    prompts: list[Any]
    """As they were given."""
    readers: Sequence[ReplyReader | None] = ()
    """One for each of a chat's choices."""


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
        prompts = prompts_of(body.prompt, settings.n)
        ids = within_limit(map(worker.engine.prompt_ids, prompts), settings.n if body.echo else 1)
        echoed = sum(map(len, ids)) * settings.n * body.echo
        if len(ids) * settings.n > 1 and echoed * (1 + (body.logprobs or 0)) > MOST_LOGPROBS:
            raise too_much(MOST_LOGPROBS, "echoed log-probabilities, alternatives included")
        return Prepared(
            body, worker, settings, cache_scope(vars(body)), partial(worker.engine.requests, ids, settings), prompts
        )

    def prepare_chat(raw: bytes) -> Prepared:
        body = parse(ChatBody, raw)
        worker = registry.worker(body.model, DecodeWorker)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        engine, logprobs = worker.engine, (body.top_logprobs or 0) if body.logprobs else None
        sampling = partial(body.sampling, engine.defaults, engine.pool.max_length, logprobs, False)
        turn = next_turn(engine, body.conversation(body.messages), sampling)
        readers = [turn.reader() for _ in range(turn.settings.n)]
        return Prepared(
            body, worker, turn.settings, cache_scope(vars(body)), partial(turn.requests, engine), [None], readers
        )

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _generate(request.scope["mdha"], await asyncio.to_thread(prepare_completion, await request.body()))

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _generate(request.scope["mdha"], await asyncio.to_thread(prepare_chat, await request.body()))

    return router


async def _generate(exchange: Exchange, prepared: Prepared) -> Response:
    body, worker, chat = prepared.body, prepared.worker, isinstance(prepared.body, ChatBody)
    requests = await worker.requests(prepared.requests, prepared.settings, prepared.scope)
    readers, parallel = prepared.readers or [None] * len(requests), getattr(body, "parallel_tool_calls", True)
    choices = [
        Choice(
            index, request, worker.spelling, readers[index], prepared.prompts[index // prepared.settings.n], parallel
        )
        for index, request in enumerate(requests)
    ]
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
