"""Checkpoints as training scripts save them."""

import argparse
import collections
import enum
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from mdha import InputError
from mdha.models.weights import load_weights
from tests.support.models import randomised


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.wte, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.head.weight = self.wte.weight
        randomised(self, seed)
        self.register_buffer("mask", torch.tensor([-torch.inf, seed]))


class AttributeDict(dict):
    """As Lightning keeps its hyper-parameters."""


class Stage(enum.Enum):
    FIT = 1


PLAIN, EMA = Net(1).state_dict(), Net(2).state_dict()


def under(prefix, state=PLAIN):
    return {prefix + name: value for name, value in state.items()}


def without(name):
    return {key: value for key, value in PLAIN.items() if key != name}


def optimiser():
    adam = torch.optim.Adam((net := Net(3)).parameters())
    sum(value.sum() for value in net.parameters()).backward()
    adam.step()
    return adam.state_dict()


def loaded(content, folder, key="", module=None):
    torch.save(content, folder / "last step.ckpt")
    module = module or Net(0)
    notes = load_weights(module, f"{folder / 'last step.ckpt'}{key}")
    return module.state_dict(), " ".join(notes)


def same(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), atol=0, rtol=0)


LAYOUTS = {
    "bare": lambda: PLAIN,
    "DDP, compiled": lambda: under("module._orig_mod."),
    "compiled layers": lambda: {name.replace("0.", "0._orig_mod."): value for name, value in PLAIN.items()},
    "nanoGPT": lambda: {"model": under("_orig_mod."), "optimizer": optimiser(), "best_val_loss": torch.tensor(1.0)},
    "tied, stored once": lambda: without("wte.weight"),
    "a tuple": lambda: (PLAIN, optimiser(), 7),
    "AveragedModel": lambda: torch.optim.swa_utils.AveragedModel(Net(1)).state_dict(),
    "Lightning": lambda: {
        "state_dict": under("model.net.") | {"loss.weight": torch.ones(9)},
        "optimizer_states": [optimiser()],
        "hyper_parameters": AttributeDict(args=argparse.Namespace(data=Path("x"), rate=np.float64(0.1)), size=4),
        "loops": {Stage.FIT: collections.defaultdict(list, a=[1]), "recent": collections.deque([1, 2], 5)},
        "rng": np.random.RandomState(0).get_state(),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_weights(layout, tmp_path):
    same(loaded(LAYOUTS[layout](), tmp_path)[0], PLAIN)


def test_safetensors_keep_one_of_two_tied_weights(tmp_path):
    safetensors.torch.save_model(Net(1), tmp_path / "x.safetensors")
    load_weights(module := Net(0), tmp_path / "x.safetensors")
    same(module.state_dict(), PLAIN)
    assert module.head.weight is module.wte.weight


@pytest.mark.parametrize("prefix", ["", "net.", "model.", "model.net."])
def test_the_module_may_be_the_wrapper(prefix, tmp_path):
    same(loaded(under(prefix), tmp_path, module=nn.ModuleDict({"net": Net(0)}))[0], under("net."))


@pytest.mark.parametrize(
    "content, key",
    [
        ({"ema": EMA, "model": PLAIN}, "ema"),
        ({"state_dict": under("model_ema.module.", EMA) | under("model.")}, "model_ema"),
        (PLAIN | under("ema.", EMA) | {"ema.decay": torch.tensor(0.9)} | under("ema.shadow.", EMA), "ema.shadow"),
    ],
)
def test_plain_weights_go_before_averaged_ones_and_the_note_says_so(content, key, tmp_path):
    state, notes = loaded(content, tmp_path)
    same(state, PLAIN)
    assert key in notes and "plain weights go before averaged ones" in notes
    same(loaded(content, tmp_path, f":{key}")[0], EMA)


def test_an_average_of_the_parameters_alone_takes_the_plain_buffers(tmp_path):
    state, notes = loaded({"model": PLAIN, "ema": dict(Net(2).named_parameters())}, tmp_path, ":ema")
    same(state, EMA | {"mask": PLAIN["mask"]})
    assert "buffers from model: mask" in notes


@pytest.mark.parametrize(
    "content, key, message",
    [
        (without("blocks.1.bias"), "", "nothing for blocks.1.bias"),
        ({"model": without("blocks.1.bias"), "ema": EMA}, "", "nothing for blocks.1.bias"),
        (under("model.", PLAIN | {"blocks.2.bias": torch.ones(4)}), "", "does not use: blocks.2.bias"),
        (PLAIN | {"blocks.0.bias": torch.ones(5)}, "", r"blocks.0.bias has shape \[5\]"),
        (PLAIN | {"blocks.0.bias": torch.full((4,), torch.nan)}, "", "NaN"),
        (PLAIN | {"head.weight": EMA["head.weight"]}, "", "the module ties them"),
        ({"student": PLAIN, "teacher": EMA}, "", r"several sets of weights \(student, teacher\)"),
        ({"model": PLAIN}, ":ema", "choose from model"),
        ({"other": torch.ones(1)}, "", "none of the module's tensors"),
        (Net(1), "", "holds no state dict"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(content, key, message, tmp_path):
    with pytest.raises(InputError, match=message):
        loaded(content, tmp_path, key, module := Net(0))
    same(module.state_dict(), Net(0).state_dict())


SEEN = torch.ones(8, 8).tril()
FREQUENCIES = 500 ** -(torch.arange(4) / 4)
CONSTANTS = {
    "a mask of booleans": SEEN.bool()[None, None],
    "a mask of what is hidden": 1 - SEEN,
    "a mask to add": SEEN.log(),
    "a window": SEEN.triu(-2),
    "a masked score": torch.tensor(-1e4),
    "positions": torch.arange(8)[None],
    "frequencies": FREQUENCIES,
    "sinusoids": (torch.arange(8)[:, None] * FREQUENCIES).sin(),
}


def holding(value, persistent=False, place="blocks.0"):
    module = Net(0)
    module.get_submodule(place).register_buffer("fixed", value, persistent=persistent)
    return module


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_may_be_saved_by_either_side_alone(name, tmp_path):
    value = CONSTANTS[name]
    for module in (holding(value), holding(value, place="")):
        state, notes = loaded(PLAIN | {"blocks.0.fixed": value.half()}, tmp_path, module=module)
        same(state, PLAIN)
        assert "makes itself: blocks.0.fixed" in notes
    same(loaded(PLAIN, tmp_path, module=holding(value, persistent=True))[0], PLAIN | {"blocks.0.fixed": value})


def test_a_constant_that_the_module_computes_or_holds_shorter_is_passed_over(tmp_path):
    module = holding(SEEN[:4, :4])
    module.base = 500
    extra = {"blocks.0.fixed": SEEN, "blocks.1.mask": SEEN, "blocks.1.inv_freq": FREQUENCIES}
    same(loaded(PLAIN | extra, tmp_path, module=module)[0], PLAIN)


@pytest.mark.parametrize(
    "stored, own, message",
    [
        (SEEN.triu(-2), SEEN, "blocks.0.fixed differs"),
        (FREQUENCIES, FREQUENCIES**1.1, "blocks.0.fixed differs"),
        (SEEN.triu(-2), None, "does not use: blocks.0.fixed"),
        (FREQUENCIES, None, "does not use: blocks.0.fixed"),
        (None, torch.zeros(4), "nothing for blocks.0.fixed"),
        (None, torch.eye(4), "nothing for blocks.0.fixed"),
    ],
)
def test_a_buffer_that_differs_or_may_have_been_learnt_is_refused(stored, own, message, tmp_path):
    content = PLAIN if stored is None else PLAIN | {"blocks.0.fixed": stored}
    with pytest.raises(InputError, match=message):
        loaded(content, tmp_path, module=holding(own, persistent=stored is None))


def test_nothing_in_the_file_is_run_or_stays_allowed(tmp_path):
    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    marker, allowed = str(tmp_path / "ran"), set(torch.serialization.get_safe_globals())
    same(loaded({"model": PLAIN, "extra": Call(open, (marker, "w"))}, tmp_path)[0], PLAIN)
    with pytest.raises(InputError, match="unsafe to load"):
        loaded({"model": PLAIN, "extra": Call(os.mkdir, (marker,))}, tmp_path)
    assert not os.path.exists(marker) and set(torch.serialization.get_safe_globals()) == allowed
