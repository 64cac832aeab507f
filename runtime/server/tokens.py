"""/tokenize and /detokenize, in vLLM's form. They go past the model's length, so that a client can measure a text."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from mdha.errors import InputError

from ..engine.engine import Engine
from ..text.chat_prompt import ChatEncoder
from ..text.tokenizer import ContextLengthError, Vocabulary
from .bodies import parse
from .limits import MOST_TOKENS, too_much
from .registry import Registry
from .schemas import DetokenizeBody, TokenizeBody
from .workers import Worker


def token_routes(registry: Registry) -> APIRouter:
    router, known = APIRouter(), WeakKeyDictionary[Engine, tuple[Vocabulary, ChatEncoder]]()

    def opened(name: str | None) -> tuple[Engine, Vocabulary, ChatEncoder]:
        if name is None and len(registry.bundles) > 1:
            raise InputError("this server has several models; give a model")
        engine = registry.worker(name or next(iter(registry.bundles)), Worker).engine  # type: ignore[type-abstract]
        if engine.tokenizer is None:
            raise InputError("this bundle has no tokenizer")
        if engine not in known:
            size = max(engine.manifest.vocab_size, engine.tokenizer.get_vocab_size())
            vocabulary = Vocabulary(size, MOST_TOKENS, engine.tokenizer)
            known[engine] = vocabulary, ChatEncoder(engine.chat_settings, vocabulary)
        return engine, *known[engine]

    def tokenized(raw: bytes) -> dict[str, Any]:
        body = parse(TokenizeBody, raw)
        engine, vocabulary, chat = opened(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise InputError("give either prompt or messages")
        if body.messages and body.add_special_tokens:
            raise InputError("a chat has only its template's special tokens; leave add_special_tokens out")
        if body.messages is None and (body.tools or body.chat_template_kwargs or body.continue_final_message):
            raise InputError("tools, chat_template_kwargs and continue_final_message go with messages, not a prompt")
        if body.messages:
            ids = chat.encode(body.conversation(body.messages)).ids
        else:
            ids = vocabulary.encode(body.prompt or "", body.add_special_tokens is not False)
        if len(ids) > MOST_TOKENS:
            raise too_much(MOST_TOKENS, "tokens")
        names = list(map(engine.tokenizer.id_to_token, ids)) if engine.tokenizer and body.return_token_strs else None
        return {"count": len(ids), "max_model_len": engine.vocabulary.max_length, "tokens": ids, "token_strs": names}

    def detokenized(raw: bytes) -> dict[str, Any]:
        body = parse(DetokenizeBody, raw)
        _, vocabulary, _ = opened(body.model)
        assert vocabulary.tokenizer is not None
        ids = vocabulary.ids(body.tokens) if body.tokens else []
        return {"prompt": vocabulary.tokenizer.decode(ids, skip_special_tokens=False)}

    @router.post("/tokenize")
    @router.post("/detokenize")
    async def tokens(request: Request) -> Response:
        answer = detokenized if request.url.path.endswith("/detokenize") else tokenized
        try:
            return JSONResponse(await asyncio.to_thread(answer, await request.body()))
        except ContextLengthError:
            raise too_much(MOST_TOKENS, "tokens") from None

    return router
