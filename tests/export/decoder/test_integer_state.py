"""Integers and booleans that pass through a shift or a window come out exactly, in any precision."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.decoder.checks import IDS
from tests.export.decoder.decoders import BLOCK, VOCAB, WIDTH
from tests.support.models import close, ids, randomised

EXTREMES = [-(2**63), 2**63 - 1, -1, 2**53 + 1, 2049, 257, -(2**24) - 1]


class Hashed(nn.Module):
    """Looks up earlier tokens' 64-bit codes by a remainder, which any rounding would change."""

    def __init__(self):
        super().__init__()
        codes = np.random.default_rng(0).integers(-(2**63), 2**63, VOCAB - len(EXTREMES)).tolist()
        self.register_buffer("codes", torch.tensor(EXTREMES + codes))
        self.embed, self.table, self.head = (
            nn.Embedding(VOCAB, WIDTH),
            nn.Embedding(509, WIDTH),
            nn.Linear(WIDTH, VOCAB),
        )

    def forward(self, idx):
        codes, rolled = self.codes[idx], idx.roll(1, 1)
        rolled[:, 0] = 300
        earlier = [
            F.pad(codes, (1, 0), value=2**40 + 1)[:, :-1],
            torch.cat([codes[:, :1], codes[:, :-1]], 1),
            *F.pad(codes, (2, 0), value=-7).unfold(1, 3, 1).unbind(-1),
            F.pad(idx.int() * -70001, (1, -1)).long(),
            F.pad(idx > 9, (1, -1), value=True).long(),
            rolled,
        ]
        return self.head(self.embed(idx) + sum(self.table(x % (509 - at)) for at, x in enumerate(earlier)) / 3)


@pytest.fixture(scope="module", params=["fp16", pytest.param("fp32", marks=pytest.mark.slow)])
def hashed(request, exported):
    options = {"example_inputs": {"idx": IDS}, "task": "generate", "max_length": BLOCK, "precision": request.param}
    return exported(f"hashed ids in {request.param}", lambda: randomised(Hashed()), max_batch=1, **options)


def test_no_int64_is_rounded_on_any_back_end(hashed, on_backend):
    tokens = [0, *range(len(EXTREMES)), *ids(20, vocab=VOCAB)]
    expected = hashed.model(torch.tensor([tokens]))[0]
    with on_backend(hashed.path).sequence() as sequence:
        for count in (1, 1, 1, 2, 1, 1, 1, 9, 3, 1):
            close(sequence.feed(tokens[sequence.length :][:count]), expected[sequence.length - 1], 0.01)
