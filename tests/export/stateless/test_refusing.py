"""Where the module raises, the bundle refuses that request. Where it answers, the bundle gives the same."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.export import export
from mdha.runtime import load
from mdha.runtime.backends.onnx import open_session, session_options
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.bundle.migrations import migrate_divisions
from mdha.runtime.graph.editing import Builder
from mdha.runtime.server.batching import BatchWorker, _Job
from mdha.runtime.server.metrics import Metrics
from mdha.runtime.server.settings import Settings
from mdha.runtime.server.workers import Client
from tests.export.stateless.user_modules import Fn, assert_alike, exported
from tests.support.models import close

slow = pytest.mark.slow
LOWEST = -(2**63)


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 4), nn.Linear(4, 4)

    def forward(self, x, word, place, column, kind, slot, total, count):
        assert (x > -50).all(), "too low"
        if word.max() > 7:
            raise ValueError("reserved")
        x = self.head(x) + self.words(word + 1)[:, None]
        picked = x[torch.arange(x.shape[0]), place] + x[:, 0].gather(1, column[:, None]) + F.one_hot(kind, 4)
        halves = torch.div(total, 2, rounding_mode="trunc")
        return {"picked": picked.scatter(1, slot[:, None], 3.0), "whole": total // count + total % count - halves}


def request(**changes):
    given = {"word": 2, "place": 4, "column": 1, "kind": 3, "slot": 0, "total": 17, "count": 5} | changes
    x = torch.randn(1, 5, 4) + given.pop("shift", 0)
    return {"x": x} | {name: torch.tensor([number]) for name, number in given.items()}


def export_picky(path, **options):
    rows = request(), request(word=5, place=1, column=3, kind=0, slot=2, total=40, count=3)
    example = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    export(module := Picky(), path, example_inputs=example, max_length=12, max_batch=4, **options)
    return module


@pytest.fixture(scope="module")
def picky(tmp_path_factory):
    return export_picky(path := tmp_path_factory.mktemp("picky") / "b"), path


REFUSED = [
    ({"shift": -99}, r"test_refusing.py:\d+: assert \(x > -50\)"),
    ({"word": 8}, r"if word.max\(\) > 7"),
    ({"word": -2}, "index is out of range.*self.words"),
    *(({"place": place}, "index is out of range.*place") for place in (5, -6, 2**40)),
    *(({name: n}, f"index is out of range.*{name}") for name in ("column", "slot") for n in (-1, 4)),
    *(({"kind": kind}, "one_hot") for kind in (-1, 4)),
    ({"count": 0}, "divided by zero"),
]
ANSWERED = [{"word": -1}, {"word": 7}, {"place": -5}, {"total": -17}, {"count": -1}, {"total": 2**60 + 3}]


@pytest.mark.parametrize("backend", ["cpu", "tensorrt stand-in"])
def test_checks_indices_and_divisors_are_judged_as_the_module_judges_them(picky, prepare, backend):
    module, path = picky
    with load(path, prepare(path, backend)) as model:
        for changes, cause in REFUSED:
            with pytest.raises((AssertionError, ValueError, IndexError, RuntimeError)):
                module(**request(**changes))
            with pytest.raises(InputError, match=cause):
                model.run(**request(**changes))
        for changes in ANSWERED:
            assert_alike(model, module, **request(**changes))
        assert model.run(**request(total=LOWEST, count=-1))["whole"] == LOWEST // 2


@slow
@pytest.mark.parametrize(("precision", "target"), [("fp16", "tensorrt"), ("int8", "cpu")])
def test_refusals_survive_rounding(tmp_path, precision, target):
    export_picky(tmp_path / "b", precision=precision, target=target)
    with load(tmp_path / "b", "cpu") as model:
        for changes, cause in REFUSED:
            with pytest.raises(InputError, match=cause):
                model.run(**request(**changes))


def test_a_refused_request_fails_alone_when_it_was_merged_with_others(tmp_path):
    def unless_low(self, x):
        assert x.min() > -50
        return self.linear(x)

    exported(module := Fn(unless_low), tmp_path / "b")
    assert open_bundle(tmp_path / "b").manifest.independent_rows
    inputs = [torch.randn(1, 3, 4) + shift for shift in (0, -99, 1)]
    with load(tmp_path / "b", "cpu") as model:
        worker = BatchWorker("m", model.engine, Metrics(list, list), Settings(bundles=[tmp_path / "b"]))
        worker._waiting.extend(jobs := [_Job({"x": x.numpy()}, Client(1)) for x in inputs])
        worker._work()
    assert isinstance(jobs[1].result.exception(), InputError)
    for index in (0, 2):
        close(jobs[index].result.result()["output"], module(inputs[index]))


class Matching(nn.Module):
    def forward(self, signal, pattern):
        if pattern.shape[1] > signal.shape[1]:
            raise ValueError("the pattern is too long")
        return signal.mean(1) * pattern.mean(1)


def test_a_shape_at_which_the_module_raises_is_refused_and_no_other(tmp_path):
    example = {"signal": torch.randn(1, 7, 4), "pattern": torch.randn(1, 3, 4)}
    axes = {name: {1: f"{name}_length"} for name in example}
    export(Matching(), tmp_path / "b", example_inputs=example, dynamic_axes=axes, max_length=10)
    with load(tmp_path / "b", "cpu") as model:
        for signal, pattern in (
            (torch.randn(1, m, 4), torch.randn(1, n, 4)) for m in range(1, 11) for n in range(1, 11)
        ):
            if pattern.shape[1] <= signal.shape[1]:
                assert_alike(model, Matching(), signal=signal, pattern=pattern)
                continue
            with pytest.raises(InputError, match="its code raises where"):
                model.run(signal=signal, pattern=pattern)


@slow
def test_each_branch_keeps_its_own_checks(tmp_path):
    def checked_when_long(self, x):
        if x.shape[1] > 20:
            assert x.max() < 50
            return x * 2
        return x + 1

    exported(module := Fn(checked_when_long), tmp_path / "b")
    with load(tmp_path / "b", "cpu") as model:
        assert_alike(model, module, x=torch.full((1, 20, 4), 99.0))
        with pytest.raises(InputError, match=r"x\.max"):
            model.run(x=torch.full((1, 21, 4), 99.0))


@pytest.mark.parametrize(("kind", "expected"), [("Div", [LOWEST, -7, LOWEST // 2]), ("Mod", [0, 0, 0])])
def test_a_graph_of_an_older_format_divides_the_lowest_integer_by_minus_one(tmp_path, kind, expected):
    op, inputs = Builder(), [ir.val(name, ir.DataType.INT64, [3]) for name in "ab"]
    result = op(kind, *inputs)
    op.name_nodes("old")
    result.type = inputs[0].type
    model = ir.Model(ir.Graph(inputs, [result], nodes=op.nodes, opset_imports={"": 24}, name="old"), ir_version=10)
    migrate_divisions(model)
    session = open_session(model, session_options(model, tmp_path, 1), ["CPUExecutionProvider"])
    assert session.run(None, {"a": np.array([LOWEST, 7, LOWEST]), "b": np.array([-1, -1, 2])})[0].tolist() == expected
