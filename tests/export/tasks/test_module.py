import math

import pytest
import torch
import torch.nn.functional as F
from labml_nn.transformers import primer_ez
from torch import nn

from mdha import InputError, ParityError
from mdha.export import assert_parity, export
from mdha.export.stateless.examples import Examples
from mdha.models import DecoderConfig, MultiDConvHeadAttention, map_decoder
from mdha.runtime import load
from tests.support.models import close, full_pass, ids, randomised


class WithOurLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(30, 16), nn.Embedding(40, 16)
        self.attention, self.head = MultiDConvHeadAttention(16, 2), nn.Linear(16, 3)

    def forward(self, tokens, padding):
        x = self.attention(self.embedding(tokens) + self.positions(torch.arange(tokens.shape[1])), padding)
        return {"states": x, "scores": self.head(x.sum(1))}


class Theirs(nn.Module):
    """A fused kernel with its current tap first, Q, K and V head by head, and a mask cached on the first call."""

    def __init__(self):
        super().__init__()
        self.wte, self.ln, self.ln2, self.final = nn.Embedding(30, 16), *(nn.LayerNorm(16) for _ in range(3))
        self.qkv, self.out = nn.Linear(16, 48, bias=False), nn.Linear(16, 16)
        self.taps = nn.Parameter(torch.empty(3, 48))
        self.mlp, self.mask = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)), None

    def forward(self, tokens):
        x, length = self.wte(tokens), tokens.shape[1]
        if self.mask is None:
            self.mask = torch.full((length, length), -math.inf).triu(1)
        qkv = F.conv1d(self.qkv(self.ln(x)).transpose(1, 2), self.taps.flip(0).T[:, None], padding=2, groups=48)
        q, k, v = qkv[..., :length].unflatten(1, (2, 3, 8)).transpose(3, 4).unbind(2)
        x = x + self.out(((q @ k.mT / 8**0.5 + self.mask).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return self.final(x + self.mlp(self.ln2(x))) @ self.wte.weight.T


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = primer_ez.MultiDConvHeadAttention(2, 16)

    def forward(self, x, mask):
        return self.attention(query=x, key=x, value=x, mask=mask)


@pytest.mark.slow
def test_our_layer_in_the_users_model(tmp_path, prepare):
    module, example = randomised(WithOurLayer()), {"tokens": torch.tensor([ids(5, vocab=30)])}
    example["padding"] = torch.tensor([[False] * 4 + [True]])
    report = export(module, tmp_path / "b", example_inputs=example)
    assert "batch 1 to 16, length 1 to 40" in report.notes[0] and any(x.startswith("1 depthwise") for x in report.notes)
    tokens, padding = torch.randint(30, (3, 11)), torch.rand(3, 11) < 0.3
    with load(tmp_path / "b", "cpu") as model:
        for name, value in model.run(tokens=tokens, padding=padding).items():
            close(value, module(tokens, padding)[name])
        with pytest.raises(InputError, match="ids are 0 to 29"):
            model.run(tokens=[[-1]], padding=[[False]])
    assert_parity(tmp_path / "b", module, example_inputs=example, backend=prepare(tmp_path / "b", "tensorrt stand-in"))


@pytest.mark.slow
def test_a_module_that_caches_its_mask_is_traced_and_run_on_fresh_copies(tmp_path, prepare):
    module = randomised(Theirs())
    export(module, tmp_path / "b", example_inputs={"tokens": torch.randint(30, (2, 6))}, max_length=64)
    assert module.mask is None
    with load(tmp_path / "b", prepare(tmp_path / "b", "tensorrt stand-in")) as model:
        close(model.run(tokens=[ids(13, vocab=30)])["output"][0], full_pass(module, ids(13, vocab=30)))
    with pytest.raises(InputError, match="bakes in a length of 13"):
        export(module, tmp_path / "c", example_inputs={"tokens": torch.randint(30, (2, 13))})


@pytest.mark.slow
def test_a_time_major_module_from_a_third_party(tmp_path):
    module = randomised(TimeMajor())

    def inputs(length, batch):
        return {
            "x": torch.randn(length, batch, 16),
            "mask": torch.ones(length, length).tril().bool()[..., None],
        }

    export(module, tmp_path / "b", example_inputs=inputs(7, 2), max_length=50)
    with load(tmp_path / "b", "cpu") as model:
        close(model.run(**(given := inputs(33, 3)))["output"], module(**given))


class PooledOverTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x, padding_mask):
        return self.attention(x, x, x, padding_mask.T)[0].mean(0)


def test_axes_are_found_from_a_dummy_example_with_a_pooled_output():
    example = {"x": torch.zeros(7, 2, 8), "padding_mask": torch.zeros(7, 2, dtype=torch.bool)}
    examples = Examples(randomised(PooledOverTime()), example, None)
    assert [spec.shape for spec in examples.specs] == [["length", "batch", 8], ["length", "batch"]]
    assert examples.mixes("length") and not examples.mixes("batch")
    dummy = Examples(Theirs(), {"tokens": torch.zeros(1, 9, dtype=torch.long)}, None)
    assert len(dummy.resized({"batch": 9, "length": 40}, 0)["tokens"].unique()) == 30


class OnTorchsAttention(nn.Module):
    """Masks that broadcast over queries, and left padding that leaves some causal queries no key."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(16, 16, 3, padding=1, groups=16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)

    def forward(self, x, attention_mask):
        x = self.encoder(self.conv(x.mT).mT, src_key_padding_mask=attention_mask == 0)[:, None]
        allowed = torch.ones(x.shape[2], x.shape[2]).tril().bool() & attention_mask.bool()[:, None, None]
        return F.scaled_dot_product_attention(x, x + 1, x - 1, allowed)


@pytest.mark.slow
def test_broadcast_masks_and_fully_masked_rows_mean_what_they_did_in_torch(tmp_path, prepare):
    example = {"x": torch.randn(3, 5, 16), "attention_mask": (torch.arange(5) >= torch.tensor([[0], [2], [5]])).long()}
    export(randomised(OnTorchsAttention()), tmp_path / "b", example_inputs=example, max_length=32)
    assert_parity(tmp_path / "b", backend=prepare(tmp_path / "b", "tensorrt stand-in"))


class Looping(nn.Module):
    def forward(self, x):
        return torch.stack([x[:, t] * t for t in range(x.shape[1])], 1)


@pytest.mark.slow
def test_a_length_that_tracing_bakes_in_is_reported_or_can_be_declared(tmp_path):
    example = {"x": torch.randn(2, 5, 4)}
    with pytest.raises(InputError, match="bakes in the length of x"):
        export(Looping(), tmp_path / "b", example_inputs=example, max_length=32)
    assert export(Looping(), tmp_path / "b", example_inputs=example, dynamic_axes={"x": {0: "batch"}}).passed


def mapped(theirs, **changes):
    sizes = {"vocab_size": 30, "width": 16, "heads": 2, "layers": 1, "max_length": 32, "positions": "none"}
    config = DecoderConfig(**sizes, activation="relu", tie_head=True, head_bias=False, conv_bias=False)
    layer = {
        "ln": "attention_norm",
        "qkv": "attention.qkv",
        "taps": "attention.conv.weight",
        "out": "attention.output",
    }
    layer |= {"ln2": "feed_forward_norm", "mlp.0": "feed_forward.up", "mlp.2": "feed_forward.down"}
    names = {"wte": "embedding", "final": "norm"} | {name: f"layers.0.{ours}" for name, ours in layer.items()}
    options = {"transpose": ["taps"], "zeros": ["layers.*.attention.qkv.bias"], "fused_order": "per_head"}
    return map_decoder(theirs.state_dict(), config, names, **options | {"tap_order": "current_first"} | changes)


@pytest.mark.slow
def test_a_mapped_decoder_is_gated_against_the_original(tmp_path):
    theirs = randomised(Theirs())
    export(mapped(theirs), tmp_path / "b", reference=theirs)
    with pytest.raises(ParityError):
        export(mapped(theirs, tap_order="oldest_first"), tmp_path / "c", reference=theirs)
    with pytest.raises(InputError, match=r"layers\.0\.attention\.qkv\.bias"):
        mapped(theirs, zeros=[])
    with load(tmp_path / "b", "cpu") as model:
        tokens = [1, 2, *model.generate([1, 2], 9).token_ids]
    assert tokens[2:] == full_pass(theirs, tokens[:-1])[1:].argmax(1).tolist()
