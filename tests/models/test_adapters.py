"""Adapters as peft saves them, with peft's unmerged model as the oracle."""

import shutil

import peft
import pytest
import safetensors.torch
import torch

from mdha import InputError, ParityError
from mdha.export import export
from mdha.models import load_model
from mdha.models.huggingface import open_pretrained
from mdha.models.huggingface.adapters import merged
from mdha.runtime import load
from tests.models.test_huggingface import edit, fast, gpt2, llama
from tests.support.models import VOCAB, close, decoder, full_pass, ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = ids(12)


def tuned(base, folder, added=0, **options):
    """Saves `base`, and beside its folder an adapter with random values."""
    base.save_pretrained(folder / "base")
    base.name_or_path = str(folder / "base")
    if added:
        base.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"} | options)
    model = peft.get_peft_model(base, config)
    with torch.no_grad():
        for value in (x for x in model.parameters() if x.requires_grad):
            value.add_(torch.randn_like(value), alpha=0.2)
    model.save_pretrained(folder / "adapter")
    return model.eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(input_ids=torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize(
    "make, options",
    [
        (gpt2, {"fan_in_fan_out": True, "bias": "all"}),
        (llama, {"use_dora": True, "target_modules": "all-linear"}),
        (llama, {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 1}}),
        (llama, {"modules_to_save": ["lm_head", "embed_tokens", "model.norm"], "added": 3}),
        (llama, {"trainable_token_indices": [VOCAB, VOCAB + 1], "added": 2}),
        (llama, {"added": 2}),
        (gpt2, {"target_modules": ["lm_head"]}),
        (gpt2, {"target_modules": ["wte"], "added": 2}),
        (gpt2, {"fan_in_fan_out": True, "modules_to_save": ["wte"]}),
        (gpt2, {"fan_in_fan_out": True, "trainable_token_indices": [3]}),
    ],
)
def test_an_adapters_folder_is_merged_into_its_base(make, options, tmp_path):
    model, tokens = tuned(make(), tmp_path, **options), [*TOKENS, 3, VOCAB + options.get("added", 0) - 1]
    opened = open_pretrained(tmp_path / "adapter")
    assert not any("lora" in name for name in opened.module.state_dict())
    for ours in (opened.module, opened.unmerged):
        close(logits(ours, tokens), logits(model, tokens))


def test_an_adapter_beside_its_base_is_applied_once_and_brings_its_text(tmp_path):
    model = tuned(llama(), tmp_path)
    fast(eos_token="<|end|>").save_pretrained(tmp_path / "base")
    (tmp_path / "adapter/chat_template.jinja").write_text("{{ messages }}")
    edit(config := tmp_path / "adapter/adapter_config.json", base_model_name_or_path="base")
    config.write_text(config.read_text(), "utf-8-sig")
    text = open_pretrained(tmp_path / "adapter").text
    assert (text.template, text.eos_ids) == ("{{ messages }}", (2, 3))
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    close(full_pass(load_model(tmp_path / "base"), TOKENS), logits(model))


def test_a_peft_model_is_gated_unmerged_and_left_as_it_was(tmp_path, monkeypatch):
    model = tuned(llama(num_hidden_layers=1), tmp_path)
    expected, before = logits(model), {name: x.clone() for name, x in model.train().state_dict().items()}
    export(model, tmp_path / "bundle", max_length=16)
    assert model.training and before.keys() == model.state_dict().keys()
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    with load(tmp_path / "bundle", "cpu", threads=1) as bundle:
        close(bundle.logits(TOKENS), expected)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(ParityError):
        export(tmp_path / "adapter", tmp_path / "bundle", max_length=16)


def change_tensors(folder, change):
    change(tensors := safetensors.torch.load_file(file := folder / "adapter_model.safetensors"))
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, file)


class Marker:
    def __reduce__(self):
        return print, ("ran",)


def pickled(folder):
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"x": Marker()}, folder / "adapter_model.bin")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"base_model_name_or_path": "/absent/base"}, "base_model_name_or_path"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4, so it was trained on a changed base"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga, so it was trained on a changed base"),
        ({"new_trick": True}, "new_trick"),
        ({"peft_type": "NEW"}, "NEW"),
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["q_proj"]}, "fit nothing: .*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "no weights for .*k_proj"),
        ({"use_dora": True}, "no weights for .*magnitude"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        (lambda x: peft.PromptTuningConfig(num_virtual_tokens=2).save_pretrained(x), "PROMPT_TUNING"),
        (lambda x: change_tensors(x, lambda w: next(iter(w.values())).fill_(torch.nan)), "NaN"),
        (lambda x: (x / "adapter_model.safetensors").unlink(), "no adapter_model"),
        (pickled, "unsafe to load"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(change, message, tmp_path, capfd):
    tuned(llama(num_hidden_layers=1), tmp_path)
    folder = tmp_path / "adapter"
    change(folder) if callable(change) else edit(folder / "adapter_config.json", **change)
    capfd.readouterr()
    with pytest.raises(InputError, match=message):
        open_pretrained(folder)
    assert capfd.readouterr() == ("", "")


def test_an_adapter_beside_our_own_checkpoint_is_not_passed_over(tmp_path):
    decoder().save(tmp_path / "ours")
    peft.LoraConfig().save_pretrained(tmp_path / "ours")
    with pytest.raises(InputError, match="export the PeftModel"):
        load_model(tmp_path / "ours")


def test_a_peft_model_of_ones_own_module_merges_too():
    names = [name for name, part in decoder().named_modules() if isinstance(part, torch.nn.Linear)]
    model = peft.get_peft_model(decoder(), peft.LoraConfig(target_modules=names, init_lora_weights=False)).eval()
    plain, _ = merged(model)
    assert plain.config == decoder().config and not any("lora" in name for name in plain.state_dict())
    close(full_pass(plain, TOKENS), full_pass(model, TOKENS))
