"""Files as people save them give one result for each row, or are refused with the line."""

# ruff: noqa: F401, F811  (fixtures are imported)

import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.models import BPE

from mdha import InputError
from mdha.runtime import load
from mdha.runtime.inputs.fields import Record
from mdha.runtime.inputs.records import read_records
from mdha.runtime.inputs.texts import RecordReader
from mdha.runtime.text.tokenizer import Vocabulary
from tests.cli.test_commands import cli
from tests.cli.test_sequences import reader, results
from tests.support.bundles import RELEASED
from tests.support.models import close
from tests.support.reader import classified

ROWS = "id,text\n1,ab\n2,cd\n"


@pytest.fixture
def values(tmp_path):
    def read(name, text, **options):
        (path := tmp_path / name).write_text(text, "utf-8")
        with path.open("rb") as file:
            return [record.value for record in read_records(file, name, **options)]

    return read


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "Weekly report, part 2\n" + ROWS),
        ("a.csv", "Weekly report\n\ntext\nab\ncd"),
        ("a.csv", "Weekly report,\ntext,score\nab,1\ncd,2"),
        ("a.csv", "Text;;\nid;prompt;score\n1;ab;0,5\n;;\n2;cd;1\n;;"),
        ("a.csv", "# has: id, text, prompt\nid,text,score\n1,ab,3\n2,cd,4"),
        ("a.csv", "sep=;\ntext\nab\ncd"),
        ("a.csv", "id,text,\n1,ab,\n\n2,cd\n"),
        ("a.csv", "id,text,kind\nx,ab,text\ny,cd,prompt"),
        ("a.csv", ",text\n0,ab\n1,cd"),
        ("a.csv", 'id, text\n1, "ab"\n2, cd'),
        ("a.csv", "id | text | score\n1  | ab   | 3\n2  | cd   | 4"),
        ("a.tsv", 'id\ttext\tnote\n1\t"ab"\tone\n2\tcd\t'),
        ("a.fa", "# made today\n>a\na\nb\n# more\n>b\nc d"),
        ("a.jsonl", '{"text": "ab", "source": "web", "label": 1}\n{"prompt": "cd", "completion": null}'),
        ("a.txt", "ab \n\t\ncd"),
    ],
)
def test_an_ordinary_file_reads_as_a_clean_one(values, name, text):
    assert values(name, text) == ["ab", "cd"]


@pytest.mark.parametrize(
    "name, text, options, wanted",
    [
        ("a.csv", 'text\nimage\n""\ntext\n', {}, ["image", "", "text"]),
        ("a.csv", "text\nimage\nprompt\n", {"column": "text"}, ["image", "prompt"]),
        ("a.csv", 'id,text\n1,"a\nb, c"\n', {}, ["a\nb, c"]),
        ("a.csv", "text\n" + "a" * 200_000, {}, ["a" * 200_000]),
        ("a.csv", 'input_ids\n"[1, 2]"\n3 4', {}, [[1, 2], [3, 4]]),
        ("a.tsv", 'id\ttext\n1\t"a\nb"\n', {}, ["a\nb"]),
        ("a.tsv", "text\nYes, please\n", {}, ["Yes, please"]),
        ("a.tsv", 'id\ttext\n1\t"Go\n2\thome" now\n', {"format": "plain-tsv"}, ['"Go', 'home" now']),
        ("a.jsonl", '{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [5, 6, -100]}', {}, [[5, 6]]),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}', {"column": "prompt"}, ["a"]),
        ("a.txt", "> Well, said he.\nA name, text, or two\n", {}, ["> Well, said he.", "A name, text, or two"]),
        ("a.txt", "def f(a, name, text, b):\n\tgo()", {}, ["def f(a, name, text, b):", "\tgo()"]),
        ("a.txt", "Up,\nand up,\nand away,", {}, ["Up,", "and up,", "and away,"]),
        ("a.txt", "1,2\n3,4\n5,6", {}, ["1,2", "3,4", "5,6"]),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_no_row_vanishes_or_changes(values, name, text, options, wanted):
    assert values(name, text, **options) == wanted


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "id,text,label\n1,Hello, world,\n", "line 2 is not a row of the table: it has 4 cells"),
        ("a.csv", "id,text,\n1,Hello, world\n", "line 2 is not a row"),
        ("a.csv", "id,text,label\nHello,3\n", "line 2 is not a row of the table: it has 2 cells"),
        ("a.csv", ROWS + "\ufeff" + ROWS, "line 4 repeats the header"),
        ("a.csv", "Sequence,MKT\n\n" + ROWS, "line 1 or line 3 may be the header"),
        ("a.csv", "words,kind\nab,text\ncd,image\n", "line 1 or line 2 may be the header"),
        ("a.csv", "text,score\nab,1\n\nid,text,score\nx,cd,2", "line 1 or line 4 may be the header"),
        ("a.csv", "ids\nab", "line 2 has 'ab' as its ids"),
        ("a.tsv", 'id\ttext\n1\t"Go\n2\thome"\n', "line 2 .* down to line 3.* plain-tsv"),
        ("a.fa", ">a\nMK>b\nMT", "line 2 has a '>' inside"),
        ("a.fa", ">a\nMK\nend of batch\n", "line 3 is not residues"),
        ("a.fa", ">a\n1 MKT\n", "line 2 is not residues"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1 .* a key twice"),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}', "line 1 has 'completion' beside 'prompt'"),
        ("a.jsonl", '{"ids": [1, 2], "labels": [-100, 2]}', "line 1 has 'labels'"),
        ("a.jsonl", '{"ids": [1, 2, 3], "attention_mask": [1, 0, 1]}', "line 1: attention_mask"),
        ("a.txt", "id,text\n1,Hello, world", "line 1 looks like CSV"),
        ("a.txt", "A title\n\n" + ROWS, "line 3 looks like CSV"),
        ("a.txt", "words\tscore\nab\t1\ncd\t2", "line 1 looks like CSV"),
        ("a.txt", "Report\nwords,score\nab,1\ncd,\nef,2", "line 3 looks like CSV"),
        ("a.json", '[\n{"text": "a"}\n]', "line 1 is a list of records"),
        ("a.txt", "# made today\n>a\nMK", "line 2 looks like FASTA"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line(values, name, text, message):
    with pytest.raises(InputError, match=message):
        values(name, text)


def test_runs_results_say_which_line_each_is_from(cli, reader):
    Path("my rows.csv").write_text("Report;\n\nid;text\n1;ab\n;\n2;text\n", "utf-8-sig", newline="\r\n")
    for _ in range(2):
        cli("run", reader.path, "my rows.csv", "-o", "out.npz")
    with np.load("out.npz") as out:
        close(out["scores"], classified(reader.model, ["ab", "text"]))
        assert out["line"].tolist() == [4, 6]
    Path("a.csv").write_text('text\nab\n""\n')
    assert "line 3: the prompt is empty" in cli("run", reader.path, "a.csv", code=2).err


def test_each_record_is_decoded_from_its_own_source(cli):
    path = RELEASED / "encoder-decoder-int4"
    Path("a.csv").write_text("source,ids\n4 5,1 2 3\n6,1 2 3\n")
    with load(path, "cpu", threads=1) as model:
        wanted = [next(iter(model.score([[1, 2, 3]], source=source))).sum() for source in ([4, 5], [6])]
    assert abs(wanted[0] - wanted[1]) > 1e-3
    close([x["logprob"] for x in results(cli("score", path, "a.csv"))], np.array(wanted))
    assert "line 2 has a source of its own" in cli("score", path, "a.csv", "--source", "7", code=2).err


@pytest.mark.parametrize("name, message", [("a.csv", "line 1 has both"), ("a.txt", "line 1 looks like CSV")])
def test_no_command_reads_a_table_as_prose(cli, name, message):
    Path(name).write_text("id,text,prompt\n" + "1,ab,cd\n" * 50)
    assert message in cli("train", name, "-o", "model", code=2).err
    bundle, source = (RELEASED.with_name("format-2") / folder for folder in ("bundle", "checkpoint"))
    for command in (("compare", bundle, bundle), ("verify", bundle, "--source", source)):
        last = cli(*command, "--inputs", name, "--backend", "cpu", code=2).err.splitlines()[-1]
        assert f"{name}: {message}" in last and "--" not in last  # They have no --column or --format to suggest.


def test_a_space_that_the_tokenizer_lacks_is_dropped_around_a_cell_and_counted_inside_it():
    residues, warnings = Tokenizer(BPE({"?": 0, "M": 1, "K": 2}, [], unk_token="?")), []
    read = RecordReader(Vocabulary(3, 9, residues), warnings.append).read
    assert read(Record(2, None, " MK ", "csv")) == ("MK", 0) and not warnings
    assert read(Record(3, None, "M K", "csv")) == ("M K", 1)
