"""A hub model that reads whole texts, as one module of padded ids, beside its own pipeline from raw text."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from mdha._files import read_text
from mdha.errors import InputError

from ..spilling import spilling_parameters
from .pretrained import IN_PYTHON, Pretrained
from .repository import TRUST, Repository, quiet

Pipeline = Callable[[str, str | None, str | None], np.ndarray]
"""The result for one text, with any second text and any prompt."""
Activation = Literal["softmax", "sigmoid", "none"]
_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": "sigmoid", "Identity": "none", "Softmax": "softmax"}


class TextEncoder(nn.Module):
    """`after` are sentence-transformers' modules, which pass named features on."""

    def __init__(self, model: Any, output: str, after: list[Any] | None = None, width: int | None = None) -> None:
        super().__init__()
        self.model, self.after, self.output, self.width = model, nn.ModuleList(after), output, width

    def forward(
        self, tokens: Tensor, padding_mask: Tensor, token_types: Tensor | None = None, prompt_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        given = {"input_ids": tokens, "attention_mask": (~padding_mask).long()}
        result = self.model(
            **given, **({} if token_types is None else {"token_type_ids": token_types}), return_dict=True
        )
        features = given | {"scores" if "logits" in result else "token_embeddings": result.get("logits", result[0])}
        if result.get("hidden_states"):
            features["all_layer_embeddings"] = result["hidden_states"]
        if prompt_mask is not None:
            features["attention_mask"] = (~(padding_mask | prompt_mask)).long()
        for module in self.after:
            features = module(features)
        found = features["sentence_embedding" if self.output == "embedding" else "scores"]
        if found.dim() == 3:
            found = found.masked_fill(padding_mask[..., None], 0)
        return {self.output: found[..., : self.width] if self.width else found}


@dataclass
class TextModel:
    module: TextEncoder
    tokenizer: Any
    """transformers', with the folder's limit as its `model_max_length`."""
    pipeline: Pipeline
    reference: str
    truncates: bool = True
    activation: Activation = "softmax"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    notes: list[str] = field(default_factory=list)


def text_model(pretrained: Pretrained) -> TextModel:
    from transformers import AutoTokenizer

    repository, model = pretrained.repository, pretrained.module
    if not repository.has(
        "tokenizer.json",
        "vocab.txt",
        "vocab.json",
        "spiece.model",
        "sentencepiece.bpe.model",
        "spm.model",
        "tokenizer.model",
    ):
        raise InputError(f"{repository} has no tokenizer, so no text can go in; save one beside it, or {IN_PYTHON}")
    if pretrained.kind == "sentences" or repository.has("modules.json"):
        return _of_sentence_transformers(pretrained)
    tokenizer, config = repository.load("tokenizer", AutoTokenizer), model.config
    if (positions := getattr(config, "max_position_embeddings", None) or -1) > 0:
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)

    @torch.no_grad()
    def pipeline(text: str, pair: str | None, prompt: str | None) -> np.ndarray:
        inputs = tokenizer(
            [(prompt or "") + text], pair if pair is None else [pair], truncation=True, return_tensors="pt"
        )
        return np.asarray((pretrained.unmerged or model)(**inputs).logits[0].numpy())

    named = getattr(config, "sentence_transformers", {}).get("activation_fn")
    named = named or getattr(config, "sbert_ce_default_activation_function", None)
    activation = _activation(repository, named) if named else activation_of(config)
    every_token = pretrained.kind == "token_classifier"  # Each is owed a label, so none is cut off.
    return TextModel(TextEncoder(model, "scores"), tokenizer, pipeline, pretrained.name, not every_token, activation)


def activation_of(config: Any) -> Activation:
    """As transformers' pipelines choose it."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def _activation(repository: Repository, name: str) -> Activation:
    if (found := _ACTIVATIONS.get(name.rpartition(".")[2])) is None:
        raise InputError(f"{repository} puts its scores through {name}; name Sigmoid or Identity in its config instead")
    return found


def _of_sentence_transformers(pretrained: Pretrained) -> TextModel:
    import sentence_transformers

    repository, settings = pretrained.repository, pretrained.repository.fields("config_sentence_transformers.json")
    kind = settings.get("model_type", "CrossEncoder" if pretrained.kind == "text_classifier" else "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise InputError(f"{repository} is a {kind}, and mdha knows dense embedders and cross-encoders; {IN_PYTHON}")
    listed = repository.file("modules.json")
    with repository.reading("modules"), spilling_parameters(), warnings.catch_warnings(action="ignore"):
        types = [entry["type"] for entry in json.loads(read_text(listed))] if listed else []
        if not repository.trust_remote_code and (
            own := [x for x in types if not x.startswith("sentence_transformers.")]
        ):
            raise InputError(f"{repository} has the module {own[0]}, which is custom code; {TRUST}")
        whole = (
            getattr(sentence_transformers, kind)(
                repository.place,
                device="cpu",
                revision=repository.revision,
                trust_remote_code=repository.trust_remote_code,
                local_files_only=not listed,
                model_kwargs={"dtype": torch.float32},
            )
            .float()
            .eval()
        )
    first, *after = whole
    plain = getattr(first, "transformer_task", None) in ("feature-extraction", "sequence-classification")
    special = [x for x in ("processing_kwargs", "query_length", "document_length") if getattr(first, x, None)]
    if not plain or special or set(first.modality_config) != {"text"}:
        what = special[0] if plain and special else "a first module that does more than encode plain text"
        raise InputError(f"{repository} has {what}, which mdha cannot apply; {IN_PYTHON}")

    def pipeline(text: str, pair: str | None, prompt: str | None) -> np.ndarray:
        inputs, options = [text if pair is None else (text, pair)], {"prompt": prompt, "show_progress_bar": False}
        with quiet():
            if kind == "CrossEncoder":
                return np.atleast_1d(whole.predict(inputs, activation_fn=nn.Identity(), **options)[0])
            return np.asarray(whole.encode(inputs, **options)[0])

    scores, model = kind == "CrossEncoder", pretrained.module
    model.config.output_hidden_states = first.config.output_hidden_states
    return TextModel(
        TextEncoder(model, "scores" if scores else "embedding", after, getattr(whole, "truncate_dim", None)),
        first.tokenizer,
        pipeline,
        f"{pretrained.name}, in sentence-transformers {sentence_transformers.__version__}",
        activation=_activation(repository, type(whole.activation_fn).__name__) if scores else "softmax",
        prompts={name: text for name, text in whole.prompts.items() if text is not None},
        default_prompt=whole.prompts.get(whole.default_prompt_name) or "",
        pools_prompt=all(getattr(module, "include_prompt", True) for module in after),
        notes=[] if listed else ["the folder names no pooling, so the embedding is the mean over the tokens"],
    )
