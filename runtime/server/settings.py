"""What a server can be told, and the errors that it answers with."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from mdha.errors import InputError, MdhaError, invalid_fields

from ..engine.sampler import NonFiniteError
from ..text.tokenizer import ContextLengthError


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    bundles: list[Path] = Field(min_length=1)
    backend: Literal["auto", "cpu", "cuda", "tensorrt"] = "auto"
    threads: PositiveInt | None = None
    device: NonNegativeInt = 0
    max_body_mib: PositiveFloat = 8
    max_queue: NonNegativeInt = 128
    request_timeout: PositiveFloat = 300
    shutdown_delay: float = Field(0, ge=0)
    public_metrics: bool = False
    speculate: bool = False
    kv_dtype: Literal["fp16", "fp32"] | None = None
    state_mib: PositiveFloat | None = None
    prefix_cache_mib: NonNegativeInt | None = None

    @property
    def drain_seconds(self) -> int:
        """How long a server that is stopping waits for open requests."""
        return int(self.request_timeout) + 2


def settings_from(options: dict[str, Any]) -> Settings:
    try:
        return Settings.model_validate(options)
    except ValidationError as error:
        raise InputError(invalid_fields(error)) from None


class ApiError(MdhaError):
    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextLengthError):  # Clients such as litellm know it by OpenAI's words.
            message = f"This model's maximum context length is {error.limit} tokens: {error}"
            return ApiError(400, message, "context_length_exceeded")
        if isinstance(error, InputError):
            return ApiError(400, str(error), "invalid_request")
        if isinstance(error, MdhaError):
            return ApiError(500, str(error), "non_finite" if isinstance(error, NonFiniteError) else "backend_error")
        return ApiError(500, f"the server failed with {type(error).__name__}", "internal_error")

    def body(self, path: str) -> dict[str, object]:
        """In the shape of the protocol that `path` belongs to."""
        if path.startswith("/v2"):
            return {"error": str(self)}
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
