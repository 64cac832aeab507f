"""A checkpoint in the layout of Tranception's authors, against the paper's formulas in float64."""

import json

import numpy as np
import pytest
import tokenizers
import torch

from mdha import InputError
from mdha.export import export
from mdha.models import load_model
from mdha.runtime import load
from tests.support.models import close, full_pass, ids
from tests.support.oracle import convolve

WIDTH, HEADS, SIZE, LENGTH = 48, 12, 4, 32
SLOPES = [2**-4, 2**-8, 2**-2] * 4
PARTS = ("query", "key", "value")


def checkpoint(folder, **changes):
    shapes = {"ln_f.weight": [WIDTH], "ln_f.bias": [WIDTH], "wte.weight": [25, WIDTH]}
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in ("h.0.", "h.1."):
        shapes |= {f"{layer}ln_{n}.{kind}": [WIDTH] for n in (1, 2) for kind in ("weight", "bias")}
        for name, (rows, columns) in dense.items():
            shapes |= {
                f"{layer}{name}.weight": [rows * WIDTH, columns * WIDTH],
                f"{layer}{name}.bias": [columns * WIDTH],
            }
        for part, group in np.ndindex(3, 3):
            name = f"{layer}attn.{PARTS[part]}_depthwiseconv.{group}.conv"
            shapes |= {f"{name}.weight": [SIZE, 1, 3 + 2 * group], f"{name}.bias": [SIZE]}
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) * shape[0] ** -0.5 for name, shape in shapes.items()}
    weights |= {name: 1 + value for name, value in weights.items() if "ln_" in name and "weight" in name}
    buffers = {
        "alibi": torch.tensor(SLOPES)[:, None, None] * torch.arange(LENGTH),
        "h.0.attn.bias": torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.uint8).tril(),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    stored = {f"transformer.{name}": value for name, value in (weights | buffers).items()}
    torch.save(stored | {"lm_head.weight": weights["wte.weight"]}, folder / "pytorch_model.bin")
    config = {"model_type": "gpt2", "architectures": ["TranceptionLMHeadModel"], "activation_function": "squared_relu"}
    config |= {"n_embd": WIDTH, "n_head": HEADS, "n_layer": 2, "n_positions": LENGTH, "vocab_size": 25}
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 1, "eos_token_id": 2} | changes))
    letters = tokenizers.models.BPE({letter: 5 + index for index, letter in enumerate("ACDEFGHIKLMNPQRSTVWY")}, [])
    tokenizers.Tokenizer(letters).save(str(folder / "tokenizer.json"))
    return {name: value.double().numpy() for name, value in weights.items()}


def logits(weights, tokens):
    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, places = weights["wte.weight"][tokens], np.arange(len(tokens))
    for layer in ("h.0.", "h.1."):
        projected, heads = dense(norm(x, layer + "ln_1"), layer + "attn.c_attn").reshape(-1, 3, HEADS, SIZE), []
        for head in range(HEADS):
            rows = [projected[:, part, head] for part in range(3)]
            for part in range(3 if (group := head // 3) else 0):
                name = f"{layer}attn.{PARTS[part]}_depthwiseconv.{group - 1}.conv"
                rows[part] = convolve(rows[part], weights[f"{name}.weight"][:, 0], weights[f"{name}.bias"], 2 * group)
            chances = np.tril(np.exp(rows[0] @ rows[1].T / SIZE**0.5 + SLOPES[head] * places))
            heads.append(chances @ rows[2] / chances.sum(1, keepdims=True))
        x = x + dense(np.hstack(heads), layer + "attn.c_proj")
        x = x + dense(np.maximum(dense(norm(x, layer + "ln_2"), layer + "mlp.c_fc"), 0) ** 2, layer + "mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def test_the_folder_gives_the_formulas_logits_from_a_cache_too(tmp_path):
    tokens = ids(LENGTH, vocab=25)
    expected = logits(checkpoint(tmp_path), tokens)
    model = load_model(tmp_path)
    close(full_pass(model, tokens), expected)
    assert model.tokenizer.encode("MKV").ids == [15, 13, 22]
    assert model.config.eos_ids == (2,) and model._origin.name == "Tranception"
    export(tmp_path, tmp_path / "bundle")
    with load(tmp_path / "bundle", "cpu") as bundle, bundle.sequence() as sequence:
        close([sequence.feed([token]) for token in tokens], expected)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"n_head": 4}, "alibi table"),
        ({"n_head": 6}, "multiple of 4"),
        ({"n_layer": 3}, "h.2.attn.query_depthwiseconv.0"),
        ({"attention_mode": "standard"}, "query_depthwiseconv"),
        ({"architectures": ["GPT2LMHeadModel"], "activation_function": "relu2"}, "no weights for transformer.wpe"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(changes, message, tmp_path):
    checkpoint(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)
