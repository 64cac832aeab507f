"""Each architecture exports, verifies, builds a real engine, and passes its cases on that engine's replay."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mdha import InputError
from mdha.export import assert_parity, export
from mdha.models import EncoderDecoder, EncoderDecoderConfig
from mdha.plugins import native
from mdha.runtime import load
from tests.support import models
from tests.support.bundles import graph_of
from tests.support.models import DECODERS, VOCAB, close, ids
from tests.support.oracle import Oracle

FAMILIES = {name: lambda options=options: models.decoder(**options) for name, options in DECODERS.items()} | {
    "encoder, hidden": lambda: models.encoder(positions="alibi", kernel_size=4, layers=1),
    "encoder, embedding": lambda: models.encoder(
        output="embedding", positions="rotary", encoder_taps="causal", layers=1
    ),
    "encoder, scores": lambda: models.encoder(output="scores", labels=["no", "yes"], pooling="first"),
    "encoder-decoder": lambda: models.encoder_decoder(norm_placement="post", source_vocab_size=33, encoder_layers=1),
    "vision": lambda: models.vision(activation="gelu"),
    "vision, convolutional": lambda: models.vision(attention="convolutional", kv_stride=2, layers=1),
}
BUILT_ALWAYS = ("llama-like", "encoder, scores", "vision, convolutional")


@pytest.fixture
def family(exported):
    return lambda name: exported(name, FAMILIES[name])


@pytest.mark.parametrize("backend", ["tensorrt stand-in", pytest.param("tensorrt", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in BUILT_ALWAYS)) for x in FAMILIES]
)
def test_it_builds_and_the_engines_network_passes_the_cases(family, prepare, name, backend):
    path = family(name).path
    report = assert_parity(path, backend=prepare(path, backend), threads=1)
    assert list(report.backends) == ["canonical", "tensorrt"]
    assert all(plan.stat().st_size > 10_000 for plan in path.glob("engines/*.engine"))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("backend", ["cpu", "cpu with stock kernels"])
def test_decoders_follow_the_formulas_through_the_runtime_on_the_tuned_path(family, prepare, name, backend):
    made, tokens = family(name), ids(12)
    assert_parity(made.path, backend=prepare(made.path, backend), threads=1)
    with load(made.path, "cpu", threads=1) as model, model.sequence() as sequence:
        close([sequence.feed([token]) for token in tokens], Oracle(made.model).logits(tokens))
        rewrites = model.engine.backend.rewrites
        packed = model.engine.backend.packed
    assert packed == (native.chosen_set() is not None)
    assert rewrites.get("fused attentions") == (None if name == "wide kernel, odd head size" and not packed else 2)
    unfused = name in ("plain transformer", "width-one kernel") or (name == "full convolution" and not packed)
    assert rewrites.get("fused convolutions") == (None if unfused else 2)


@pytest.mark.parametrize("name", ["encoder, hidden", "encoder, embedding", "encoder, scores"])
def test_a_padded_row_equals_the_row_alone(family, name):
    tokens = np.array([[*ids(4), -1, -1], [-1, *ids(2), -1, *ids(4)[2:]], [0] * 6])
    with load(family(name).path, "cpu") as model:
        (alone,) = model.run(tokens=[ids(4)]).values()
        (padded,) = model.run(
            tokens=tokens, padding_mask=tokens * np.array([[1], [1], [0]]) - [[0], [0], [1]] < 0
        ).values()
    assert np.isfinite(padded).all()
    for row in (0, 1):
        close(padded[row][tokens[row] >= 0] if alone.ndim == 3 else padded[row], alone[0])


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"tokens": [[VOCAB]]}, "ids are 0 to 60"),
        ({"tokens": [1, 2]}, "shape"),
        ({"tokens": [[0.5]]}, "int64"),
        ({"tokens": [[1] * 49]}, "1 to 48"),
        ({"tokens": [[1]], "padding_mask": [[True, False]]}, "another input"),
        ({"ids": [[1]]}, "takes text, or tokens"),
    ],
)
def test_bad_arrays_are_refused(family, arrays, message):
    with load(family("encoder, hidden").path, "cpu") as model, pytest.raises(InputError, match=message):
        model.run(**arrays)


def test_batch_norm_is_folded_into_grouped_2d_convolutions(family):
    nodes = list(graph_of(family("vision, convolutional").path).graph)
    grouped = [x for x in nodes if x.op_type == "Conv" and x.attributes.get_int("group") == 32]
    assert [list(node.inputs[1].shape) for node in grouped] == [[32, 1, 3, 3]] * 3
    assert not any(node.op_type == "BatchNormalization" for node in nodes)
    assert "occluded" in {found.case for found in family("vision").report.measurements}


def test_a_source_is_encoded_once_per_request(family, on_backend, monkeypatch):
    made, sources = family("encoder-decoder"), [ids(n, n, vocab=33) for n in (1, 9, 4)]
    model, graphs = on_backend(made.path), []
    run = model.engine.backend.run
    monkeypatch.setattr(model.engine.backend, "run", lambda graph, *rest: graphs.append(graph) or run(graph, *rest))
    for source, completion in zip(sources, model.generate_batch(sources, 6), strict=True):
        logits = made.model(torch.tensor([source]), torch.tensor([[0, *completion.token_ids[:-1]]]))
        assert completion.token_ids == logits[0].argmax(1).tolist()
    assert graphs.count("encoder") == 3


@pytest.mark.slow
def test_a_trained_encoder_decoder_reverses_sequences(tmp_path):
    torch.manual_seed(0)
    sizes = {"width": 32, "heads": 2, "layers": 1, "encoder_layers": 1, "vocab_size": 10, "max_length": 8}
    model = EncoderDecoder(EncoderDecoderConfig(**sizes, start_id=0, eos_ids=[1]))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 900)
    for step in range(900):
        source = torch.randint(2, 10, (32, 3 + step % 3))
        target = F.pad(F.pad(source.flip(1), (1, 0), value=0), (0, 1), value=1)
        optimizer.zero_grad()
        F.cross_entropy(model(source, target[:, :-1]).flatten(0, 1), target[:, 1:].flatten()).backward()
        optimizer.step()
        schedule.step()
    export(model, tmp_path / "bundle")
    with load(tmp_path / "bundle", "cpu") as loaded:
        for source in ([2, 5, 9], [7, 3, 8, 4], [9, 2, 6, 5, 3]):
            completion = loaded.generate(source)
            assert (completion.token_ids, completion.finish_reason) == ([*source[::-1], 1], "stop")
