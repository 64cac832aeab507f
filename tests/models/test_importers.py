import argparse
import json

import pytest
import safetensors.torch
import torch
from labml_nn.transformers import feed_forward, primer_ez
from labml_nn.transformers import models as labml
from labml_nn.transformers.primer_ez import efficient, variations
from torch import nn

from mdha import InputError
from mdha.export import export
from mdha.models import load_model
from mdha.runtime import load
from tests.support import models
from tests.support.models import VOCAB, close, full_pass, ids, randomised

FORMS = {
    "shared across heads": (primer_ez.MultiDConvHeadAttention, None),
    "per head": (variations.MultiDPHConvHeadAttention, 4),
    "one kernel": (variations.MultiDSharedConvHeadAttention, 4),
    "efficient": (efficient.MultiDConvHeadAttention, None),
}


class Labml(nn.Module):
    def __init__(self, attention=primer_ez.MultiDConvHeadAttention, embedding=labml.EmbeddingsWithPositionalEncoding):
        super().__init__()
        ffn = feed_forward.FeedForward(32, 48, activation=primer_ez.SquaredReLU())
        layer = labml.TransformerLayer(d_model=32, self_attn=attention(4, 32), feed_forward=ffn, dropout_prob=0)
        self.src_embed, self.encoder = embedding(32, VOCAB, 40), labml.Encoder(layer, 2)
        self.generator = labml.Generator(VOCAB, 32)
        randomised(self)

    def forward(self, tokens):
        mask = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).tril()[..., None]
        return self.generator(self.encoder(self.src_embed(tokens.T), mask)).transpose(0, 1)


@pytest.mark.parametrize("form", [pytest.param(x, marks=[pytest.mark.slow] * (x != "per head")) for x in FORMS])
def test_each_labml_form_gives_labmls_logits_through_the_runtime(form, tmp_path):
    attention, heads = FORMS[form]
    learned = labml.EmbeddingsWithLearnedPositionalEncoding
    theirs, tokens = Labml(attention, learned) if heads else Labml(attention), ids(40)
    torch.save(theirs.state_dict(), tmp_path / "a model.pt")
    export(tmp_path / "a model.pt", tmp_path / "bundle", heads=heads)
    with load(tmp_path / "bundle", "cpu") as model, model.sequence() as sequence:
        close(model.logits(tokens), full_pass(theirs, tokens))
        close([sequence.feed([token]) for token in tokens], full_pass(theirs, tokens))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model."])
def test_a_training_scripts_checkpoint_loads(prefix, tmp_path):
    theirs = Labml()
    state = {prefix + name: value for name, value in theirs.state_dict().items()}
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}}
    torch.save(
        {"step": 7, "loss": torch.tensor(1.0), "run": {"weights": state}, "optimizer": optimizer},
        tmp_path / "x.pth",
    )
    safetensors.torch.save_file(state, tmp_path / "x.safetensors")
    for name in ("x.pth", "x.safetensors"):
        close(full_pass(load_model(tmp_path / name), ids(9)), full_pass(theirs, ids(9)))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda s: s.pop("encoder.layers.1.self_attn.key.1.conv.bias"), "layers.1.attention.k_conv.bias"),
        (lambda s: s.pop("encoder.norm.weight"), "norm.weight"),
        (lambda s: s.update(extra=torch.zeros(1)), "extra"),
        (lambda s: s.update({"encoder.norm.bias": torch.zeros(5)}), r"norm.bias has shape \[5\]"),
        (lambda s: s["encoder.norm.bias"].fill_(torch.nan), "NaN"),
        (lambda s: s.update(args=argparse.Namespace()), "unsafe to load"),
        (lambda s: s.update(Labml(variations.MultiDPHConvHeadAttention).state_dict()), "--heads"),
    ],
)
def test_a_wrong_state_dict_is_an_error_never_a_random_weight(change, message, tmp_path):
    state = Labml().state_dict()
    change(state)
    torch.save(state, tmp_path / "x.pt")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "x.pt")


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
@pytest.mark.parametrize("keep", [0, 10, 5000])
def test_a_corrupt_checkpoint_gets_one_line(name, keep, tmp_path):
    (safetensors.torch.save_file if "safe" in name else torch.save)(Labml().state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:keep])
    with pytest.raises(InputError, match=r"^[^\n]*damaged[^\n]*$"):
        load_model(tmp_path / name)


@pytest.mark.parametrize("make", [models.decoder, models.encoder, models.encoder_decoder, models.vision])
def test_checkpoints_round_trip_even_with_a_config_saved_on_windows(make, tmp_path):
    model = make()
    model.save(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), "utf-16", newline="\r\n")
    again = load_model(tmp_path)
    assert type(again) is type(model) and again.config == model.config
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_newer_checkpoint_says_to_upgrade(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="upgrade mdha"):
        load_model(tmp_path)


def test_saving_leaves_other_folders_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        models.decoder().save(tmp_path)
