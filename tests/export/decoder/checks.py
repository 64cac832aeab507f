from collections import Counter

import numpy as np
import torch

from mdha.export import export
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.graph.composites import lift
from tests.export.decoder.decoders import BLOCK, VOCAB
from tests.support.models import close, randomised

IDS = torch.randint(VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))


def generator(module, path, **options):
    options = {"example_inputs": {"idx": IDS}, "max_length": BLOCK, "max_batch": 4} | options
    return export(randomised(module), path, task="generate", **options)


def operators(path):
    """How often each operator stands in the step graph, with composite ops as one."""
    model = open_bundle(path).read_graph("model")
    lift(model)
    return Counter(node.op_type for node in model.graph)


@torch.no_grad()
def follows_its_full_pass(model, module, seed):
    """Under random chunking, and then in a ragged batch."""
    random = np.random.default_rng(seed)
    tokens = random.integers(VOCAB, size=BLOCK).tolist()
    expected = module(torch.tensor([tokens]))[0]
    with model.sequence() as sequence:
        while sequence.length < BLOCK:
            logits = sequence.feed(tokens[sequence.length :][: random.choice([1, 1, 2, 3, 7])])
            close(logits, expected[sequence.length - 1], 2e-4)
    prompts = [random.integers(VOCAB, size=size).tolist() for size in random.integers(1, 20, 5)]
    for prompt, completion in zip(prompts, model.generate_batch(prompts, 5), strict=True):
        logits = module(torch.tensor([prompt + completion.token_ids[:-1]]))[0, len(prompt) - 1 :]
        close(logits[range(5), completion.token_ids], logits.amax(1), 2e-4)
