"""Describing the inputs, outputs and state of a lowered graph."""

from collections.abc import Mapping, Sequence
from typing import Literal

import onnx_ir as ir

from ..bundle.interface import Interface, ShapeRange, State, Tensor
from ..bundle.manifest import REFUSED, GraphSpec, Manifest, StateSpec, TensorSpec
from .gpu.shortlist import output_shapes

Runtime = Literal["onnxruntime", "tensorrt"]
Profile = Mapping[str, Sequence[list[int]]]
"""For each input: its least, usual and greatest shape."""

_STEP = {
    "tokens": "Each row's new ids, padded on the right with any valid id.",
    "positions": "How many tokens each row holds already.",
    "counts": "How many of each row's tokens are real.",
    "select": "The places in `tokens` whose logits are wanted, from 0.",
    "window": "0, 1, 2, ..., as many as the greatest of `positions` plus the length of `tokens`.",
    "source_counts": "The length of each row's source.",
    "source_window": "0, 1, 2, ..., as many as the greatest of `source_counts`.",
    "targets": "For each selected place, the id whose logit goes to `target_logits`. Any valid id, if none is wanted.",
    "logits": "The logits of the token after each selected place.",
    "top_ids": "The ids of the largest logits, in the order of `top_logits`. Equal ones come in any order.",
    "top_logits": "The largest logits, from the largest down.",
    "totals": "The log-sum-exp of all the logits. A logit less this is a log-probability.",
    "target_logits": "The logit of each of `targets`.",
}
_WHOLE_ROWS = {
    "tokens": "Each row's new ids. Every row takes all of them: there is no padding.",
    "counts": "The length of `tokens`, for each row.",
}
_HEADS = {
    "tokens": "Ids, padded on the right with the `pad_id` of the `text` settings.",
    "token_types": "The tokenizer's type of each token, which tells the two texts of a pair apart.",
    "prompt_mask": "True for the tokens of a prompt, which pooling leaves out.",
    "padding_mask": "True where a token is padding.",
    "pixels": "Images, channels first, resized and normalised as the `image` settings say.",
    "hidden": "The last hidden state of each token or patch.",
    "embedding": "One pooled vector for each row.",
    "scores": "The logit of each of the head's `labels`.",
}
_WHOLE_SEQUENCES = {"tokens": "One sequence's ids so far, from its start.", "source": "One source's ids, unpadded."}
_REFUSED = "Not zero where that one of `checks` failed. The model then refuses the input, and its results mean nothing."
_CONTENTS = {
    "conv": "The last rows before a convolution",
    "key": "The KV cache's keys",
    "value": "The KV cache's values",
    "recurrent": "What a recurrent layer has made of all tokens so far",
    "cross_key": "The source's keys",
    "cross_value": "The source's values",
}
_UPDATES = {
    "append": "Bind the input and the output to one buffer. Rows past a sequence's end must be finite.",
    **dict.fromkeys(("replace", "recur"), "Bind the output to a second buffer, and swap the two after each call."),
    "constant": "Copy the encoder's output of this name into each head's first rows, in this type. Leave the rest 0.",
}


def describe(
    manifest: Manifest, spec: GraphSpec, model: ir.Model, profiles: Sequence[Profile], runtime: Runtime
) -> Interface:
    """Of `model`, which is the graph of `spec` as it was lowered for `runtime`."""
    types = {x.name: x.dtype.numpy().name for x in (*model.graph.inputs, *model.graph.outputs) if x.dtype}
    if runtime == "tensorrt":  # It has no doubles, and its parser takes them for floats.
        types = {name: "float32" if dtype == "float64" else dtype for name, dtype in types.items()}
    inputs, outputs = list(spec.inputs), list({tensor.name: tensor for tensor in spec.results}.values())
    step = manifest.generates and spec is manifest.graphs["model"]
    if step and "targets" in types:
        select = next(tensor for tensor in inputs if tensor.name == "select")
        inputs.append(select.model_copy(update={"name": "targets", "below": manifest.vocab_size}))
        added = output_shapes((0, 0), manifest.vocab_size).items()
        outputs += [
            TensorSpec(name=name, dtype=dtype.name, shape=[*select.shape, *shape[2:]])
            for name, (shape, dtype) in added
            if name != "logits"
        ]
    meanings = _meanings(manifest, spec, runtime)
    if manifest.takes_features:
        meanings |= {
            x.name: "One source, as the model's processor gives it." for x in manifest.graphs["encoder"].inputs
        }

    def tensors(specs: list[TensorSpec], otherwise: str) -> list[Tensor]:
        return [
            Tensor(**x.model_dump(exclude={"dtype"}), dtype=types[x.name], meaning=meanings.get(x.name, otherwise))
            for x in specs
            if x.name in types
        ]

    fed = [value.name or "" for value in model.graph.inputs]
    return Interface(
        inputs=tensors(inputs, "The source module's argument of this name."),
        outputs=tensors(outputs, "A result of the source module."),
        state=[_state(x, types[x.name]) for x in manifest.state if step and x.name in types],
        profiles=[
            {name: ShapeRange(**dict(zip(("min", "opt", "max"), shapes[name], strict=True))) for name in fed}
            for shapes in profiles
        ],
        checks=spec.checks,
    )


def _meanings(manifest: Manifest, spec: GraphSpec, runtime: Runtime) -> dict[str, str]:
    if not manifest.generates:
        return (_HEADS if manifest.kind != "module" else {}) | {REFUSED: _REFUSED}
    if spec is manifest.graphs["model"]:
        return _STEP | (_WHOLE_ROWS if runtime == "onnxruntime" else {}) | {REFUSED: _REFUSED}
    encoded = {x.name: f"{_CONTENTS[x.role]}, for the state of this name." for x in manifest.state}
    return _WHOLE_SEQUENCES | encoded | {REFUSED: _REFUSED}


def _state(spec: StateSpec, dtype: str) -> State:
    return State(
        **spec.model_dump(include={"name", "output", "update", "initial"}),
        dtype=dtype,
        shape=["batch", *spec.shape],
        aliased=spec.update == "append",
        meaning=f"{_CONTENTS[spec.role]}. {_UPDATES[spec.update]}",
    )
