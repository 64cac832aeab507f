"""Banned values are compared as a set, and hide no error in the rest. Integers are compared as integers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mdha import BackendError
from mdha.export import assert_parity, export
from mdha.export.verification.two_bundles import compare_bundles
from mdha.runtime import load
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.parity.cases import Case, Row
from mdha.runtime.parity.compare import Comparison
from mdha.runtime.parity.metrics import sketch_errors
from mdha.runtime.parity.recorder import Recorder
from mdha.runtime.parity.report import Report
from mdha.runtime.parity.tolerances import tolerances_for
from tests.export.verification.faults import before, change
from tests.support.bundles import edited
from tests.support.models import randomised

LOWEST = float(np.finfo(np.float32).min)
BANS = [-np.inf, -1e9, -1e4, LOWEST]
SIZE = 40


def passes(case, record, theirs, ours, precision="fp32"):
    def results(values):
        record(recorder := Recorder(case), values)
        return recorder.results()

    case.expected = {}
    backend = SimpleNamespace(name="", simulated=False, quantises_activations=False)
    backend.manifest = SimpleNamespace(state=[], stages=[], routes=[], reference=SimpleNamespace(logits_only=False))
    with np.errstate(all="ignore"):
        case.expected["source"] = results(theirs)
        comparison = Comparison(backend, [case], [results(ours)], tolerances_for(precision, {}))
    comparison.add_to(report := Report(precision, {}))
    return report.passed


def logits_pass(*values):
    case = Case("", [Row([0, 1, 299, 3, 4], [4], [0, 1, 2, 3], [])])
    return passes(case, lambda recorder, x: recorder.logits(0, 0, x), *values)


def output_passes(*values):
    return passes(Case(""), lambda recorder, x: recorder.output("y", x, classes=False), *values)


def but(values, place, value):
    values = values.copy()
    values[place] = value
    return values


@pytest.mark.parametrize("check", [logits_pass, output_passes])
@pytest.mark.parametrize("share", [0.02, 0.95])
@pytest.mark.parametrize("ban", BANS)
def test_bans_are_a_set_and_scale_no_error(ban, share, check):
    random = np.random.default_rng(0)
    banned = random.random((4, 300)) < share
    banned[:, 7], banned[:, 299] = False, True
    theirs = np.where(banned, ban, random.normal(size=banned.shape)).astype(np.float32)
    assert check(theirs, theirs + np.float32(1e-6))
    with np.errstate(over="ignore"):
        assert check(theirs, theirs.astype(np.float16).astype(np.float32), "fp16")
    assert not check(theirs, but(theirs, (2, 7), theirs[2, 7] + 0.05))
    assert not check(theirs, but(theirs, (2, 7), ban), "int4")
    for lifted in (-30, np.nan, np.inf):
        assert not check(theirs, but(theirs, (2, 299), lifted), "int4")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_no_distribution_fail_even_against_themselves(value):
    logits = but(np.ones((4, 300), np.float32), (1, 5), value)
    assert not logits_pass(logits, logits)


def test_large_values_that_are_no_bans_are_still_compared():
    prices = np.array([3e5, 2, 1, -4e5], np.float32)
    assert output_passes(prices, prices * np.float32(1.00001))
    assert not any(output_passes(prices, but(prices, at, x)) for at, x in [(0, 2e5), (0, np.inf), (3, -3e5), (1, 3)])


@pytest.mark.parametrize("ban", BANS)
def test_bans_in_state_scale_no_error(ban):
    rows = [Row([0] * 4, [1, 2], [], [0, 1, 2]), Row([0] * 3, [2, 0], [], [0, 1])]
    state = np.random.default_rng(0).normal(size=(5, 12)).astype(np.float32)
    state[[0, 2, 4], [3, 9, 1]] = ban
    case = Case("", rows)

    def traced(values, parts):
        recorder = Recorder(case)
        for row, start, part in parts:
            recorder.tokens("key", row, start, values[part])
        return recorder.results()

    def worst(values):
        ours = traced(values, [(0, 0, slice(0, 1)), (1, 0, slice(3, 5)), (0, 1, slice(1, 3))])
        return sketch_errors(source.traces["key"], ours.traces["key"], 0).max()

    source = case.expected["source"] = traced(state, [(0, 0, slice(0, 3)), (1, 0, slice(3, 5))])
    assert worst(state) == 0
    assert worst(but(state, (4, 2), 3)) > 0.05 and worst(but(state, (4, 1), 0)) > 0.05


def test_integers_are_exact_in_fp32_and_may_flip_now_and_then_below_it():
    ids = 2**40 + np.arange(200)
    one, many = but(ids, 5, ids[6]), ids + (np.arange(200) < 40)
    assert output_passes(ids, ids) and not output_passes(ids, one)
    assert output_passes(ids, one, "int8") and not output_passes(ids, many, "int8")
    assert not output_passes(ids % 2 == 0, one % 2 == 0) and not output_passes(ids, ids[1:], "int8")
    pixels = np.arange(200, dtype=np.uint8)
    assert output_passes(pixels, pixels + 1, "int8") and not output_passes(pixels, pixels[::-1], "int8")


class Banning(nn.Module):
    """After each id only the next three may come, and the last id never does."""

    def __init__(self, ban):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(SIZE, 32), nn.Linear(32, 96), nn.Linear(32, SIZE)
        self.taps = nn.Conv1d(96, 96, 3, groups=96)
        randomised(self)
        ahead = (torch.arange(SIZE) - torch.arange(SIZE)[:, None] - 1) % SIZE
        self.register_buffer("follows", torch.where(ahead < 3, 0, ban))
        self.ban = ban

    def forward(self, ids):
        x = self.embed(ids)
        mixed = self.taps(F.pad(self.qkv(x).transpose(1, 2), (2, 0))).transpose(1, 2)
        heads = F.scaled_dot_product_attention(*mixed.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4), is_causal=True)
        logits = self.head(x + heads.transpose(1, 2).flatten(2)) + self.follows[ids]
        return logits.masked_fill(torch.arange(SIZE) == SIZE - 1, self.ban)


OPTIONS = {"example_inputs": {"ids": torch.arange(16).view(2, 8)}, "task": "generate", "max_length": 24, "max_batch": 4}


def allowed(tokens):
    return SIZE - 1 not in tokens[1:] and all(1 <= step <= 3 for step in np.diff(tokens) % SIZE)


@pytest.fixture
def banning(exported):
    return exported("banning", lambda: Banning(-np.inf), **OPTIONS)


def test_a_model_with_bans_generates_and_scores(banning, on_backend):
    model, greedy = on_backend(banning.path, prefix_cache_bytes=2**20), [30]
    for _ in range(8):
        greedy.append(int(banning.model(torch.tensor([greedy]))[0, -1].argmax()))
    assert model.generate([30], 8).token_ids == greedy[1:] and model.engine.stats().cache_bytes
    results = model.generate_batch([[30]], 8, n=3, temperature=2, top_k=10, seed=0, repetition_penalty=1.5)
    results += model.generate_batch([[30]], 8, n=2, temperature=2, top_k=10, seed=0)
    results += model.generate_batch([[37]], 1, n=4, num_beams=4)
    assert all(allowed([first, *x.token_ids]) for first, x in zip([30] * 5 + [37] * 4, results, strict=True))
    (scores,) = model.score([[1, 2, 9, 10]])
    expected = banning.model(torch.tensor([[1, 2, 9]]))[0].log_softmax(1)[[0, 1, 2], [2, 9, 10]]
    np.testing.assert_allclose(scores, expected.detach(), atol=1e-4)
    ((_, update),) = model.engine.follow([model.engine.request([1], SamplingParams(1, logprobs=5))])
    assert json.loads(json.dumps(update.alternatives, allow_nan=False)).keys() == {"2", "3", "4"}


QUICK = [(-1e9, "int8", "cpu"), (LOWEST, "bf16", "cpu")]
FORMS = [(x, "cpu") for x in ("fp32", "fp16", "bf16", "int8", "int4", "fp8")] + [("int8", "tensorrt")]
SWEEP = [(ban, *form) for ban in BANS for form in FORMS]


@pytest.mark.parametrize(
    "ban, precision, target", [pytest.param(*x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in SWEEP]
)
def test_bans_survive_each_precision(ban, precision, target, tmp_path):
    report = export(module := Banning(ban), tmp_path / "b", precision, target=target, **OPTIONS)
    theirs = module(torch.tensor([[1, 5, 37, 2]]))[0].detach().numpy()
    with load(tmp_path / "b", "cpu", threads=1) as model:
        ours = model.logits([1, 5, 37, 2])
        beams = model.generate_batch([[37]], 1, n=4, num_beams=4)
    rest = theirs > -1e3
    assert (rest == (ours > -1e3)).all() and all(allowed([37, *x.token_ids]) for x in beams)
    assert np.abs(theirs[rest] - ours[rest]).max() < report.tolerances["error"] * np.ptp(theirs[rest])


def test_bans_are_recorded_and_compared_between_bundles(banning):
    assert_parity(banning.path, backend="cpu", threads=1)
    found = compare_bundles([banning.path] * 2, backend="cpu", threads=1)
    assert (found["kl"], found["top1_agreement"]) == (0, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_no_distribution_are_never_returned(tiny, tmp_path, value):
    edited(
        tiny.path, tmp_path / "b", lambda model: change(before(model, "logits", "Add"), 1, lambda x: but(x, 3, value))
    )
    with load(tmp_path / "b", "cpu", threads=1) as model, model.sequence() as sequence, np.errstate(invalid="ignore"):
        for call in (model.logits, sequence.feed, lambda ids: model.score([ids])):
            with pytest.raises(BackendError, match="not finite"):
                call([1, 2])
        assert sequence.length == 0
