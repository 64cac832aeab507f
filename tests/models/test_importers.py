import argparse
import json

import pytest
import safetensors.torch
import torch
import transformers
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


@pytest.mark.parametrize("form", FORMS)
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


LLAMA = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "vocab_size": VOCAB,
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(n_embd=32, n_head=2, n_layer=2, vocab_size=VOCAB, bos_token_id=0, eos_token_id=0),
        transformers.LlamaConfig(**LLAMA, num_key_value_heads=2, tie_word_embeddings=True),
        transformers.LlamaConfig(
            **LLAMA,
            head_dim=8,
            attention_bias=True,
            rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3},
        ),
    ],
    ids=["gpt2", "llama", "llama3"],
)
def test_hugging_face_decoders_keep_their_function(config, tmp_path):
    theirs, tokens = randomised(transformers.AutoModelForCausalLM.from_config(config)), ids(40)
    theirs.save_pretrained(tmp_path, max_shard_size="60KB")
    (tmp_path / "model_old.safetensors").write_text("not the model's")
    close(full_pass(load_model(tmp_path), tokens), theirs(torch.tensor([tokens])).logits[0])


def test_an_older_gpt2_folder_keeps_its_weights_and_tokenizer(tmp_path):
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=4)).eval()
    theirs.config.save_pretrained(tmp_path)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    ours = load_model(tmp_path)
    assert ours.tokenizer.encode("bab<|endoftext|>").ids == [1, 2, 3]
    close(full_pass(ours, [1, 2, 3]), theirs(torch.tensor([[1, 2, 3]])).logits[0])


def test_hugging_face_vit_keeps_its_function(tmp_path):
    sizes = {name: size for name, size in LLAMA.items() if name != "vocab_size"}
    theirs = randomised(
        transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=32, num_labels=5))
    )
    theirs.save_pretrained(tmp_path)
    pixels = torch.randn(2, 3, 32, 32)
    close(load_model(tmp_path)(pixels), theirs(pixels).logits)
