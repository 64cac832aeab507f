"""Whatever is causal gets a cache, however it is spelled, and lands on the composite ops."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

from mdha.export import assert_parity, export
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from tests.export.decoder import decoders
from tests.export.decoder.checks import IDS, follows_its_full_pass, generator, operators
from tests.export.decoder.decoders import (
    BLOCK,
    LAYERS,
    VOCAB,
    WIDTH,
    Apply,
    Attention,
    NanoPrimer,
    Stack,
    TimeFirst,
    Translator,
)
from tests.support.bundles import mdha
from tests.support.models import close, ids, randomised

ATTENTIONS = [name for name, (_, ops) in LAYERS.items() if "Attention" in ops]


def check_layers(names, path, seed=0):
    module = Stack(*(nn.Sequential(nn.LayerNorm(WIDTH), LAYERS[name][0]()) for name in names))
    report = generator(module, path)
    found, wanted = operators(path), " ".join(LAYERS[name][1] for name in names).split()
    assert [found[op] for op in ("CausalConv", "Rotary", "Attention")] == [
        wanted.count(op) for op in ("CausalConv", "Rotary", "Attention")
    ]
    with load(path, "cpu", threads=1) as model:
        follows_its_full_pass(model, module, seed)
    return report


def test_each_spelling_of_a_window_is_one_convolution(tmp_path):
    check_layers([name for name in LAYERS if name not in ATTENTIONS], tmp_path / "bundle")
    assert operators(tmp_path / "bundle")["Gelu"] == 1
    assert any(spec.initial != 0 for spec in open_bundle(tmp_path / "bundle").manifest.state)


@pytest.mark.slow
def test_each_kind_of_attention_keeps_its_cache_in_place_on_the_fused_kernel(tmp_path, prepare):
    names = [name for name in ATTENTIONS if name != "differential"]
    report = check_layers(names, tmp_path / "bundle")
    assert not any("onnxruntime's kernel" in note for note in report.notes)
    with load(tmp_path / "bundle", "cpu") as model:
        assert model.engine.backend.rewrites["fused attentions"] == len(names)
    assert open_bundle(tmp_path / "bundle").manifest.state[0].shape[0] == 1  # K before `repeat_interleave`
    assert_parity(tmp_path / "bundle", backend=prepare(tmp_path / "bundle", "cpu with stock kernels"), threads=1)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(24)])
def test_random_causal_modules_match_their_full_pass(seed, tmp_path):
    check_layers([*random.Random(seed).sample(list(LAYERS), 3), *["differential"] * (not seed)], tmp_path / "b", seed)


@pytest.fixture(scope="module")
def nano(exported):
    options = {"example_inputs": {"idx": IDS}, "task": "generate", "max_batch": 4, "eos_ids": [3]}
    return exported("nano", lambda: randomised(NanoPrimer()), **options)


def test_nanogpt_gives_every_positions_logits_and_its_own_limit(nano):
    tokens = torch.tensor([ids(BLOCK, vocab=VOCAB)])
    with load(nano.path, "cpu") as model:
        close(model.logits(tokens[0]), nano.model(tokens, tokens)[0][0])
    manifest = open_bundle(nano.path).manifest
    assert (manifest.limits.max_length, manifest.text.eos_ids) == (BLOCK, [3])
    assert [(spec.role, spec.layer, spec.module) for spec in manifest.state[3:]] == [
        ("conv", 1, "h.1.dconv.0"),
        ("key", 1, "h.1"),
        ("value", 1, "h.1"),
    ]
    assert "against the module's own forward pass (NanoPrimer)" in nano.report.verdict()


def test_nanogpt_gives_the_graph_of_our_own_class(nano, tiny):
    theirs, ours = operators(nano.path), operators(tiny.path)
    assert {op for op in theirs | ours if theirs[op] != ours[op]} <= {"Transpose", "Add"}  # its tied, plain head


def test_a_fault_is_named_by_the_users_module_path(nano, tmp_path):
    from mdha.export import verify
    from tests.export.verification.faults import GRAPH_FAULTS
    from tests.support.bundles import edited

    report = verify(edited(nano.path, tmp_path / "b", GRAPH_FAULTS["convolution_state_dropped"][0]).path)
    assert "layer 1, convolution" in report.verdict() and "h.1.dconv" in report.verdict()


def test_time_first_layers_with_a_mask_argument(tmp_path):
    module, mask = TimeFirst(), nn.Transformer.generate_square_subsequent_mask
    generator(module, tmp_path / "b", example_inputs={"src": IDS.T, "mask": mask(9)}, max_length=None)
    tokens = ids(BLOCK, vocab=VOCAB)
    with load(tmp_path / "b", "cpu") as model:
        close(model.logits(tokens), module(torch.tensor(tokens)[:, None], mask(BLOCK))[:, 0])


@pytest.mark.slow
def test_an_encoder_decoder_computes_its_source_once(tmp_path):
    module = Translator()
    generator(module, tmp_path / "b", example_inputs={"src": IDS, "tgt": IDS[:, :5]})
    source, tokens = ids(7, vocab=VOCAB + 5), ids(6, vocab=VOCAB)
    with load(tmp_path / "b", "cpu") as model:
        close(model.logits(tokens, source=source), module(torch.tensor([source]), torch.tensor([tokens]))[0])


class Remembers(nn.Module):
    """It reads a buffer into Python, keeps a table from its longest call so far, and fails on one token."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(2))
        self.table = None

    def forward(self, x):
        length, shift = x.shape[1], self.shift.item()
        if self.table is None or self.table.shape[0] < length:
            self.table = decoders.angles(length, 2 * WIDTH).sin()
        return self.table[:length] + (nn.functional.pad(x, (0, 0, 2, -2)) if shift > 1 else x)


def test_a_module_that_was_run_before_and_reads_its_buffers(tmp_path):
    module = Stack(Remembers())
    module(IDS)
    generator(module, tmp_path / "b")
    with load(tmp_path / "b", "cpu") as model:
        follows_its_full_pass(model, module, 0)


def test_a_branch_on_the_length_whose_sides_agree(tmp_path):
    def mask(far):
        return (far >= 0) & (far < 14) if far.shape[0] > 14 else far >= 0

    module = Stack(Attention(mask=mask))
    generator(module, tmp_path / "b")
    with load(tmp_path / "b", "cpu") as model:
        follows_its_full_pass(model, module, 0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8", "int8", "int4"])
def test_a_derived_model_takes_every_precision(precision, tmp_path):
    names = ["canon", "qk norm", "soft cap", "distance bias", "learned first row"]
    module = Stack(*(nn.Sequential(nn.LayerNorm(WIDTH), LAYERS[name][0]()) for name in names))
    assert generator(module, tmp_path / "b", precision=precision).passed


@pytest.mark.slow
def test_the_command_takes_a_training_checkpoint(tmp_path):
    module = randomised(Stack(Apply(decoders.canon, decoders.depthwise(4, padding=3))), 5)
    torch.save(
        {"state_dict": {f"model._orig_mod.{k}": x for k, x in module.state_dict().items()}}, tmp_path / "run.ckpt"
    )
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom tests.export.decoder.decoders import *\n"
        "def make(): return Stack(Apply(canon, depthwise(4, padding=3))), {'idx': torch.zeros(1, 4).long()}\n"
    )
    options = ["--task", "generate", "--weights", "run.ckpt", "--max-length", BLOCK, "--eos-id", 36]
    root = {"PYTHONPATH": __file__.rpartition("/tests/")[0]}
    result = mdha("export", "mine:make", "-o", "b", *options, cwd=tmp_path, env=os.environ | root)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "b" / "manifest.json").read_text())["text"]["eos_ids"] == [36]
    with load(tmp_path / "b", "cpu") as model:
        close(model.logits(IDS[0]), module(IDS)[0])


def test_a_long_case_with_a_wide_vocabulary_never_holds_all_its_logits(monkeypatch, tmp_path):
    monkeypatch.setattr("mdha.export.decoder.reference._MOST_LOGITS", 100 * VOCAB)
    module, rows = Stack(Apply(decoders.canon, decoders.depthwise(4, padding=3))), set()
    module.head.register_forward_hook(lambda _, x, y: None if torch.compiler.is_exporting() else rows.add(y.shape[1]))
    assert export(
        randomised(module), tmp_path / "b", example_inputs={"idx": IDS}, task="generate", max_length=900
    ).passed
    assert max(rows) == 256  # the text, which is scored whole


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "decoder(layers=1, vocab_size=128000, max_length=32768)",
        "tiny('llama', num_hidden_layers=1, vocab_size=128000, max_position_embeddings=32768)",
    ],
    ids=["ours", "with a mask in its trace"],
)
def test_32768_by_128000_exports_within_2_gb(model, tmp_path):
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (6 * 10**9,) * 2)\n"
        "from mdha.export import export; from tests.support.models import decoder\n"
        "from tests.export.decoder.families import tiny\n"
        f"export({model}, sys.argv[1], max_length=32768)\n"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "b"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) * 1024 < 2e9
