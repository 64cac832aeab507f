"""Labels, fingerprints, `compare` and JUnit reports."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch

from mdha.cli.compare import compare
from mdha.cli.verify import verify
from mdha.errors import BundleError, InputError, ParityError
from mdha.export import assert_parity, export
from mdha.export.verification.html_report import render_page
from mdha.runtime.bundle.files import open_bundle, seal
from mdha.runtime.diagnostics.describe import describe_bundle
from tests.runtime.server.test_reloading import second  # noqa: F401
from tests.support import models
from tests.support.bundles import copied, mdha, resealed

RELEASED = Path(__file__).parents[1] / "released/format-1/bundle"


class Classifier(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.linear = models.randomised(torch.nn.Linear(5, 7), seed)

    def forward(self, x):
        return {"logits": 3 * self.linear(x)}


@pytest.fixture(scope="module")
def classifiers(exported):
    options = {"example_inputs": {"x": torch.randn(2, 5)}, "label": "v7 <ü>"}
    return [exported(f"linear {n}", lambda n=n: Classifier(n), max_batch=4 + n, **options) for n in (0, 1)]


def compared(capsys, *paths, **options):
    compare(*paths, as_json=True, backend="cpu", threads=1, **options)
    return json.loads(capsys.readouterr().out)


def assert_figures(found, theirs, ours):
    p, q = (logits.detach().double().log_softmax(-1) for logits in (theirs, ours))
    assert found["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)
    assert found["top1_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())


def test_the_label_and_fingerprint_are_in_inspect_and_the_report(classifiers):
    report, facts = classifiers[0].report, describe_bundle(classifiers[0].path)
    assert facts["label"] == report.to_dict()["label"] == "v7 <ü>"
    assert facts["fingerprint"] == report.to_dict()["fingerprint"] != classifiers[1].report.fingerprint
    assert f"label v7 &lt;ü&gt;, fingerprint {facts['fingerprint']}" in render_page(report)


@pytest.mark.parametrize("label", ["two\nlines", "x" * 129, 7])
def test_a_label_is_one_short_line(tmp_path, label):
    with pytest.raises(InputError, match="--label"):
        export("demo", tmp_path / "bundle", label=label)


def test_a_repeated_export_has_the_same_fingerprint_whatever_its_label(classifiers, tmp_path):
    again = export(Classifier(0), tmp_path / "again", max_batch=4, example_inputs={"x": torch.randn(2, 5)})
    assert again.fingerprint == classifiers[0].report.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_another_process_and_source_folder_give_the_same_fingerprint(tmp_path, precision):
    (model := models.decoder(layers=1)).save(tmp_path / "saved")
    done = mdha("export", tmp_path / "saved", "-o", tmp_path / "a", "--precision", precision, "--json", "--label", "a")
    assert json.loads(done.stdout)["fingerprint"] == export(model, tmp_path / "b", precision).fingerprint


def test_the_fingerprint_follows_what_determines_results_and_nothing_else(tiny, tmp_path):
    manifest, before = open_bundle(tiny.path).manifest, tiny.report.fingerprint
    records = {"label": "x", "notes": ["y"], "source": "z", "tools": {}, "parity": {}}
    assert resealed(tiny.path, tmp_path / "records", **records).fingerprint == before
    ends = manifest.text.model_copy(update={"eos_ids": [3]})
    found = [before, resealed(tiny.path, tmp_path / "ends", text=ends).fingerprint]
    for name in ("tokenizer.json", "chat.json", "model.onnx.data"):
        with (copied(tiny.path, tmp_path / name) / name).open("ab") as file:
            file.write(b" ")
        found.append(seal(tmp_path / name, manifest).fingerprint)
    graph = onnx.load(copied(tiny.path, tmp_path / "graph") / "model.onnx", load_external_data=False)
    graph.graph.node[0].doc_string = graph.producer_version = "elsewhere"
    (tmp_path / "graph/model.onnx").write_bytes(graph.SerializeToString())
    assert seal(tmp_path / "graph", manifest).fingerprint == before
    next(node for node in graph.graph.node if node.op_type == "Add").op_type = "Sub"
    (tmp_path / "graph/model.onnx").write_bytes(graph.SerializeToString())
    assert len({*found, seal(tmp_path / "graph", manifest).fingerprint}) == 6


def test_a_released_bundle_keeps_its_fingerprint():
    assert open_bundle(RELEASED).fingerprint == "75c9d3e904e9"


def test_compare_gives_the_source_models_kl_and_agreement(tiny, second, tmp_path, capsys):  # noqa: F811
    ids = torch.randint(models.VOCAB, (2, 40), generator=torch.Generator().manual_seed(0))
    (tmp_path / "my ids.txt").write_text(" ".join(map(str, ids.flatten().tolist())) + "\r\n", "utf-8-sig")
    found = compared(capsys, tiny.path, second.path, inputs=tmp_path / "my ids.txt")
    assert_figures(found, tiny.model(ids), second.model(ids))
    for side, model in (("a", tiny.model), ("b", second.model)):
        loss = torch.nn.functional.cross_entropy(model(ids)[:, :-1].transpose(1, 2), ids[:, 1:])
        assert found[side]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert found["positions"] == 80 and found["a"]["context"] == found["b"]["context"]
    assert found["b"]["bytes"] == sum(x.stat().st_size for x in second.path.iterdir() if x.name != "manifest.json")


def test_compare_gives_a_stateless_models_kl_and_error(classifiers, tmp_path, capsys):
    np.savez(tmp_path / "x.npz", x=(x := torch.randn(11, 5)).numpy())
    paths = [bundle.path for bundle in classifiers]
    found = compared(capsys, *paths, inputs=tmp_path / "x.npz")
    assert_figures(found, *(bundle.model(x)["logits"] for bundle in classifiers))
    assert found["output_error"]["logits"] > 0.1 and found["a"]["latency_ms"] > 0
    assert compared(capsys, *reversed(paths))["kl"] > 0.1  # on recorded batches that the second must split


def test_compare_needs_no_torch_and_finds_a_bundle_equal_to_itself():
    done = mdha("compare", RELEASED, RELEASED, "--threads", 1, without=["torch", "transformers"])
    assert "KL of B from A: 0 nats" in done.stdout and "agreement: 100.00%" in done.stdout, done.stderr


def test_compare_refuses_models_that_are_not_alike(tiny, classifiers):
    with pytest.raises(InputError, match="differ in their kind"):
        compare(tiny.path, classifiers[0].path)


def test_junit_records_a_pass_a_failure_and_an_error_in_turn(classifiers, tmp_path):
    file, good = tmp_path / "parity.xml", classifiers[0]

    def counts():
        (suite,) = ElementTree.parse(file).getroot()
        return [int(suite.get(name)) for name in ("tests", "failures", "errors")]

    verify(good.path, junit=file, threads=1)
    recorded = assert_parity(good.path, threads=1).measurements  # The export ran some more, which it did not keep.
    assert counts() == [len(recorded), 0, 0] and good.report.fingerprint in file.read_text()
    wrong = copied(good.path, tmp_path / "wrong")
    (wrong / "model.onnx").write_bytes((classifiers[1].path / "model.onnx").read_bytes())
    with pytest.raises(BundleError):
        verify(wrong, junit=file)
    assert counts() == [1, 0, 1] and "altered" in file.read_text()
    seal(wrong, open_bundle(good.path).manifest)
    with pytest.raises(ParityError) as failed:
        verify(wrong, junit=file, threads=1)
    assert counts()[1:] == [sum(not x.passed for x in failed.value.report.measurements), 0]
    file.write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        verify(good.path, junit=file)
