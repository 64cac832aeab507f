"""What `mdha lower` writes is used here as its reader would: with the folder, numpy and the runtime alone."""

import json
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from benchmarks.handoff import manual
from mdha.errors import InputError, ParityError
from mdha.export import build
from mdha.runtime.graph.editing import append, nodes_of
from mdha.runtime.handoff import graphs
from mdha.runtime.handoff.folder import lower
from tests.export.decoder.test_preconditions import IMAGE, START, strict  # noqa: F401
from tests.export.stateless.test_refusing import picky, request  # noqa: F401
from tests.export.tasks.test_families import FAMILIES
from tests.runtime.backends.test_cuda_provider import tied
from tests.support.bundles import RELEASED, copied, mdha
from tests.support.models import close, full_pass, ids
from tests.support.replay import Replay

OLD = {f"{path.parent.name[:8]} {path.name}": path for path in sorted(RELEASED.parent.glob("*-kinds/*"))}
BUILT = ("format-2 alibi-fp16-tensorrt", "format-2 encoder-decoder-int4", "format-1 module-fp32")


def written(path, runtime, folder):
    lower(path, runtime, folder)
    return json.loads((folder / "interface.json").read_text())


def array(folder, spec):
    return np.fromfile(folder / spec["file"], spec["dtype"]).reshape(spec["shape"])


def check_description(folder, about):
    for graph in about["graphs"].values():
        model = onnx.load(folder / graph["file"], load_external_data=False)
        assert {node.domain for node in model.graph.node} <= {"", "com.microsoft"}
        for side, key, values in (("inputs", "name", model.graph.input), ("outputs", "output", model.graph.output)):
            types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type).name for x in values}
            state = {x[key]: x["dtype"] for x in graph["state"] if x[key]}
            assert types == {x["name"]: x["dtype"] for x in graph[side]} | state
            assert about["kind"] == "module" or not any("source module" in x["meaning"] for x in graph[side])


def check_samples(folder, about, runners):
    specs = about["graphs"]["model"]["state"]
    state = {x["name"]: np.full([1, *x["shape"][1:]], x["initial"], x["dtype"]) for x in specs}
    assert len(about["samples"]) >= 2
    for sample in about["samples"]:
        graph, inputs = about["graphs"][sample["graph"]], {x: array(folder, at) for x, at in sample["inputs"].items()}
        inputs |= state if graph["state"] else {}
        for name, sizes in graph["profiles"][sample["profile"]].items():
            assert np.all(
                np.less_equal(sizes["min"], inputs[name].shape) & np.less_equal(inputs[name].shape, sizes["max"])
            )
        found = runners[sample["graph"]](inputs)
        assert sample["outputs"].keys() == {x["name"] for x in graph["outputs"]} - {"top_ids"}
        for name, spec in sample["outputs"].items():
            np.testing.assert_allclose(found[name], array(folder, spec), spec["rtol"], spec["atol"], strict=True)
        for spec in graph["outputs"]:
            assert all(
                isinstance(x, str) or x == y for x, y in zip(spec["shape"], found[spec["name"]].shape, strict=True)
            )
        for spec in specs:
            if (new := found.get(spec["output"] or spec["name"])) is not None:
                state[spec["name"]][:, :, : new.shape[2]] = new


def on_onnxruntime(folder, about):
    def runner(session):
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    return {name: runner(session) for name, session in manual()["Model"](folder, 1).sessions.items()}


@pytest.mark.parametrize("name", OLD)
def test_each_kind_and_format_gives_its_samples_on_stock_onnxruntime(name, tmp_path):
    about = written(OLD[name], "onnxruntime", tmp_path)
    check_description(tmp_path, about)
    check_samples(tmp_path, about, on_onnxruntime(tmp_path, about))


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in BUILT)) for x in OLD])
def test_tensorrt_builds_from_the_written_profiles_and_its_network_gives_the_samples(name, tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    about, logger, replays = written(OLD[name], "tensorrt", tmp_path), trt.Logger(trt.Logger.ERROR), {}
    check_description(tmp_path, about)
    for title, graph in about["graphs"].items():
        builder = trt.Builder(logger)
        network, config = builder.create_network(0), builder.create_builder_config()
        parser = trt.OnnxParser(network, logger)
        assert parser.parse_from_file(str(tmp_path / graph["file"]))
        for shapes in graph["profiles"]:
            profile = builder.create_optimization_profile()
            for tensor, sizes in shapes.items():
                profile.set_shape(tensor, sizes["min"], sizes["opt"], sizes["max"])
            config.add_optimization_profile(profile)
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        replays[title] = Replay(trt, SimpleNamespace(builder=builder, network=network, parser=parser))
        assert set(replays[title].aliases) == {x["output"] for x in graph["state"] if x["aliased"]}
        assert builder.build_serialized_network(network, config) is not None
    check_samples(tmp_path, about, replays)


def test_the_trtexec_command_has_each_profile(tiny, tmp_path):
    graph = written(tiny.path, "tensorrt", tmp_path)["graphs"]["model"]
    assert graph["trtexec"] in (tmp_path / "build.sh").read_text().splitlines()
    words, profiles = shlex.split(graph["trtexec"]), []
    assert words[:2] == ["trtexec", "--onnx=model.onnx"] and "--noTF32" in words
    for flag, _, value in (word.partition("=") for word in words):
        if flag == "--profile":
            assert int(value) == len(profiles)
            profiles.append({})
        for name, shape in (part.split(":") for part in value.split(",") if flag.endswith("Shapes")):
            profiles[-1].setdefault(name, {})[flag[2:5]] = [int(size) for size in shape.split("x")]
    assert profiles == graph["profiles"] and len(profiles) > 1


def test_an_engines_record_has_the_same_description(tmp_path):
    build(path := copied(OLD["format-2 alibi-fp16-tensorrt"], tmp_path / "bundle"), archs=["sm89"])
    recorded = json.loads((path / "engines" / "rtx-sm89.json").read_text())["interface"]["model"]
    assert recorded.items() <= written(path, "tensorrt", tmp_path / "out")["graphs"]["model"].items()
    assert {"targets", "top_ids", "totals"} <= {x["name"] for x in recorded["inputs"] + recorded["outputs"]}


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("int8", 0.15)])
def test_the_manuals_loop_gives_the_modules_logits(tiny, exported, tmp_path, precision, tolerance):
    made, loop, tokens = tiny if precision == "fp32" else tied(exported, precision), manual(), ids(20)
    lower(made.path, "onnxruntime", tmp_path)
    sequence = loop["Sequence"](loop["Model"](tmp_path, 1))
    found = [sequence.feed(tokens[sequence.length : end]) for end in (7, 8, 9, 19, 20)]
    close(np.stack(found), full_pass(made.model, tokens)[[6, 7, 8, 18, 19]], tolerance)


def test_and_an_encoder_decoders(exported, tmp_path):
    made, loop = exported("encoder-decoder", FAMILIES["encoder-decoder"]), manual()
    source, tokens = ids(9, 1, vocab=33), ids(4)
    lower(made.path, "onnxruntime", tmp_path)
    sequence = loop["Sequence"](loop["Model"](tmp_path, 1), source)
    expected = made.model(torch.tensor([source]), torch.tensor([tokens]))[0]
    close(np.stack([sequence.feed([token]) for token in tokens]), expected)


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])
def test_a_generators_preconditions_come_along(strict, tmp_path, runtime):  # noqa: F811
    about = written(strict.path, runtime, tmp_path)
    check_description(tmp_path, about)
    graph = about["graphs"]["preconditions"]
    session = ort.InferenceSession(tmp_path / graph["file"], providers=["CPUExecutionProvider"])
    for tokens, causes in (([START, 9], 0), ([5, IMAGE, 6], 1)):
        (failed,) = session.run(["mdha.refused"], {"tokens": np.array([tokens])})
        assert sum("IMAGE in idx" in cause for cause in np.compress(failed, graph["checks"])) == causes


def test_a_modules_checks_come_along(picky, tmp_path):  # noqa: F811
    about = written(picky[1], "onnxruntime", tmp_path)
    check_description(tmp_path, about)
    check_samples(tmp_path, about, runners := on_onnxruntime(tmp_path, about))
    inputs, causes = {name: x.numpy() for name, x in request(word=8).items()}, []
    for name, graph in about["graphs"].items():
        if graph["checks"]:
            found = runners[name]({x["name"]: inputs[x["name"]] for x in graph["inputs"]})
            causes += np.compress(found["mdha.refused"], graph["checks"]).tolist()
    assert any("word.max() > 7" in cause for cause in causes)


def test_a_wrong_lowering_leaves_the_earlier_folder(tiny, tmp_path, monkeypatch):
    def wrongly(model, target, lower=graphs.lower_for_cpu):
        rewrites = lower(model, target)
        append(next(nodes_of(model, "MatMul")), "Neg")
        return rewrites

    before = written(tiny.path, "onnxruntime", folder := tmp_path / "out")
    monkeypatch.setattr(graphs, "lower_for_cpu", wrongly)
    with pytest.raises(ParityError, match="logits is off by"):
        lower(tiny.path, "onnxruntime", folder)
    assert json.loads((folder / "interface.json").read_text()) == before and list(tmp_path.iterdir()) == [folder]


def test_the_command_needs_no_torch_and_replaces_only_its_own(demo, tmp_path):
    result = mdha(
        "lower", demo, "--for", "tensorrt", "-o", folder := tmp_path / "out", without=["torch", "tensorrt_rtx"]
    )
    assert result.returncode == 0, result.stderr
    assert (folder / "tokenizer.json").read_bytes() == (demo / "tokenizer.json").read_bytes()
    small = shutil.copytree(OLD["format-1 module-fp32"], tmp_path / "bundle")
    lower(small, "onnxruntime", folder)
    assert not (folder / "build.sh").exists()
    (folder / "model.engine").write_text("the user's")
    for target in (folder, small, small / "inside"):
        with pytest.raises(InputError, match="choose another path"):
            lower(small, "onnxruntime", target)
    assert (folder / "model.engine").exists()
