"""The request bodies of the OpenAI routes. An option that is not listed here is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..engine.sampler import SamplingParams
from .bodies import Body

Alternatives = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(Body):
    ignored: ClassVar = {"include_obfuscation"}
    include_usage: bool = False


class Generation(Body):
    neutral: ClassVar = {
        **{name: [0] for name in ("frequency_penalty", "presence_penalty")},
        **{name: [1] for name in ("n", "best_of")},
        **{name: [[]] for name in ("tools", "functions")},
        **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
        "echo": [False],
        "suffix": [""],
        "logit_bias": [{}],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "response_format": [{"type": "text"}],
    }
    ignored: ClassVar = {
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }
    model: str
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | None = None
    stop: Any = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, max_tokens: int, logprobs: int | None) -> SamplingParams:
        options = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "seed", "stop")}
        return SamplingParams(max_tokens, logprobs=logprobs, **options)


class CompletionBody(Generation):
    prompt: Any
    logprobs: Alternatives | None = None


class TextPart(Body):
    ignored: ClassVar = {"prompt_cache_breakpoint"}
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(Body):
    neutral: ClassVar = {"tool_calls": [[]], "refusal": [""]}
    ignored: ClassVar = {"annotations", "parsed", "provider_specific_fields"}  # Clients add these to a reply.
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str | None = None


class ChatBody(Generation):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=4096, fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None


class EmbeddingBody(Body):
    ignored: ClassVar = {"user"}
    model: str
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
