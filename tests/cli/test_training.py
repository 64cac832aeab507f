"""`train` reads a file for what it is, and loses no weights."""

# ruff: noqa: F401, F811  (a fixture is imported)

import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from mdha.models import Decoder, DecoderConfig, load_model
from mdha.models import train as trainer
from tests.cli.test_commands import cli

TRAIN = ("train", "text", "--length", 8, "--batch-size", 4, "--learning-rate", 0.02)


def small(folder, size=256):
    torch.manual_seed(0)
    Decoder(DecoderConfig(width=16, heads=2, layers=1, vocab_size=size, max_length=16)).save(folder)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def kept(printed):
    folder = Path(printed.err.splitlines()[-1].rpartition(" in ")[2])
    assert folder.name.startswith("model.kept-") and isinstance(load_model(folder), Decoder)
    return folder


@pytest.fixture
def trained(cli):
    """The weights in `model`, which was trained from `fresh`."""
    Path("text").write_text("one two three " * 50)
    small("fresh")
    cli(*TRAIN, "--from", "fresh", "-o", "model", "--steps", 40)
    return weights("model")


@pytest.fixture
def seen(monkeypatch):
    """The ids of the windows that reach the loss."""
    ids, loss = set(), trainer._loss
    monkeypatch.setattr(trainer, "_loss", lambda model, x: ids.update(x.flatten().tolist()) or loss(model, x))
    return ids


@pytest.mark.parametrize(
    "start, rate, cause", [("model", 10, "worse than guessing"), ("fresh", 0.02, "of the checkpoint there")]
)
def test_a_worse_result_is_kept_beside_the_checkpoint(cli, trained, start, rate, cause):
    printed = cli(*TRAIN, "--from", start, "-o", "model", "--steps", 5, "--learning-rate", rate, code=2)
    assert cause in printed.err and weights("model") == trained != weights(kept(printed))
    assert kept(printed).stat().st_mode & 0o077 == 0
    cli(*TRAIN, "--from", "model", "-o", "model", "--steps", 5, "--learning-rate", 0.003)
    assert weights("model") != trained


def test_a_diverged_run_fails_at_a_new_path_too(cli):
    Path("text").write_text("one two three " * 50)
    small("fresh")
    printed = cli(*TRAIN, "--from", "fresh", "-o", "model", "--steps", 5, "--learning-rate", 10, code=2)
    assert "diverged" in printed.err and kept(printed) and not Path("model").exists()
    assert not trainer.Losses(before=5.5, after=7.0, guessing=5.5, training=0.1).diverged


def test_a_loss_that_rose_clearly_is_a_fault_though_it_beats_guessing():
    assert "before training" in trainer.Losses(before=1.0, after=3.0, guessing=5.5).fault
    assert trainer.Losses(before=1.0, after=1.05, guessing=5.5).fault is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_steps(cli, trained, monkeypatch, number):
    earlier = signal.signal(number, lambda *_: None)  # A background job starts with SIGINT ignored.
    monkeypatch.setattr(
        "mdha.cli.progress._Stage.update", lambda _, __, done, total: done > 1 and signal.raise_signal(number)
    )
    try:
        printed = cli(*TRAIN, "--from", "model", "-o", "model", "--steps", 20, code=130)
    finally:
        signal.signal(number, earlier)
    assert weights("model") == trained != weights(kept(printed))


def test_a_full_disk_sends_the_weights_elsewhere(cli, trained, monkeypatch, tmp_path):
    save = safetensors.torch.save_file

    def full(tensors, file):
        if file.is_relative_to(tmp_path / "full"):
            raise safetensors.SafetensorError("Error while serializing: No space left on device")
        save(tensors, file)

    Path("full").mkdir()
    monkeypatch.setattr(safetensors.torch, "save_file", full)
    printed = cli(*TRAIN, "--from", "fresh", "-o", "full/model", "--steps", 40, code=2)
    assert "No space left" in printed.err and weights(kept(printed)) == trained and not any(Path("full").iterdir())


@pytest.mark.parametrize("size", [256, 2000])
def test_ids_are_ids_and_get_no_tokenizer(cli, seen, size):
    small("fresh", size)
    Path("text").write_text(f"{size - 1}, 100\n" * 50)
    cli(*TRAIN, "--from", "fresh", "-o", "model", "--steps", 1)
    assert seen == {size - 1, 100} and load_model("model").tokenizer is None
    Path("text").write_text(f"{size} 100 " * 50)
    assert f"the file has the id {size}" in cli(*TRAIN, "--from", "fresh", "-o", "other", code=2).err


def test_bytes_are_no_tokenizer_for_a_larger_vocabulary(cli):
    small("fresh", 2000)
    Path("text").write_text("one two three " * 50)
    assert "2000 ids are not bytes" in cli(*TRAIN, "--from", "fresh", "-o", "model", code=2).err
    with torch.device("meta"):
        assert trainer.starting_model("primer-base", None, 0).config.vocab_size == 256


def test_only_the_sequences_of_a_table_are_trained_on(cli, seen):
    small("fresh")
    Path("text").write_text("id;words\n" + "x;MKT\n" * 50)
    cli(*TRAIN, "--from", "fresh", "-o", "model", "--steps", 1, "--format", "csv", "--column", "words")
    assert seen == set(b"MKT\n")
