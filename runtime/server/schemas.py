"""The request bodies of the OpenAI routes. An option that is not listed here is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mdha.errors import InputError

from ..engine.settings import Options, SamplingParams
from ..text.conversation import Conversation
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
        "functions": [[]],
        "function_call": ["none", "auto"],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
    }
    ignored: ClassVar = {
        *("metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_retention", "prompt_cache_options"),
    }
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: Any = None
    stop_token_ids: Any = None
    n: int = 1
    num_beams: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Any = None
    ignore_eos: bool | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    min_tokens: int | None = None
    min_length: int | None = None
    length_penalty: float | None = None
    early_stopping: Any = None
    no_repeat_ngram_size: int | None = None
    encoder_no_repeat_ngram_size: int | None = None
    encoder_repetition_penalty: float | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Any = None
    suppress_tokens: Any = None
    begin_suppress_tokens: Any = None
    bad_words_ids: Any = None
    sequence_bias: Any = None
    exponential_decay_length_penalty: Any = None
    renormalize_logits: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    cache_salt: Any = None
    prompt_cache_key: Any = None
    user: Any = None
    safety_identifier: Any = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(
        self,
        model: Mapping[str, Any],
        most: int,
        logprobs: int | None,
        echo: bool = False,
        more: Mapping[str, Any] | None = None,
    ) -> SamplingParams:
        """Over the `model`'s own settings. `most` is the limit on tokens if neither has one."""
        options = {name: getattr(self, name) for name in ("max_tokens", *Options.__annotations__)}
        if (limit := getattr(self, "max_completion_tokens", None)) is not None:
            options["max_tokens"] = limit
        options = {name: value for name, value in options.items() if value is not None}
        asked = self.response_format
        if (asked.type == "json_schema") != (asked.json_schema is not None):
            raise InputError("response_format has a json_schema if its type is json_schema, and only then")
        if asked.type != "text":
            if self.json_schema is not None:
                raise InputError("give either response_format or json_schema")
            options["json_schema"] = asked.json_schema.schema_ if asked.json_schema else {"type": "object"}
        return SamplingParams.over(
            model, options | {"logprobs": logprobs, "echo": echo, **(more or {})}, most, samples=True
        )


class CompletionBody(Generation):
    neutral: ClassVar = Generation.neutral | {"tools": [[]], "tool_choice": ["none", "auto"]}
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
    neutral: ClassVar = {"refusal": [""]}
    ignored: ClassVar = {"annotations", "parsed", "provider_specific_fields"}  # Clients add these to a reply.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=4096, fail_fast=True)]


class Conversing(Body):
    tools: Any = None
    tool_choice: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        fields = {name: getattr(self, name) for name in Conversing.model_fields}
        return Conversation.of([message.model_dump() for message in messages], **fields)


class ChatBody(Generation, Conversing):
    messages: Messages
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None


class EmbeddingBody(Body):
    ignored: ClassVar = {"user"}
    model: str
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Document(Body):
    text: str


def _as_document(document: Any) -> Any:
    return {"text": document} if isinstance(document, str) else document


class RerankBody(Body):
    ignored: ClassVar = {"user"}
    model: str
    query: str
    documents: Annotated[list[Annotated[Document, BeforeValidator(_as_document)]], Field(min_length=1, fail_fast=True)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


class TokenizeBody(Conversing):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]
