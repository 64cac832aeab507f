import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from mdha import InputError
from mdha.export import export
from mdha.export.capture.arguments import named_outputs
from mdha.export.capture.module_copy import prepared
from mdha.export.stateless.examples import Examples
from mdha.runtime import load
from mdha.runtime.bundle.files import open_bundle
from tests.export.stateless.user_modules import Fn, assert_right_at_every_shape, exported
from tests.support.models import close


class AsTrained(nn.Module):
    def __init__(self):
        super().__init__()
        wraps = [
            parametrizations.weight_norm,
            parametrizations.spectral_norm,
            nn.utils.weight_norm,
            nn.utils.spectral_norm,
            lambda part: prune.l1_unstructured(part, "weight", 0.3),
            lambda part: nn.DataParallel(torch.compile(part, backend="eager")),
        ]
        self.layers = nn.Sequential(*(wrap(nn.Linear(4, 4)) for wrap in wraps))
        self.lock, self.features = threading.Lock(), {}
        self.layers[2].register_forward_hook(lambda part, given, result: self.features.update(middle=result))
        self.register_forward_pre_hook(lambda part, given: (given[0] * 0.5,))

    def forward(self, x, /):
        with torch.autocast("cuda", enabled=False):
            x = checkpoint(self.layers[:3], x, use_reentrant=False)
        return checkpoint(self.layers[3:], x, use_reentrant=True) + self.features["middle"]


@pytest.mark.filterwarnings("ignore")
def test_a_module_exports_as_training_left_it(tmp_path):
    module = AsTrained()
    module(torch.randn(2, 5, 4))
    kept, names = module.features["middle"], list(module.state_dict())
    exported(nn.DataParallel(torch.compile(module, backend="eager")), tmp_path / "b")
    assert module.training and module.features["middle"] is kept and list(module.state_dict()) == names
    assert open_bundle(tmp_path / "b").manifest.independent_rows
    assert_right_at_every_shape(module, tmp_path / "b")


def test_half_precision_and_autocast_are_computed_in_fp32():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.linear(x.to(self.dtype)) + self.offset

    module, x = Fn(forward, dtype=torch.bfloat16, offset=torch.ones(4).bfloat16()).bfloat16(), torch.randn(2, 5, 4)
    found = Examples(prepared(module), {"x": x}, None).call({"x": x})["output"]
    close(found, x @ module.linear.weight.float().T + module.linear.bias.float() + 1)
    assert module.linear.weight.dtype == torch.bfloat16
    module = Fn(lambda self, x: self.linear(x.half())).half()
    found = Examples(prepared(module), {"x": x}, None).call({"x": x})["output"]
    close(found, module.linear.float()(x.half().float()))


@dataclass
class Result:
    values: torch.Tensor
    count: int
    loss: None = None


class ManyArguments(nn.Module):
    def forward(self, x, *rest, memory, mask=None, scale=1):
        return Result((x + rest[0] + memory["keys"][0]) * scale, 3)


def test_arguments_and_results_that_are_no_tensors(tmp_path):
    x, y, z = torch.randn(3, 2, 5, 4)
    example = {"x": x, "rest": (y,), "memory": {"keys": [z]}, "mask": None, "scale": 3}
    notes = export(ManyArguments(), tmp_path / "b", example_inputs=example, max_length=9, max_batch=1).notes
    assert "fixed arguments: mask=None; scale=3" in notes and any("count (int)" in note for note in notes)
    with load(tmp_path / "b", "cpu") as model:
        close(model.run(x=x[:1], rest_0=y[:1], memory_keys_0=z[:1])["values"], (x + y + z)[:1] * 3)
    with pytest.raises(InputError, match=r"'mask'\] is of type object"):
        Examples(ManyArguments(), example | {"mask": object()}, None)


def test_outputs_whose_names_collide_are_all_kept():
    a, b, c = torch.randn(3, 2)
    assert named_outputs({"x_0": a, "x": [b], "y": c}, ["y"])[0] == {"x_0": a, "x_0_out": b, "y_out": c}


@pytest.mark.slow
def test_torchs_encoder_takes_a_causal_mask_with_no_hint(tmp_path):
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    module = Fn(lambda self, x: self.stack(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1])), stack=stack)
    exported(module, tmp_path / "b")
    assert_right_at_every_shape(module, tmp_path / "b")


def test_no_case_holds_length_times_vocabulary():
    from mdha.export.tasks.select import Options, task_for

    module = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 128_000))
    adapter = task_for(module, Options({"input": torch.randint(50, (2, 5))}), max_length=32_768, max_batch=16)
    assert adapter.limits.max_length == 32_768
    assert 100 < max(case.inputs["input"].size for case in adapter.cases()) < 300
