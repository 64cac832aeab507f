"""Where a generator raises, its bundle refuses that request alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.export.tasks.select import Options, task_for
from mdha.runtime import load
from mdha.runtime.engine.settings import SamplingParams
from tests.export.capture.test_audit import Marked
from tests.export.decoder.checks import IDS, generator
from tests.export.decoder.decoders import BLOCK, VOCAB, WIDTH, distances, heads, merged, qkv
from tests.support.models import close, randomised

START, IMAGE, PAD = VOCAB, 30, 0
EXAMPLE = torch.tensor([[START, 4, 5, 6, 7, 8]])


class Strict(nn.Module):
    """It embeds a start id that it never predicts."""

    def __init__(self):
        super().__init__()
        self.embed, self.steps = nn.Embedding(VOCAB + 1, WIDTH), nn.Embedding(60, WIDTH)
        self.qkv, self.head = qkv(), nn.Linear(WIDTH, VOCAB)

    def forward(self, idx):
        if IMAGE in idx:
            raise ValueError("an image has no embedding")
        twos = (idx == 2).sum().item()
        assert twos <= 2, "at most two separators"
        x = self.embed(idx) + self.steps(idx - F.pad(idx, (1, 0), value=20)[:, :-1] + 33)
        assert torch.isfinite(x).all()
        mask = (distances(idx.shape[1]) >= 0) & (idx != PAD)[:, None, None]
        return self.head(x + merged(F.scaled_dot_product_attention(*map(heads, self.qkv(x).chunk(3, -1)), mask)))


@pytest.fixture(scope="module")
def strict(exported):
    options = {"example_inputs": {"idx": EXAMPLE}, "task": "generate", "max_length": BLOCK, "max_batch": 4}
    return exported("strict", lambda: randomised(Strict()), **options)


REFUSED = {
    "IMAGE in idx": [5, IMAGE, 6],
    "twos <= 2": [2, 5, 2, 6, 2],
    "outside a table of 60 rows": [5, 35],
    "starts with the padding id": [PAD, 5],
}


def test_each_back_end_refuses_what_the_module_does_and_answers_the_rest(strict, on_backend):
    model, tokens = on_backend(strict.path), [START, 9, PAD, 2, 2, 7]
    for cause, ids in REFUSED.items():
        if ids[0] != PAD:
            with pytest.raises((ValueError, AssertionError, IndexError)):
                strict.model(torch.tensor([ids]))
        for ask in (model.logits, model.generate, lambda ids: model.score([ids])):
            with pytest.raises(InputError, match=cause):
                ask(ids)
    close(model.logits(tokens), strict.model(torch.tensor([tokens]))[0], 2e-4)


def test_a_sequence_is_checked_whole_and_keeps_its_state_when_refused(strict):
    with load(strict.path, "cpu", threads=1) as model, model.sequence() as sequence:
        sequence.feed([2, 5, 2])
        with sequence.fork() as other, pytest.raises(InputError, match="twos"):
            other.feed([2])
        with pytest.raises(InputError, match="twos"):
            sequence.feed([6, 2])
        close(sequence.feed([PAD]), strict.model(torch.tensor([[2, 5, 2, PAD]]))[0, -1], 2e-4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_a_generated_id_that_the_module_refuses_ends_that_request_alone(strict, options):
    with load(strict.path, "cpu", threads=1) as model:
        engine, low = model.engine, dict.fromkeys([2, *range(20, VOCAB)], -100)
        engine.warm_up()
        bad = engine.request([9], SamplingParams(4, logit_bias={IMAGE: 100}, **options))
        good = engine.request([START, 9], SamplingParams(4, logit_bias=low, repetition_penalty=1.2))
        engine.submit(bad, good)
        while engine.busy:
            engine.tick()
        assert isinstance(bad.updates[-1].error, InputError)
        assert good.generated == model.generate([START, 9], 4, logit_bias=low, repetition_penalty=1.2).token_ids
        assert model.generate([9], 1, logit_bias={IMAGE: 100}).token_ids == [IMAGE]  # It is never fed.
        with pytest.raises(InputError, match=f"{START} has no probability"):
            model.score([[20, START]])


def task_of(change, example=EXAMPLE[:, 1:]):
    return task_for(randomised(Marked(change)), Options({"idx": example}, task="generate"), BLOCK, 4)


def starts_with_four(x, ids, parts):
    torch._assert(torch.equal(ids[:, 0], torch.full_like(ids[:, 0], 4)), "no start")
    return x


def within_range(x, ids, parts):
    if ids.min() < 1 or ids.max() >= 20:
        raise ValueError
    return x


def divides(x, ids, parts):
    return x * (100 // (ids - 9))[..., None]


def long_enough(x, ids, parts):
    assert ids.shape[1] >= 4
    return x


@pytest.mark.parametrize("change", [starts_with_four, within_range, divides, long_enough])
def test_the_checks_agree_with_the_module_on_random_rows(change):
    task, random, verdicts = task_of(change), np.random.default_rng(0), set()
    for _ in range(60):
        row = [int(random.choice([4, 5])), *random.integers(24, size=random.integers(6)).tolist()]
        try:
            raises = Marked(change)(torch.tensor([row])) is None
        except (AssertionError, ValueError, RuntimeError):
            raises = True
        assert bool(task._preconditions.failed(row, None)) == raises
        verdicts.add(raises)
    assert verdicts == {False, True}
    assert all(row.tokens[0] == 4 for case in task.cases() for row in case.rows) == (change is starts_with_four)


def test_a_check_on_what_the_layers_compute_is_refused_with_a_remedy():
    def change(x, ids, parts):
        assert parts.image(x).abs().max() < 1e4
        return x

    with pytest.raises(InputError, match=r"test_preconditions\.py.*check only while training"):
        task_of(change)


def test_a_check_of_which_a_trace_sees_half_is_refused(tmp_path):
    def change(x, ids, parts):
        if (ids == 30).any() and (ids == 31).any():
            raise ValueError
        return x

    with pytest.raises(InputError, match="would refuse ids that the model takes"):
        generator(Marked(change), tmp_path / "b", example_inputs={"idx": IDS.clamp(max=29)})


def test_a_table_for_each_range_of_ids(tmp_path):
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high, self.head = nn.Embedding(20, WIDTH), nn.Embedding(15, WIDTH), nn.Linear(WIDTH, VOCAB)

        def forward(self, idx):
            x = torch.zeros(*idx.shape, WIDTH)
            x[idx < 20], x[idx >= 20] = self.low(idx[idx < 20]), self.high(idx[idx >= 20] - 20)
            return self.head(x)

    generator(module := Split(), tmp_path / "b", example_inputs={"idx": IDS.clamp(max=34)})
    with load(tmp_path / "b", "cpu", threads=1) as model:
        close(model.logits(range(35)), module(torch.arange(35)[None])[0])
        with pytest.raises(InputError, match="outside a table of 15 rows"):
            model.logits([3, 35])
