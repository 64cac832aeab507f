"""transformers' models generate from their own code, and transformers is their reference."""

import json

import numpy as np
import pytest
import torch

from benchmarks.census import survey
from benchmarks.shrinking import shrunk
from mdha import InputError
from mdha.export import assert_parity, export
from mdha.models import load_model
from mdha.runtime import load
from tests.export.decoder.checks import operators
from tests.export.decoder.families import FAMILIES, tiny
from tests.support.models import close, ids

QUICK = ("llama", "lfm2")


@pytest.mark.parametrize("family", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in FAMILIES])
def test_a_folder_gives_transformers_greedy_tokens(family, tmp_path):
    module = tiny(family)
    module.save_pretrained(tmp_path / "folder")
    report = export(tmp_path / "folder", tmp_path / "bundle", max_length=40, max_batch=4)
    assert f"against transformers ({type(module).__name__}" in report.verdict()
    with load(tmp_path / "bundle", "cpu", threads=1) as model:
        for prompt in ([5], [3 + token for token in ids(11, vocab=50)]):
            theirs = module.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
            start = 1 if module.config.is_encoder_decoder else len(prompt)
            assert model.generate(prompt, 12).token_ids == theirs[0, start:].tolist()


def test_an_imported_model_pays_for_no_identity_taps_and_still_takes_counts(tmp_path):
    tiny("gpt2", num_hidden_layers=1).save_pretrained(tmp_path / "folder")
    report = export(load_model(tmp_path / "folder"), tmp_path / "bundle")
    manifest = json.loads((tmp_path / "bundle" / "manifest.json").read_text())
    assert "CausalConv" not in operators(tmp_path / "bundle") and "reimplementation" in report.verdict()
    assert [spec["role"] for spec in manifest["state"]] == ["key", "value"]
    assert "counts" in [spec["name"] for spec in manifest["graphs"]["model"]["inputs"]]
    assert "against transformers" in assert_parity(tmp_path / "bundle", tmp_path / "folder").verdict()


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_moe", *(pytest.param(x, marks=pytest.mark.slow) for x in ("kimi_linear", "falcon_h1", "jamba", "rwkv"))],
)
def test_a_hybrid_decodes_as_its_full_pass(family):
    _, found = survey(family)
    assert found["outcome"] == "decodes" and found["tuned"] == (family != "rwkv"), found


@pytest.mark.slow
def test_flan_t5_gives_transformers_greedy_tokens(tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name, prompt = "google/flan-t5-small", "Translate to German: The house is small, but the garden is wonderful."
    export(f"hf:{name}", tmp_path / "bundle", max_length=128)
    inputs = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    theirs = AutoModelForSeq2SeqLM.from_pretrained(name).generate(**inputs, max_new_tokens=40, do_sample=False)
    with load(tmp_path / "bundle", "cpu") as model:
        assert model.generate(prompt, 40).token_ids == theirs[0, 1:].tolist()


def test_sparse_attention_decodes_up_to_its_indexers_budget(tmp_path):
    module = shrunk("qwen4_text")
    for part in module.modules():
        part.token_budget = 16
    with pytest.raises(InputError, match=r"past 16 tokens its attention is sparse.*--max-length 16"):
        export(module, tmp_path / "bundle", max_length=17)
    assert any("past 16 tokens" in note for note in export(module, tmp_path / "bundle").notes)
    with load(tmp_path / "bundle", "cpu", threads=1) as model, model.sequence() as sequence, torch.no_grad():
        assert model.engine.manifest.limits.max_length == 16
        tokens = ids(16)
        close(np.stack([sequence.feed([x]) for x in tokens]), module(torch.tensor([tokens]), use_cache=False).logits[0])
