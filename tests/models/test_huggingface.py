"""Folders as transformers saves and reads them, with transformers as the oracle."""

import json
import sys

import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers as hf
from PIL import Image

from mdha import InputError
from mdha.export.tasks.encode import VisionTask
from mdha.models import load_model
from mdha.models.huggingface import imported, open_pretrained
from mdha.models.text import Text
from mdha.models.text_options import with_options
from mdha.runtime.inputs.images import read_image
from mdha.runtime.text.chat_template import render_chat
from mdha.runtime.text.conversation import Conversation
from mdha.runtime.text.tokenizer import Vocabulary, open_tokenizer
from tests.support import models
from tests.support.models import VOCAB, close, full_pass, ids, randomised

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
SCALED = {"factor": 8.0, "original_max_position_embeddings": 32}
WORDS = ["<unk>", "<s>", "</s>", "<|end|>", "<pad>", *"abcdefgh"]


def llama(**options):
    fields = SIZES | {"vocab_size": VOCAB, "max_position_embeddings": 256} | options
    return randomised(hf.LlamaForCausalLM(hf.LlamaConfig(**fields)))


def gpt2(**options):
    fields = {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0}
    return randomised(hf.GPT2LMHeadModel(hf.GPT2Config(**fields | options)))


def vit():
    return randomised(hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, num_labels=5)))


def words():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens(WORDS[:5])
    return core


def fast(**options):
    return hf.PreTrainedTokenizerFast(tokenizer_object=words(), **options)


def edit(file, *dropped, **fields):
    content = json.loads(file.read_text()) | fields
    file.write_text(json.dumps({name: value for name, value in content.items() if name not in dropped}))


def edit_weights(folder, change):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def assert_same_function(folder):
    theirs, tokens = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids(90)
    close(full_pass(load_model(folder), tokens), theirs(torch.tensor([tokens])).logits[0])


@pytest.mark.parametrize(
    "make, options",
    [
        (gpt2, {}),
        (llama, {"num_key_value_heads": 2, "tie_word_embeddings": True, "hidden_act": "swish"}),
        (llama, {"head_dim": 16, "attention_bias": True}),
    ],
)
def test_decoders_keep_their_function(make, options, tmp_path):
    make(**options).save_pretrained(tmp_path, max_shard_size="30KB")
    (tmp_path / "model_old.safetensors").write_text("not the model's")
    assert_same_function(tmp_path)
    model = load_model(tmp_path)
    assert model.tokenizer is None and "transformers" in model._origin.name


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
        {"rope_type": "yarn", **SCALED},
        {"type": "linear", "factor": 4.0},
        {"type": "dynamic", "factor": 4.0},
    ],
)
def test_rope_scaling_wins_over_rope_parameters_and_absent_keys_have_defaults(scaling, tmp_path):
    llama().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", "rms_norm_eps", "hidden_act", "head_dim", "mlp_bias", rope_scaling=scaling)
    assert_same_function(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.update({"lm_head.weight": x.pop("model.embed_tokens.weight")}),
        lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"].flip(0)}),
    ],
    ids=["only the head", "different"],
)
def test_tied_weights_are_what_transformers_makes_of_them(change, tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    edit_weights(tmp_path, change)
    assert_same_function(tmp_path)


def test_an_older_gpt2_folder_keeps_its_weights_and_tokenizer(tmp_path):
    theirs = gpt2(vocab_size=4)
    theirs.config.save_pretrained(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    torch.save(theirs.transformer.state_dict() | masks, tmp_path / "pytorch_model.bin")
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    ours = load_model(tmp_path)
    assert ours.tokenizer.encode("bab<|endoftext|>").ids == [1, 2, 3]
    close(full_pass(ours, [1, 2, 3]), theirs(torch.tensor([[1, 2, 3]])).logits[0])


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x: edit_weights(x, lambda w: w.pop("model.norm.weight")), "no weights for model.norm.weight"),
        (lambda x: edit_weights(x, lambda w: w["model.norm.weight"].fill_(torch.nan)), "NaN"),
        (lambda x: edit(x / "config.json", intermediate_size=40), r"has shape \[32, 48\]"),
        (lambda x: edit(x / "config.json", num_hidden_layers=1), "does not use: model.layers.1"),
        (lambda x: edit(x / "config.json", is_causal=False), "is_causal"),
        (lambda x: edit(x / "config.json", architectures=["LlamaForQuestionAnswering"]), "no task"),
        (lambda x: edit(x / "config.json", model_type="unheard_of"), "unheard_of"),
        (lambda x: (x / "model.safetensors").write_bytes(b"cut short"), "cannot read the model"),
        (lambda x: (x / "generation_config.json").write_text("{"), "generation_config.json is not valid JSON"),
        (lambda x: edit(x / "generation_config.json", guidance_scale=2.0, top_h=0.4), "sets guidance_scale, top_h"),
        (lambda x: edit(x / "config.json", quantization_config={"quant_method": "awq"}), r"quantization_config \(awq"),
        (lambda x: (x / "adapter_model.safetensors").touch(), "no adapter_config.json"),
        (lambda x: fast(chat_template={"a": "{{ 1 }}", "b": "{{ 2 }}"}).save_pretrained(x), "none default"),
        (lambda x: (x / "tokenizer.json").write_text("{}"), "cannot read the tokenizer"),
        (lambda x: fast(split_special_tokens=True).save_pretrained(x), "split_special_tokens"),
    ],
)
def test_a_wrong_folder_gets_one_line_and_never_a_random_weight(change, message, tmp_path, capfd):
    llama().save_pretrained(tmp_path)
    change(tmp_path)
    capfd.readouterr()
    with pytest.raises(InputError, match=message) as caught:
        open_pretrained(tmp_path)
    assert "\n" not in str(caught.value) and capfd.readouterr() == ("", "")


def test_pickled_objects_are_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    llama().config.save_pretrained(tmp_path)
    torch.save(llama().state_dict() | {"extra": Marker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="unsafe to load"):
        open_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


CUSTOM = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "{}"
class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("model_type", ["llama", "own"])
def test_custom_code_runs_only_when_trusted_and_nobody_is_asked(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("asked on stdin"))
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    llama().save_pretrained(folder := tmp_path / model_type)
    (folder / "own.py").write_text(CUSTOM.format(model_type))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit(folder / "config.json", model_type=model_type, auto_map=classes)
    with pytest.raises(InputError, match="--trust-remote-code"):
        open_pretrained(folder, trust_remote_code=None)
    assert not (tmp_path / "modules").exists()
    if model_type == "own":  # Trusted code stays registered under its model_type for the whole process.
        assert type(open_pretrained(folder, trust_remote_code=True).module).__name__ == "Own"


def test_an_import_that_departs_from_transformers_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    pretrained = open_pretrained(tmp_path)
    pretrained.module.model.layers[1].self_attn.scaling *= 1.1
    with pytest.raises(InputError, match="departs from the LlamaForCausalLM"):
        imported(pretrained)


def test_any_language_model_opens_in_fp32_and_ready_to_trace(tmp_path):
    experts = hf.MixtralConfig(**SIZES, vocab_size=VOCAB, num_key_value_heads=2, max_position_embeddings=77)
    hf.MixtralForCausalLM(experts).bfloat16().save_pretrained(tmp_path / "moe")
    edit(tmp_path / "moe" / "config.json", _attn_implementation="flash_attention_2")
    edit(tmp_path / "moe" / "generation_config.json", "_from_model_config", repetition_penalty=1.2)
    moe = open_pretrained(tmp_path / "moe")
    assert (moe.kind, moe.max_length, moe.vocab_size, moe.module.dtype) == ("causal", 77, VOCAB, torch.float32)
    assert moe.module.config._experts_implementation == "batched_mm"
    assert moe.text.generation == {"repetition_penalty": 1.2}
    with pytest.raises(InputError, match="'mixtral' cannot be imported"):
        load_model(tmp_path / "moe")

    config = hf.T5Config(vocab_size=VOCAB, d_model=16, d_ff=16, d_kv=4, num_layers=1, decoder_start_token_id=3)
    hf.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    t5 = open_pretrained(tmp_path / "t5")
    assert (t5.kind, t5.max_length, t5.start_id, t5.text.eos_ids) == ("seq2seq", None, 3, (1,))


def test_the_text_half_of_a_multimodal_model_opens_as_the_class_that_saved_it(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.Emu3TextConfig(
        vocab_size=VOCAB, num_hidden_layers=1, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes
    )
    (saved := hf.Emu3ForCausalLM(config).eval()).save_pretrained(tmp_path)
    opened, tokens = open_pretrained(tmp_path), torch.arange(3, 9)[None]
    assert opened.kind == "causal"
    torch.testing.assert_close(opened.module(tokens).logits, saved(tokens).logits)


def test_a_revision_is_the_one_that_is_read(tmp_path, monkeypatch):
    """From a cache laid out as the hub's client does, offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--me--model" / "refs").mkdir(parents=True)
    for layers, revision in enumerate(("main", "v2"), 1):
        (refs / revision).write_text(commit := str(layers) * 40)
        llama(num_hidden_layers=layers).save_pretrained(refs.parent / "snapshots" / commit)
    assert [load_model(f"hf:me/model{tail}").config.layers for tail in ("", "@v2")] == [1, 2]


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{% if tools is not none or documents is not none %}tools{% endif %}{{ pad_token }}{{ eos_token }}",
        "{{ messages | tojson }}{{ messages | tojson(ensure_ascii=True, separators=(',', ':'), sort_keys=True) }}",
        "{% for m in messages %}\n  {{ m.name is defined }}{% break %}\n{% endfor %}{{ strftime_now('%Y') }}\n",
        "{{ sep_token is defined }}{{ image_token }}{{ add_generation_prompt }}",
    ],
)
def test_a_chat_is_rendered_as_transformers_renders_it(template, tmp_path):
    llama().save_pretrained(tmp_path)
    fast(chat_template=template, extra_special_tokens={"image_token": "<unk>"}).save_pretrained(tmp_path)
    named = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<pad>"}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(named))
    messages = [{"role": "user", "content": "é <b>", "name": None}, {"role": "assistant", "content": "b"}]
    expected = hf.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    text = open_pretrained(tmp_path).text
    assert render_chat(text.chat, Conversation.of(messages)) == expected
    assert text.eos_ids == (2, 3)  # the config's, and the tokenizer's


def test_a_sentencepiece_model_is_a_tokenizer(tmp_path):
    llama().save_pretrained(tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        lines = iter(["the cat sat on the mat", "a hat on a cat"])
        options = {"vocab_size": 24, "model_type": "bpe", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("the cat sat")
    assert load_model(tmp_path).tokenizer.encode("the cat sat", add_special_tokens=False).ids == expected


def test_stored_padding_and_truncation_are_dropped_and_the_users_tokenizer_keeps_them(tmp_path):
    model, stored = models.decoder(), words()
    stored.enable_padding(length=3)
    stored.enable_truncation(3)
    model.tokenizer = stored
    model.save(tmp_path / "saved")
    stored.save(str(tmp_path / "released.json"))
    for tokenizer in (stored, open_tokenizer(tmp_path / "released.json")):
        assert [Vocabulary(VOCAB, 9, tokenizer).ids(text) for text in ("a", "a b c d")] == [[5], [5, 6, 7, 8]]
    assert json.loads((tmp_path / "saved" / "tokenizer.json").read_text())["padding"] is None and stored.padding


def test_a_tokenizer_is_given_as_an_object_a_file_or_a_folder(tmp_path):
    named = fast(eos_token="<|end|>", chat_template="{{ messages[0].content }}{{ eos_token }}")
    named.save_pretrained(tmp_path)
    own = Text(eos_ids=(2,))
    for given, whole in ((words(), False), (tmp_path / "tokenizer.json", False), (named, True), (str(tmp_path), True)):
        text = with_options(own, VOCAB, tokenizer=given)
        assert text.tokenizer.encode("a b").ids == [5, 6]
        assert (text.eos_ids, text.chat is not None) == ((2, 3) if whole else (2,), whole)
    (tmp_path / "chat.jinja").write_text("{{ messages | length }}\r\n{{ eos_token }}", "utf-8-sig")
    text = with_options(own, VOCAB, tokenizer=words(), eos_ids=np.array([4]), chat_template=tmp_path / "chat.jinja")
    assert (
        text.eos_ids == (4,)
        and render_chat(text.chat, Conversation.of([{"role": "user", "content": "a"}])) == "1\n<pad>"
    )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tokenizer": 7}, "not int"),
        ({"tokenizer": "absent.json"}, "cannot read absent.json"),
        ({"tokenizer": hf.ByT5Tokenizer()}, "only in Python"),
        ({"tokenizer": words(), "vocab_size": 9}, "ids up to 12"),
        ({"eos_ids": [VOCAB]}, "ids are 0 to 60"),
        ({"eos_ids": "</s>"}, "must be token ids"),
        ({"chat_template": "{{ messages }}"}, "needs a tokenizer"),
        ({"tokenizer": words(), "chat_template": "absent.jinja"}, "neither a file"),
        ({"tokenizer": words(), "chat_template": "{% for m in messages %}"}, "not valid Jinja"),
    ],
)
def test_a_wrong_text_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        with_options(Text(), **{"vocab_size": VOCAB} | options)


def save_processor(folder, nested=False, **settings):
    fields = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}} | settings
    name, content = ("processor", {"image_processor": fields}) if nested else ("preprocessor", fields)
    (folder / f"{name}_config.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    "settings",
    [
        {"image_mean": 0.3, "image_std": [0.2, 0.3, 0.4], "resample": 3},
        {"nested": True, "rescale_factor": 1 / 127.5, "resample": 1},
        {"do_rescale": False, "do_normalize": False, "resample": 0, "size": 32},
    ],
)
def test_vit_keeps_its_function_from_the_image_file_on(settings, tmp_path):
    theirs = vit()
    theirs.save_pretrained(tmp_path, save_original_format="nested" in settings)
    save_processor(tmp_path, **settings)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))
    image.save(tmp_path / "x.png")
    pixels = hf.AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt").pixel_values.float()
    ours = load_model(tmp_path)
    np.testing.assert_allclose(read_image(tmp_path / "x.png", VisionTask(ours, 1).image), pixels, 1e-5, 1e-5)
    close(ours(pixels), theirs(pixels).logits)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"size": {"shortest_edge": 32}}, "shortest_edge"),
        ({"size": 40, "do_center_crop": True, "crop_size": 32}, "does more than resize"),
        ({"image_processor_type": "MobileViTImageProcessor", "do_center_crop": False}, "does more than resize"),
    ],
)
def test_other_image_processing_is_refused_by_name(settings, message, tmp_path):
    vit().save_pretrained(tmp_path)
    save_processor(tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)
