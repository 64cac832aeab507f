"""A padding mask that the model makes from its ids is cached with the keys."""

import pytest
import torch
from torch import nn

from mdha.runtime import load
from tests.export.decoder.checks import IDS, generator
from tests.export.decoder.decoders import BLOCK, HEADS, VOCAB, WIDTH, distances, heads, merged, qkv, rotate_halves
from tests.support.models import close, ids

PAD = 0


class Annotated(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(VOCAB, WIDTH), qkv(), nn.Linear(WIDTH, VOCAB)

    def forward(self, idx):
        mask = (idx != PAD).unsqueeze(-2) & (distances(idx.shape[1]) >= 0)
        q, k, v = map(heads, self.qkv(self.embed(idx)).chunk(3, -1))
        scores = (rotate_halves(q) @ rotate_halves(k).mT / 4).masked_fill(mask.unsqueeze(1) == 0, -1e9)
        return self.head(merged(scores.softmax(-1) @ v))


class Tutorial(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.transformer = nn.Transformer(WIDTH, HEADS, 1, 1, 48)

    def forward(self, src, tgt):
        masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), (src == PAD).T)
        masks |= {"tgt_key_padding_mask": (tgt == PAD).T, "tgt_mask": distances(tgt.shape[0]) < 0}
        return self.head(self.transformer(self.embed(src), self.embed(tgt), **masks))


def with_padding(length):
    return [PAD if place % 5 in (2, 3) else 1 + token for place, token in enumerate(ids(length, vocab=VOCAB - 1))]


def test_padding_inside_a_sequence_stays_hidden_on_the_fused_kernel(tmp_path):
    module, tokens = Annotated(), with_padding(BLOCK)
    report = generator(module, tmp_path / "b")
    assert any("refused if it starts with the padding id" in note for note in report.notes)
    expected = module(torch.tensor([tokens]))[0]
    with load(tmp_path / "b", "cpu", threads=1) as model, model.sequence() as sequence:
        assert model.engine.backend.rewrites["fused attentions"] == 1
        for count in (1, 2, 1, 1, 9, 3, 1):
            close(sequence.feed(tokens[sequence.length :][:count]), expected[sequence.length - 1], 2e-4)


@pytest.mark.slow
def test_torchs_transformer_hides_padding_in_its_source_and_its_target(tmp_path):
    module, source, tokens = Tutorial(), with_padding(9), with_padding(7)
    generator(module, tmp_path / "b", example_inputs={"src": IDS.T.clamp(min=1), "tgt": IDS.T[:5].clamp(min=1)})
    expected = module(torch.tensor(source)[:, None], torch.tensor(tokens)[:, None])[:, 0]
    with load(tmp_path / "b", "cpu", threads=1) as model:
        close(model.logits(tokens, source=source), expected, 2e-4)
