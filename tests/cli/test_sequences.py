"""`score`, the options of `generate`, and `run` on text."""

# ruff: noqa: F401, F811  (a fixture is imported)

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from mdha import InputError
from mdha.export import export
from mdha.export.data.corpus import read_sequences
from mdha.runtime import load
from mdha.runtime.text.tokenizer import Vocabulary
from tests.cli.test_commands import cli
from tests.runtime.engine.test_scoring import expected
from tests.support.models import close, decoder, full_pass
from tests.support.reader import classified, classifier

TEXTS = ["MKTAYIAK", "MKTAYLAK", "Mé"]
FILES = {
    "a.txt": ("{0}\n\n{1}\n{2}", [1, 3, 4]),
    "a.jsonl": ('"{0}"\n{{"text": "{1}", "id": 7}}\n\n{{"Sequence": "{2}"}}\n', [1, 7, 4]),
    "a.csv": ('mutant,mutated_sequence,DMS_score\nwild,{0},1\n"I6L","{1}",2\n,,\nx,{2},3\n', ["wild", "I6L", "x"]),
    "b.CSV": ("sep=;\nA title\nScore; Text\n1,5; {0}\n2; {1}\n3; {2}\n", [4, 5, 6]),
    "a.fa": (">wild type\nMKTA\nYIAK \n\n>b\n; a note\n{1}\n>c\n{2}", ["wild", "b", "c"]),
}


def results(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


@pytest.fixture(scope="module")
def reader(exported):
    return exported("reader", classifier, max_batch=4)


@pytest.fixture(scope="module")
def model(demo):
    with load(demo, "cpu", threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "name, encoding", list(zip(FILES, ["utf-8-sig", "utf-8", "utf-16", "utf-8-sig", "utf-8"], strict=True))
)
def test_each_format_gives_the_models_scores_in_order(cli, demo, model, name, encoding):
    Path(name).write_text(FILES[name][0].format(*TEXTS), encoding, newline="\r\n")
    printed = cli("score", demo, name, "--per-token")
    assert [x.get("id", x.get("line")) for x in results(printed)] == FILES[name][1] and "100/100" in printed.err
    for text, found in zip(TEXTS, results(printed), strict=True):
        scores = expected(model.logits(text), list(text.encode()))
        close(found["logprobs"], scores)
        close([found["tokens"], found["logprob"], found["mean"]], [len(scores), scores.sum(), scores.mean()])


def amino_acids(unknown="?"):
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate("?AKMT")}, [], unk_token=unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def test_fasta_is_read_as_it_is_saved_and_unknown_residues_are_counted(cli):
    made = decoder(vocab_size=5, layers=1)
    Path("a.fasta.gz").write_bytes(gzip.compress(">a\nmkta*\n\ufeff>b\nMXXA\n>c\nM-A\n".encode()))
    export(made, "proteins", tokenizer=amino_acids(), max_length=8, max_batch=2)
    printed = cli("score", "proteins", "a.fasta.gz")
    for found, tokens in zip(results(printed), [[3, 2, 4, 1], [3, 0, 0, 1], [3, 0, 1]], strict=True):
        close(found["logprob"], expected(full_pass(made, tokens), tokens).sum())
        assert found.get("unknown", 0) == tokens.count(0)
    assert printed.err.count("warning") == 1 and "line 3 ('b') has characters that the tokenizer lacks" in printed.err


def test_characters_that_a_tokenizer_drops_are_unknown_too():
    assert Vocabulary(5, 9, amino_acids(None)).unknown("xM y") == "xy"
    assert Vocabulary(5, 9, amino_acids(None)).unknown("MK TA") == ""


def test_white_space_counts_in_a_cell_but_not_at_the_end_of_a_line(cli, demo):
    Path("a.txt").write_text("ab\nab \n ab\n")
    Path("a.csv").write_text("text\nab\nab \n ab\n")
    assert [x["tokens"] for x in results(cli("score", demo, "a.txt"))] == [1, 1, 2]
    printed = cli("score", demo, "a.csv")
    assert [x["tokens"] for x in results(printed)] == [1, 2, 2] and "line 3 begins or ends with white" in printed.err


def test_any_id_comes_back_as_valid_json(cli, demo):
    Path("a.jsonl").write_text('{"id": NaN, "text": "ab"}\n{"id": "\\ud83d", "text": "ab"}')
    assert [x["id"] for x in results(cli("score", demo, "a.jsonl"))] == [None, "\ud83d"]


def test_sample_inputs_are_the_records_of_a_file_that_has_them(tmp_path):
    def rows(name, text, unknown="?"):
        (tmp_path / name).write_text(text)
        return read_sequences(tmp_path / name, Vocabulary(5, 9, amino_acids(unknown)), 9)

    assert rows("a.fa", ">a\nMKT\n>b\nA") == rows("a.csv", "id,sequence\n1,MKT\n2,A") == [[3, 2, 4], [1]]
    assert rows("a.txt", "MKT") == rows("a.txt", "3 2\n4\n") == [[3, 2, 4]]
    with pytest.raises(InputError, match="line 2 is not JSON"):
        rows("a.jsonl", '"MK"\n{')
    with pytest.raises(InputError, match="line 3: the tokenizer has no token for 'X'"):
        rows("a.csv", "text\nMK\nMXK", unknown=None)
    np.savez(tmp_path / "a.npz", input_ids=[[3, 2, 4], [0, 0, 1]], attention_mask=[[1, 1, 1], [0, 0, 1]])
    assert read_sequences(tmp_path / "a.npz", Vocabulary(5, 9, None), 9) == [[3, 2, 4], [1]]


def test_ids_are_scored_from_their_end(cli, tiny):
    Path("ids.csv").write_text("mine\n1 2 3\n4\n")
    three, one = results(cli("score", tiny.path, "ids.csv", "--column", "mine", "--reverse"))
    close(three["logprob"], expected(full_pass(tiny.model, [3, 2, 1]), [3, 2, 1]).sum())
    assert one == {"line": 3, "tokens": 0, "logprob": 0, "mean": None}


@pytest.mark.parametrize(
    "name, data, done, message",
    [
        ("a.txt", b"ab\ncd\n" + b"a" * 600 + b"\nef", 2, "line 3: the prompt has 600 tokens"),
        ("a.txt", b"ab\nc\xe9\n", 1, "line 2 is not Unicode"),
        ("a.txt", b">a\nMK\n", 0, "--format"),
        ("a.txt", b"id\tSequence\n1\tMK\n", 0, "--format csv"),
        ("a.json", b'[{"text": "a"}]', 0, "list of records"),
        ("a.txt.gz", gzip.compress(b"ab\ncd\n", mtime=0)[:-6], 2, "cannot be unpacked"),
        ("a.txt", b"\n", 0, "no sequence"),
        ("a.jsonl", b'"ab"\n[1, 256]', 1, "line 2: token id 256"),
        ("a.jsonl", b'"ab"\n{"text": "a', 1, "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a", "prompt": "b"}', 0, "both 'text' and 'prompt'"),
        ("a.csv", b"seq\nab\n", 0, "--column"),
        ("a.csv", b'text\n"a\nb"\nab, cd\n', 1, "line 4 is not a row"),
        ("a.csv", b'text\nab\n"cd\nef\n', 1, "line 3 is not a row"),
        ("a.fasta", b">a\nMK\n>empty\n>c\nMK", 1, "line 3 ('empty'): the prompt is empty"),
    ],
)
def test_a_bad_record_is_named_after_the_results_before_it(cli, demo, name, data, done, message):
    Path(name).write_bytes(data)
    printed = cli("score", demo, name, code=2)
    assert len(results(printed)) == done and message in printed.err.splitlines()[-1]


def test_generate_takes_pythons_options(cli, demo, model):
    start = ("generate", demo, "--prompt", "The loop", "--max-tokens", 12)
    beams = results(cli(*start, "--n", 2, "--num-beams", 3, "--logit-bias", "32=-100", "--repetition-penalty", 1.5))
    wanted = model.generate_batch(["The loop"], 12, n=2, num_beams=3, logit_bias={32: -100}, repetition_penalty=1.5)
    assert [x["text"] for x in beams] == [x.text for x in wanted]
    assert re.fullmatch(r"\d{3}\n", cli(*start, "--regex", r"\d{3}").out)
    Path("schema.json").write_text('{"enum": ["yes"]}', "utf-8-sig")
    assert (
        cli(*start, "--json-schema", "schema.json").out
        == cli(*start, "--json-schema", '{"const": "yes"}').out
        == '"yes"\n'
    )
    assert "was cut at 12 tokens" in cli(*start, "--regex", "a{13}").err
    assert "ID=BIAS" in cli(*start, "--logit-bias", "13", code=2).err


def test_an_encoder_takes_text(cli, reader, demo):
    texts = [*TEXTS, "a", "more than one batch"]
    with load(reader.path, "cpu", threads=1) as model:
        close(model.run(text=TEXTS)["scores"], classified(reader.model, TEXTS))
        close(model.run(text="a")["scores"], classified(reader.model, ["a"]))
    Path("texts.txt").write_text("\n".join(texts), "utf-8")
    close(
        np.array(json.loads(cli("run", reader.path, "texts.txt", "--json").out)["scores"]),
        classified(reader.model, texts),
    )
    assert cli("run", reader.path, "--text", "a").out.split()[1] == "xyz"[classified(reader.model, ["a"]).argmax()]
    assert "\n\nline 5\n" in cli("run", reader.path, "texts.txt").out
    assert "only an encoder" in cli("run", demo, "--text", "a", code=2).err
