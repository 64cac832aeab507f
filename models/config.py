"""What each architecture can be told. docs/architectures.md explains every field."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from mdha.errors import InputError, invalid_fields

Size = Annotated[int, Field(gt=0, le=2**24, strict=True)]
Depth = Annotated[int, Field(gt=0, le=1024, strict=True)]
ConvKind = Literal["depthwise", "separable", "full", "none"]
Taps = Literal["per_head", "shared_heads", "single"]


class AttentionConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    width: Size = 256
    heads: Size = 4
    kv_heads: Size | None = None
    head_size: Size | None = None
    bias: bool = True
    conv: ConvKind = "depthwise"
    conv_on: Literal["q", "k", "v", "qk", "qv", "kv", "qkv"] = "qkv"
    conv_bias: bool = True
    kernel_size: Size = 3
    taps: Taps = "per_head"
    query_from_key: bool = False
    attention_scale: PositiveFloat | None = None

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(f"invalid {type(self).__name__}: {invalid_fields(error)}") from None

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.heads % self._kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.conv in ("separable", "full") and (self.conv_on, self.taps) != ("qkv", "per_head"):
            raise ValueError(f"conv_on and taps apply to the depthwise conv only, not to {self.conv!r}")
        if self.query_from_key and self.conv_on == "q":
            raise ValueError("conv_on is 'q', but with query_from_key there is no Q projection to convolve")
        return self

    @property
    def _head_size(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def _kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def _scale(self) -> float:
        return self.attention_scale or self._head_size**-0.5

    @property
    def _projections(self) -> dict[str, int]:
        """The channels of each projection, in packed order."""
        query = {} if self.query_from_key else {"q": self.heads * self._head_size}
        return query | dict.fromkeys("kv", self._kv_heads * self._head_size)


class StackConfig(AttentionConfig):
    layers: Depth = 4
    ffn_width: Size | None = None
    activation: Literal["squared_relu", "relu", "gelu", "gelu_tanh", "silu"] = "squared_relu"
    gated: bool = False
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: PositiveFloat = 1e-5
    norm_placement: Literal["pre", "post", "primer"] = "pre"
    final_norm: bool = True


class TokenConfig(StackConfig):
    vocab_size: Size = 256
    max_length: Size = 512
    positions: Literal["learned", "sinusoidal", "rotary", "alibi", "relative", "none"] = "learned"
    rotary_base: PositiveFloat = 10000.0
    rotary_divisors: tuple[PositiveFloat, ...] | None = None
    alibi_groups: Size = 1
    relative_buckets: Annotated[Size, Field(ge=4)] = 32
    relative_distance: Size = 128
    embedding_scale: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if self.positions == "rotary" and self._head_size % 2:
            raise ValueError(f"positions is 'rotary', which needs an even head size, not {self._head_size}")
        if self.rotary_divisors is not None and len(self.rotary_divisors) != self._head_size // 2:
            raise ValueError(f"rotary_divisors needs one value per frequency: {self._head_size // 2}")
        if self.heads % self.alibi_groups:
            raise ValueError(f"heads ({self.heads}) must be a multiple of alibi_groups ({self.alibi_groups})")
        if self.relative_distance <= self.relative_buckets // 2:
            raise ValueError(f"relative_distance must be above half of relative_buckets ({self.relative_buckets})")
        return self


class DecoderConfig(TokenConfig):
    """A causal language model. The defaults give Primer-EZ."""

    tie_head: bool = False
    head_bias: bool = True
    eos_ids: tuple[NonNegativeInt, ...] = ()

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        if any(token >= self.vocab_size for token in self.eos_ids):
            raise ValueError(f"eos_ids must be below vocab_size ({self.vocab_size})")
        return self


class EncoderDecoderConfig(DecoderConfig):
    """A sequence-to-sequence model. `layers` counts the decoder's."""

    encoder_layers: Depth = 4
    source_vocab_size: Size | None = None
    encoder_taps: Literal["centred", "causal"] = "centred"
    start_id: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.start_id >= self.vocab_size:
            raise ValueError(f"start_id must be below vocab_size ({self.vocab_size})")
        return self


class EncoderConfig(TokenConfig):
    """A bidirectional text encoder."""

    encoder_taps: Literal["centred", "causal"] = "centred"
    output: Literal["hidden", "embedding", "scores"] = "hidden"
    pooling: Literal["mean", "first"] = "mean"
    labels: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.output == "scores" and not self.labels:
            raise ValueError("labels must name each class when output is 'scores'")
        return self


class VisionConfig(StackConfig):
    """A Vision Transformer that classifies square images."""

    labels: Annotated[tuple[str, ...], Field(min_length=1)]
    image_size: Size = 224
    patch_size: Size = 16
    channels: Literal[1, 3] = 3
    attention: Literal["mdha", "convolutional"] = "mdha"
    encoder_taps: Literal["centred", "causal"] = "centred"
    kv_stride: Size = 1
    image_mean: tuple[float, ...] = (0.5,)
    image_std: tuple[PositiveFloat, ...] = (0.5,)
    resample: Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"] = "bilinear"

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if self.image_size % self.patch_size:
            raise ValueError(f"image_size must be a multiple of patch_size ({self.patch_size})")
        if {len(self.image_mean), len(self.image_std)} - {1, self.channels}:
            raise ValueError(f"image_mean and image_std need 1 or {self.channels} values")
        if self.attention == "mdha" and self.kv_stride != 1:
            raise ValueError("kv_stride applies only when attention is 'convolutional'")
        if self.attention == "convolutional":
            for name in ("kv_heads", "head_size", "conv", "conv_on", "taps", "query_from_key"):
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"{name} applies only when attention is 'mdha'")
        return self


PRESETS = {
    "primer-tiny": DecoderConfig(
        width=96, heads=4, layers=4, ffn_width=320, max_length=512, tie_head=True, head_bias=False
    ),
    "primer-small": DecoderConfig(width=256, heads=4, layers=6, max_length=512),
    "primer-base": DecoderConfig(width=768, heads=12, layers=12, vocab_size=32000, max_length=2048),
}
