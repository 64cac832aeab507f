"""The request bodies of the OpenAI routes. An option that is not listed here is refused."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mdha.errors import invalid_fields

from ..engine.sampler import SamplingParams, stop_strings
from .settings import ApiError

Alternatives = Annotated[int, Field(ge=0, le=20)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    neutral: ClassVar[dict[str, list[Any]]] = {}
    """Unsupported options, with the values that ask for nothing and so are accepted."""

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None and v not in cls.neutral.get(k, ())}


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        code = "unsupported_parameter" if first["type"] == "extra_forbidden" else "invalid_request"
        message = invalid_fields(error).replace("unknown field", "this server does not support it")
        raise ApiError(400, message, code, str(first["loc"][0])[:80] if first["loc"] else None) from None


class StreamOptions(Body):
    neutral: ClassVar = {"include_obfuscation": [False]}
    include_usage: bool = False


class Generation(Body):
    neutral: ClassVar = {
        **{name: [0] for name in ("frequency_penalty", "presence_penalty")},
        **{name: [1] for name in ("n", "best_of")},
        **{name: [False] for name in ("echo", "store")},
        "logit_bias": [{}],
        "tools": [[]],
        "tool_choice": ["none"],
        "response_format": [{"type": "text"}],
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
    user: str | None = None

    def sampling(self, max_tokens: int, logprobs: int | None) -> SamplingParams:
        stop = stop_strings(self.stop)
        return SamplingParams(max_tokens, self.temperature, self.top_k, self.top_p, self.seed, stop, logprobs)


class CompletionBody(Generation):
    prompt: Any
    logprobs: Alternatives | None = None


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    neutral: ClassVar = {"annotations": [[]], "tool_calls": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None


class ChatBody(Generation):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=4096, fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None


class EmbeddingBody(Body):
    model: str
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None


def prompts_of(given: Any, most: int) -> list[Any]:
    """Text, ids, or a list of either."""
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > most:
        raise ApiError(400, f"a request takes at most {most} inputs", "too_many_inputs")
    return prompts
