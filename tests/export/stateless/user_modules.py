"""Small modules whose forward pass is one function."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from mdha.export import export
from mdha.runtime import load
from tests.support.models import close


class Fn(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def exported(module, path, **options):
    return export(module, path, example_inputs={"x": torch.randn(2, 5, 4)}, max_length=40, max_batch=5, **options)


@torch.no_grad()
def assert_right_at_every_shape(module, path):
    with load(path, "cpu") as model:
        for batch in range(1, 6):
            for length in range(1, 41):
                x = torch.randn(batch, length, 4) * 3
                close(model.run(x=x.numpy())["output"], module.eval()(x))


@torch.no_grad()
def assert_alike(model, module, **inputs):
    expected, found = module.eval()(**inputs), model.run(**inputs)
    pairs = zip(tree_leaves(expected), found.values(), strict=True)
    for theirs, ours in pairs:
        assert theirs.shape == ours.shape
        if theirs.is_floating_point():
            close(ours, theirs)
        else:
            assert ours.tolist() == theirs.tolist()
