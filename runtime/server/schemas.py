"""The request bodies of the OpenAI routes. An option that is not listed here is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mdha.errors import InputError

from ..engine.sampler import Options, SamplingParams
from .bodies import Body

Alternatives = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(Body):
    ignored: ClassVar = {"include_obfuscation"}
    include_usage: bool = False


class NamedSchema(Body):
    ignored: ClassVar = {"name", "description", "strict"}  # Output always follows the schema.
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Generation(Body):
    neutral: ClassVar = {
        **{name: [[]] for name in ("tools", "functions")},
        **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
    }
    ignored: ClassVar = {
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | None = None
    stop: Any = None
    n: int = 1
    num_beams: int = 1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Any = None
    ignore_eos: bool = False
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, max_tokens: int, logprobs: int | None, echo: bool = False) -> SamplingParams:
        options = {name: getattr(self, name) for name in Options.__annotations__}
        if self.temperature is None:  # OpenAI's default, but beam search does not sample.
            options["temperature"] = float(self.num_beams == 1)
        asked = self.response_format
        if (asked.type == "json_schema") != (asked.json_schema is not None):
            raise InputError("response_format has a json_schema if its type is json_schema, and only then")
        if asked.type != "text":
            if self.json_schema is not None:
                raise InputError("give either response_format or json_schema")
            options["json_schema"] = asked.json_schema.schema_ if asked.json_schema else {"type": "object"}
        return SamplingParams(max_tokens, logprobs=logprobs, echo=echo, **options)


class CompletionBody(Generation):
    prompt: Any
    echo: bool = False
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
