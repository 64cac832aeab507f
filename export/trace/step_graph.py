"""One decoding step over fixed-capacity state, as the module that gets traced."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mdha.errors import InputError
from mdha.models.config import AttentionConfig
from mdha.models.decoder import LanguageModel
from mdha.models.encoder_decoder import EncoderDecoder
from mdha.models.mixing import Mixer, split_heads
from mdha.runtime.bundle.manifest import GraphSpec, Limits, StateSpec, TensorSpec
from mdha.runtime.state.memory import aligned

from .adapter import Traced
from .tracing import block, named, trace

# Distinct sizes, so that torch.export ties no two axes together. No case of the gate has them.
_TRACED = {"batch": 6, "length": 7, "window": 11, "selected": 5, "source_length": 13}


class _StepMixer(Mixer):
    """Emits the blocks of `runtime.graph.blocks` where the eager mixer computes."""

    def __init__(self, given: dict[str, Tensor], slopes: Tensor | None, tables: list[Tensor], last: int) -> None:
        self._given, self._tables, self.new_state = given, tables, dict[str, Tensor]()
        tokens, window = given["tokens"], given["window"]
        heads, kind = (1, torch.bool) if slopes is None else (len(slopes), torch.float32)
        mask = (kind, (tokens.shape[0], heads, tokens.shape[1], window.shape[0]))
        inputs = [tokens, given["positions"], window, slopes]
        self.positions, self._allowed = block("Layout", inputs, [tokens, mask], last=last)

    def stage(self, name: str, x: Tensor) -> Tensor:
        return named(name, x)

    def convolve(self, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None, causal: bool) -> Tensor:
        if weight.shape[2] == 1:
            return super().convolve(layer, x, weight, bias, causal)
        state = self._given[layer + "conv"]
        y, self.new_state[layer + "conv"] = block(
            "CausalConv",
            [x, state, self._given["counts"], weight, bias],
            [(x.dtype, (*x.shape[:2], len(weight))), state],
            groups=x.shape[2] // weight.shape[1],
            kernel_size=weight.shape[2],
        )
        return y

    def attend(self, layer: str, qkv: Tensor, config: AttentionConfig, causal: bool, dropout: float) -> Tensor:
        given, rotary = self._given, [*self._tables, self.positions] if self._tables else []
        caches = [given[layer + "key"], given[layer + "value"]]
        y, self.new_state[layer + "key"], self.new_state[layer + "value"] = block(
            "CachedAttention",
            [qkv, *caches, given["positions"], given["window"], self._allowed, *rotary],
            [(qkv.dtype, (*qkv.shape[:2], config.heads * config._head_size)), *caches],
            heads=config.heads,
            kv_heads=config._kv_heads,
            head_size=config._head_size,
            scale=config._scale,
        )
        return y

    def cross_attend(
        self, layer: str, q: Tensor, project: Callable[[Tensor], Tensor], config: AttentionConfig
    ) -> Tensor:
        names = (layer + "cross_key", layer + "cross_value", "source_counts", "source_window")
        inputs = [q, *(self._given[name] for name in names)]
        sizes = {"heads": config.heads, "head_size": config._head_size}
        return block("CrossAttention", inputs, [q], scale=config._scale, **sizes)[0]


class _Step(nn.Module):
    def __init__(self, model: LanguageModel, inputs: list[str], updated: list[str], max_length: int) -> None:
        super().__init__()
        self.model, self.inputs, self.updated, self.last = model, inputs, updated, max_length - 1
        self.rotary = model.config.positions == "rotary"
        if self.rotary:
            self.cos, self.sin = nn.Buffer(model.cos[:max_length]), nn.Buffer(model.sin[:max_length])

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, model = dict(zip(self.inputs, tensors, strict=True)), self.model
        slopes = model.slopes if model.config.positions == "alibi" else None
        mixer = _StepMixer(given, slopes, [self.cos, self.sin] if self.rotary else [], self.last)
        hidden = model._hidden(given["tokens"], mixer)
        chosen = (hidden.dtype, (hidden.shape[0], given["select"].shape[1], hidden.shape[2]))
        (hidden,) = block("SelectRows", [hidden, given["select"]], [chosen])
        return [model._logits(hidden), *(mixer.new_state[name] for name in self.updated)]


class _Encode(nn.Module):
    def __init__(self, model: EncoderDecoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        memory, _ = self.model._encode(tensors[0], Mixer(tensors[0]))
        projected = [layer.get_submodule("cross_attention.kv")(memory) for layer in self.model.layers]
        return [split_heads(x, self.model.config._head_size) for both in projected for x in both.chunk(2, -1)]


def state_specs(model: LanguageModel, max_length: int, max_chunk: int) -> list[StateSpec]:
    config, specs = model.config, []
    # A padded chunk is written whole. Rounding to 128 rows keeps every slot 256-byte aligned.
    heads, size, capacity = config._kv_heads, config._head_size, aligned(max_length + max_chunk, 128)
    channels = {
        "depthwise": sum(n for part, n in config._projections.items() if part in config.conv_on),
        "separable": config.width * len(config._projections),
        "full": config.width,
        "none": 0,
    }[config.conv]
    kinds: list[tuple[str, list[int], str]] = [(name, [heads, capacity, size], "append") for name in ("key", "value")]
    if channels and config.kernel_size > 1:
        kinds.insert(0, ("conv", [config.kernel_size - 1, channels], "replace"))
    if isinstance(model, EncoderDecoder):
        kinds += [(f"cross_{name}", [heads, aligned(max_length, 128), size], "constant") for name in ("key", "value")]
    for layer in range(config.layers):
        for part, shape, update in kinds:
            name = f"layers.{layer}.{part}"
            output = None if update == "constant" else f"{name}.next"
            specs.append(
                StateSpec(name=name, output=output, dtype="float32", shape=shape, update=update, role=part, layer=layer)
            )  # type: ignore[arg-type]
    return specs


def _ids(name: str, *shape: str, below: int | None = None) -> TensorSpec:
    return TensorSpec(name=name, dtype="int64", shape=list(shape), below=below)


def _example(spec: TensorSpec) -> Tensor:
    """Tracing reads only shapes, so the pages of a large cache are never touched."""
    return torch.empty([_TRACED[x] if isinstance(x, str) else x for x in spec.shape], dtype=getattr(torch, spec.dtype))


def trace_step(model: LanguageModel, limits: Limits, state: list[StateSpec]) -> Traced:
    assert limits.max_length and limits.max_chunk
    inputs = [
        _ids("tokens", "batch", "length", below=model.config.vocab_size),
        _ids("positions", "batch"),
        _ids("select", "batch", "selected"),
        _ids("window", "window"),
    ]
    axes = {"batch": limits.max_batch, "length": limits.max_chunk, "selected": limits.max_chunk}
    axes["window"] = limits.max_length + limits.max_chunk
    if any(spec.update == "replace" for spec in state):
        inputs.insert(2, _ids("counts", "batch"))
    if isinstance(model, EncoderDecoder):
        inputs += [_ids("source_counts", "batch"), _ids("source_window", "source_length")]
        axes["source_length"] = limits.max_length
    every = inputs + [TensorSpec(name=x.name, dtype=x.dtype, shape=["batch", *x.shape]) for x in state]
    updated = {spec.name: spec.output for spec in state if spec.output}
    step = _Step(model, [spec.name for spec in every], list(updated), limits.max_length)
    graph = trace(step, [_example(spec) for spec in every], every, ["logits", *updated.values()])
    logits = TensorSpec(name="logits", dtype="float32", shape=["batch", "selected", model.config.vocab_size])
    ranges = {axis: (1, most) for axis, most in axes.items()}
    return Traced(graph, GraphSpec(file="model.onnx", inputs=inputs, outputs=[logits], axes=ranges))


def trace_encoder(model: EncoderDecoder, limits: Limits, state: list[StateSpec]) -> Traced:
    """The graph that turns a source into each decoder layer's cross-attention K and V."""
    config = model.config
    if not limits.max_length or config.max_length < 2:
        raise InputError("an encoder-decoder needs a max_length of 2 or more")
    source = _ids("source", "batch", "source_length", below=config.source_vocab_size or config.vocab_size)
    shape: list[int | str] = ["batch", config._kv_heads, "source_length", config._head_size]
    outputs = [TensorSpec(name=x.name, dtype="float32", shape=shape) for x in state if x.update == "constant"]
    graph = trace(_Encode(model), [_example(source)], [source], [spec.name for spec in outputs])
    axes = {"batch": (1, 1), "source_length": (1, limits.max_length)}
    return Traced(graph, GraphSpec(file="encoder.onnx", inputs=[source], outputs=outputs, axes=axes))
