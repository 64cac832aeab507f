import pytest
import torch

from mdha import InputError
from mdha.models import load_model
from mdha.models.train import byte_tokenizer, starting_model, train

TEXT = "the quick brown fox jumps over the lazy dog. " * 60
OPTIONS = {"steps": 25, "batch_size": 4, "length": 32, "learning_rate": 3e-3}


def test_byte_ids_are_the_bytes():
    text = "a \n\t\x00\x7f é漢🙂\xad"
    assert byte_tokenizer().encode(text).ids == list(text.encode())
    assert byte_tokenizer().decode(list(text.encode())) == text


def test_training_lowers_the_held_out_loss():
    losses = train(starting_model("primer-tiny", None, 0), TEXT, **OPTIONS)
    assert losses.after < 0.6 * losses.before


def test_taps_only_changes_only_the_taps():
    model, before = starting_model("demo", None, 0), load_model("demo").state_dict()
    losses = train(model, TEXT, taps_only=True, **OPTIONS)
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert losses.after < losses.before and changed == {name for name in before if ".conv." in name}


@pytest.mark.parametrize("text", ["", "short"])
def test_too_little_text_is_refused(text):
    with pytest.raises(InputError, match="too few"):
        train(starting_model("primer-tiny", None, 0), text, **OPTIONS)
