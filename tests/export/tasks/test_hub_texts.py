"""Embedders, cross-encoders and classifiers by their folders. The oracle is transformers on each text alone."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from mdha import InputError, ParityError
from mdha.cli import _run
from mdha.export import assert_parity, export
from mdha.runtime import load
from tests.export.tasks.hub import LIMIT, TEXTS, alone, text_folder
from tests.runtime.server.conftest import serving
from tests.support.models import close

PROMPT = "query: "


def write_modules(folder, modules, **files):
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules.items(), 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        (folder / path).mkdir()
        files |= {f"{path}/config": config} if config else {}
    for name, content in (files | {"modules": listed}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder") / "with space"
    model, tokenizer = text_folder(folder)
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    dense = {"in_features": 64, "out_features": 12, "activation_function": "torch.nn.modules.activation.Tanh"}
    write_modules(
        folder,
        {"Pooling": pooling | {"include_prompt": False}, "Dense": dense, "Normalize": None},
        sentence_bert_config={"max_seq_length": 40, "do_lower_case": True},
        config_sentence_transformers={
            "prompts": {"query": PROMPT, "document": "d: "},
            "default_prompt_name": "document",
        },
    )
    weights = {"linear.weight": torch.randn(12, 64) / 8, "linear.bias": torch.randn(12)}
    save_file(weights, folder / "2_Dense" / "model.safetensors")
    tokenizer.model_max_length = 40

    def expected(text, prompt="d: "):
        x = alone(model, tokenizer, (prompt + text).lower())[len(tokenizer(prompt).input_ids) - 1 if prompt else 0 :]
        x = np.tanh(
            weights["linear.weight"].numpy() @ np.concatenate([x.max(0), x.mean(0)]) + weights["linear.bias"].numpy()
        )
        return x / np.linalg.norm(x)

    export(folder, folder.with_name("bundle"), max_batch=3)
    return SimpleNamespace(folder=folder, path=folder.with_name("bundle"), expected=expected)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    model, tokenizer = text_folder(folder / "source", auto=hf.AutoModelForSequenceClassification, num_labels=1)
    export(folder / "source", folder / "bundle")
    return SimpleNamespace(path=folder / "bundle", expected=lambda *pair: alone(model, tokenizer, *pair))


@pytest.mark.parametrize(
    "backend", ["cpu", "cpu with stock kernels", pytest.param("tensorrt stand-in", marks=pytest.mark.slow)]
)
def test_pooling_dense_layers_prompts_and_truncation_follow_the_folder(embedder, prepare, backend):
    with load(embedder.path, prepare(embedder.path, backend), threads=1) as model:
        close(model.run(text=TEXTS)["embedding"], np.stack([embedder.expected(x) for x in TEXTS]))
        close(model.run(text=TEXTS[0], prompt_name="query")["embedding"][0], embedder.expected(TEXTS[0], PROMPT))
        close(model.run(text="x " * 10**6, prompt="")["embedding"][0], embedder.expected("x " * 99, ""))
        with pytest.raises(InputError, match="no prompt named 'other'; it has query, document"):
            model.run(text="a", prompt_name="other")


def test_a_pair_has_its_token_types_and_is_cut_on_its_longer_side(reranker):
    with load(reranker.path, "cpu", threads=1) as model:
        close(
            model.run(text=TEXTS[0], text_pair=TEXTS)["scores"],
            np.stack([reranker.expected(TEXTS[0], x) for x in TEXTS]),
        )
        with pytest.raises(InputError, match="as many of each"):
            model.run(text=TEXTS[:2], text_pair=TEXTS)


def test_the_server_embeds_and_ranks(embedder, reranker):
    with serving(f"e={embedder.path}", f"r={reranker.path}") as server:
        vectors = np.stack([embedder.expected(x) for x in TEXTS])
        close(np.array([x.embedding for x in server.client.embeddings.create(model="e", input=TEXTS).data]), vectors)
        scores = {
            "e": vectors @ embedder.expected("cat", PROMPT),
            "r": 1 / (1 + np.exp(-np.concatenate([reranker.expected("cat", x) for x in TEXTS]))),
        }
        for name, expected in scores.items():
            body = {"model": name, "query": "cat", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
            results, best = server.http.post("/v1/rerank", json=body).json()["results"], np.argsort(-expected)[:3]
            assert [(x["index"], x["document"]["text"]) for x in results] == [(i, TEXTS[i]) for i in best]
            close(np.array([x["relevance_score"] for x in results]), expected[best])
        inputs = [
            {"name": x, "datatype": "BYTES", "shape": [1], "data": [y]} for x, y in (("text", "a"), ("text_pair", "b"))
        ]
        (output,) = server.http.post("/v2/models/r/infer", json={"inputs": inputs}).json()["outputs"]
        close(np.array(output["data"]), reranker.expected("a", "b"))
        for route, body, cause in (
            ("embeddings", {"model": "e", "input": [[5], "a"]}, "a list of strings"),  # "a" would lose its prompt.
            ("rerank", {"model": "r", "query": " " * 10**6, "documents": ["a"] * 3}, "counted for each document"),
            ("rerank", {"model": "r", "query": "a", "documents": [{"text": "a", "id": 1}]}, "documents.0.id: this"),
        ):
            assert cause in server.http.post(f"/v1/{route}", json=body).json()["error"]["message"]


def test_the_gate_starts_from_raw_text(embedder, monkeypatch):
    monkeypatch.setattr("mdha.runtime.inputs.encoder_texts.EncoderTexts._prompt", lambda *_: "")
    with pytest.raises(ParityError):
        assert_parity(embedder.path, embedder.folder, backend="cpu", threads=1)


def test_each_token_gets_a_label_and_none_is_cut_off(tmp_path, capsys, monkeypatch):
    labels = {0: "O", 1: "B-PER", 2: "I-PER"}
    model, tokenizer = text_folder(tmp_path / "source", "mpnet", hf.AutoModelForTokenClassification, id2label=labels)
    export(tmp_path / "source", tmp_path / "bundle")
    with load(tmp_path / "bundle", "cpu", threads=1) as ours:
        assert ours.engine.backend.rewrites["fused attentions"] == 1
        long, short = ours.run(text=TEXTS[:2])["scores"]
        close(long, alone(model, tokenizer, TEXTS[0]))
        close(short[:3], expected := alone(model, tokenizer, TEXTS[1]))
        assert not short[3:].any()
        with pytest.raises(InputError, match=f"at most {LIMIT} tokens"):
            ours.run(text=TEXTS[2])
    monkeypatch.setattr("sys.argv", ["mdha", "run", str(tmp_path / "bundle"), "--text", "a"])
    assert _run() == 0
    assert capsys.readouterr().out.split()[3:6:2] == ["a", labels[expected[1].argmax()]]


FAMILIES = {
    "roberta": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 64},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "modernbert": {
        "num_hidden_layers": 2,
        "local_attention": 8,
        "cls_token_id": 2,
        "sep_token_id": 3,
        "bos_token_id": 2,
        "eos_token_id": 3,
    },
    "convbert": {"embedding_size": 32},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_any_family_gives_each_texts_lone_answer(family, tmp_path):
    model, tokenizer = text_folder(
        tmp_path / "source", family, hf.AutoModelForSequenceClassification, **FAMILIES[family]
    )
    export(tmp_path / "source", tmp_path / "bundle")
    with load(tmp_path / "bundle", "cpu", threads=1) as ours:
        close(ours.run(text=TEXTS)["scores"], np.stack([alone(model, tokenizer, x) for x in TEXTS]))
        assert ours.engine.manifest.text.padded == (family != "convbert")
        assert ours.engine.backend.rewrites.get("fused attentions") or family == "deberta-v2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision, target",
    [("int8", "cpu"), ("int4", "cpu"), ("bf16", "cpu"), *((x, "tensorrt") for x in ("fp16", "int8", "fp8"))],
)
def test_every_precision_is_near_and_builds(precision, target, tmp_path, prepare):
    model, tokenizer = text_folder(tmp_path / "source", hidden_size=64)
    export(tmp_path / "source", tmp_path / "bundle", precision, target=target)
    with load(
        tmp_path / "bundle", prepare(tmp_path / "bundle", "cpu" if target == "cpu" else "tensorrt stand-in")
    ) as ours:
        for text, vector in zip(TEXTS, ours.run(text=TEXTS)["embedding"], strict=True):
            assert np.corrcoef(vector, alone(model, tokenizer, text).mean(0))[0, 1] > 0.98


@pytest.mark.parametrize(
    "auto, spoil, message",
    [
        (hf.AutoModelForQuestionAnswering, lambda _: None, "BertForQuestionAnswering, which is no task"),
        (hf.AutoModel, lambda x: (x / "tokenizer.json").unlink(), "has no tokenizer"),
        (hf.AutoModel, lambda x: (x / "modules.json").write_text('[{"type": "os.system"}]'), "custom code"),
        (
            hf.AutoModel,
            lambda x: (x / "config_sentence_transformers.json").write_text('{"model_type": "SparseEncoder"}'),
            "SparseEncoder",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(auto, spoil, message, tmp_path):
    text_folder(tmp_path / "source", auto=auto)
    spoil(tmp_path / "source")
    with pytest.raises(InputError, match=message):
        export(tmp_path / "source", tmp_path / "bundle")


@pytest.mark.slow
def test_a_classifier_of_tokens_is_quantised(tmp_path):
    model, tokenizer = text_folder(tmp_path / "source", auto=hf.AutoModelForTokenClassification, num_labels=5)
    export(tmp_path / "source", tmp_path / "bundle", "int8")
    with load(tmp_path / "bundle", "cpu", threads=1) as ours:
        close(ours.run(text=TEXTS[0])["scores"][0], alone(model, tokenizer, TEXTS[0]), 0.1)
