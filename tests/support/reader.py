"""A text classifier with a tokenizer."""

import numpy as np
import torch

from mdha.models.train import byte_tokenizer
from tests.support.models import encoder


def classifier():
    model = encoder(output="scores", labels=list("xyz"), vocab_size=256, layers=1)
    model.tokenizer = byte_tokenizer()
    return model


@torch.no_grad()
def classified(model, texts):
    """Each text alone, so without padding."""
    return np.concatenate([model(torch.tensor([list(text.encode())])).numpy() for text in texts])
