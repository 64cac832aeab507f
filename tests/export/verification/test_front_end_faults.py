"""Faults planted in the capture, the signature and rare ids. The reference shares none of them, so the gate fails."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from mdha import ParityError
from mdha.export.capture import module_copy, program
from mdha.export.capture.signature import Signature
from mdha.export.tasks.generate import GenerateTask
from mdha.export.tasks.select import Options, task_for
from mdha.models import load_model
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.parity.cases import load_cases
from tests.export.capture.test_audit import Marked
from tests.export.decoder.checks import generator
from tests.export.decoder.decoders import WIDTH, Apply, Stack
from tests.support.models import randomised

LARGE, NAMED, OUTLYING = 9000, 7321, 5432


def pooled(x):
    return F.max_pool1d(F.pad(x.mT, (2, 0)), 3, 1).mT


def a_wrong_patch(monkeypatch):
    monkeypatch.setattr("mdha.export.capture.patches._max_pool1d", lambda x, *_, **__: F.avg_pool1d(x, 3, 1))
    return Stack(Apply(pooled))


def a_wrong_decomposition(monkeypatch):
    def without_the_mean(x, weight, bias, mean, *rest):
        return program._batch_norm(x, weight, bias, 0 * mean, *rest)

    table = program._decompositions() | {torch.ops.aten._native_batch_norm_legit_no_training.default: without_the_mean}
    monkeypatch.setattr(program, "_decompositions", lambda: table)
    norm = nn.BatchNorm1d(WIDTH)
    norm.running_mean += 0.5
    return Stack(Apply(lambda x, norm: norm(x.mT).mT, norm))


def a_weight_fixed_wrongly(monkeypatch):
    def fix(part, plain=module_copy._fix_weights):
        if hasattr(part, "parametrizations"):
            plain(part)
            part.weight.data *= 1.01

    monkeypatch.setattr(module_copy, "_fix_weights", fix)
    return Stack(weight_norm(nn.Linear(WIDTH, WIDTH)))


@pytest.mark.parametrize("plant", [a_wrong_patch, a_wrong_decomposition, a_weight_fixed_wrongly])
def test_a_fault_in_the_capture(plant, monkeypatch, tmp_path):
    with pytest.raises(ParityError, match="logits"):
        generator(plant(monkeypatch), tmp_path / "b")


def test_a_fault_in_the_signature_is_caught_by_the_users_own_call(monkeypatch, tmp_path):
    logits = Signature.logits
    monkeypatch.setattr(Signature, "logits", lambda self, module, rows: logits(self, module, [rows[0] // 2]))
    with pytest.raises(ParityError, match="case 'your own call'") as failure:
        generator(Stack(), tmp_path / "b")
    assert {x.case for x in failure.value.report.measurements if not x.passed} <= {"your own call", "all"}


class Large(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(LARGE, 8), nn.Linear(8, LARGE)

    def forward(self, idx):
        return self.head(self.embed(idx) * torch.where(idx == NAMED, 2.0, 1.0)[..., None])


@pytest.fixture(scope="module")
def large():
    module = randomised(Large())
    module.embed.weight.data[OUTLYING] *= 30
    example = {"idx": torch.tensor([[11, 22, 33, 44]])}
    return task_for(module, Options(example, task="generate"), 128, 4)


@pytest.mark.parametrize("use", ["cases", "calibration"])
def test_a_large_vocabulary_is_tried_on_its_named_outlying_and_highest_ids(large, use):
    fed = {token for case in getattr(large, use)() for row in case.rows for token in row.tokens[:-1]}
    assert {NAMED - 1, NAMED, NAMED + 1, OUTLYING, 0, LARGE - 1} <= fed


def test_a_fault_in_one_row_of_a_small_vocabulary_that_prose_never_reads(monkeypatch, tmp_path):
    def trace(task, plain=GenerateTask.trace):
        graphs = plain(task)
        table = graphs["model"].model.graph.initializers["embed.weight"]
        values = table.const_value.numpy().copy()
        values[201] = np.roll(values[201], 1)
        table.const_value = ir.tensor(values, name=table.name)
        return graphs

    monkeypatch.setattr(GenerateTask, "trace", trace)
    with pytest.raises(ParityError, match="case 'every id"):
        generator(Marked(lambda x, *_: x, 256), tmp_path / "b", tokenizer=load_model("demo").tokenizer)


def test_no_case_that_the_bundle_keeps_holds_the_example(tmp_path):
    secret = [31, 4, 15, 9, 26, 5, 35, 8]
    report = generator(Stack(), tmp_path / "b", example_inputs={"idx": torch.tensor([secret])})
    assert "your own call" in {x.case for x in report.measurements}
    kept = [row.tokens for case in load_cases(open_bundle(tmp_path / "b")) for row in case.rows]
    assert not any(str(secret[:4])[1:-1] in str(tokens) for tokens in kept)
