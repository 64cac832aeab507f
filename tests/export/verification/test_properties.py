"""Any config, any chunking and any ragged batch give the oracle's logits, also as users wrap the model."""

import tempfile
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from mdha import InputError
from mdha.export import export
from mdha.runtime import load
from mdha.runtime.backends.cpu import CpuBackend
from mdha.runtime.backends.onnx import CanonicalBackend
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.state.pool import Pool
from tests.support import models
from tests.support.oracle import Oracle, convolve

CONFIGS = st.fixed_dictionaries(
    {
        "width": st.sampled_from([12, 16, 32]),
        "kv_heads": st.sampled_from([1, 2]),
        "kernel_size": st.integers(1, 5),
        "conv_on": st.sampled_from(["qkv", "k", "qv"]),
        "taps": st.sampled_from(["per_head", "shared_heads", "single"]),
        "positions": st.sampled_from(["learned", "sinusoidal", "rotary", "alibi"]),
        "norm": st.sampled_from(["layer", "rms"]),
        "norm_placement": st.sampled_from(["pre", "post", "primer"]),
        **dict.fromkeys(["bias", "conv_bias", "tie_head", "query_from_key"], st.booleans()),
    }
)
STEPS = st.lists(st.lists(st.integers(0, 6), min_size=3, max_size=3), min_size=3, max_size=8)


@pytest.mark.slow
@settings(
    max_examples=10,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
@given(CONFIGS, st.lists(STEPS, min_size=3, max_size=3))
def test_decoding_equals_the_oracle(config, schedules):
    model = models.decoder(**config)
    rows = [models.ids(models.MAX_LENGTH, seed) for seed in range(3)]
    expected = [Oracle(model).logits(row) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        export(model, folder)
        for kind in (CanonicalBackend, CpuBackend):
            backend = kind(open_bundle(folder), threads=1)
            for steps in schedules:
                with closing(Pool(backend)) as pool:
                    slots = [pool.acquire() for _ in rows]
                    for sizes in steps:
                        fed = {i: slice(slots[i].length, slots[i].length + n) for i, n in enumerate(sizes) if n}
                        chunks = [rows[i][span] for i, span in fed.items()]
                        results = pool.step([slots[i] for i in fed], chunks, list(map(len, chunks)))
                        for (i, span), result in zip(fed.items(), results, strict=True):
                            models.close(result["logits"], expected[i][span])


class Wrapped(nn.Module):
    """A decoder as a project has it: a special id with a vector of its own, an id that it refuses, a padding id that
    attention hides, a mask and labels beside the ids, and more results than the logits."""

    def __init__(self, special, refused, pad, results):
        super().__init__()
        self.special, self.refused, self.pad, self.results = special, refused, pad, results
        self.embed, self.marker, self.conv = (
            nn.Embedding(23, 8),
            nn.Parameter(torch.ones(8)),
            nn.Conv1d(8, 8, 3, groups=8),
        )
        self.early, self.head = nn.Linear(8, 23), nn.Linear(8, 23)

    def forward(self, labels, real, sequence):
        assert (sequence != self.refused).all()
        x = torch.where((sequence == self.special)[..., None], self.marker, self.embed(sequence))
        x = self.conv(nn.functional.pad(x.mT, (2, 0))).mT
        seen = torch.ones(x.shape[1], x.shape[1]).tril().bool() & (real & (sequence != self.pad))[:, None]
        x = x + (x @ x.mT / 4).masked_fill(~seen, -1e9).softmax(-1) @ x
        found = {"logits": self.head(x), "early": self.early(x), "hidden": x}
        found["loss"] = nn.functional.cross_entropy(found["logits"].mT, labels)
        return (
            {name: found[name] for name in self.results}
            if "early" in self.results
            else [found[x] for x in self.results]
        )

    def oracle(self, ids):
        """In float64, a token at a time."""
        w = {name: x.double().numpy() for name, x in self.state_dict().items()}
        x = np.array([w["marker"] if token == self.special else w["embed.weight"][token] for token in ids])
        x, rows = convolve(x, w["conv.weight"][:, 0], w["conv.bias"], 2), []
        for t in range(len(ids)):
            keys = x[[at for at in range(t + 1) if ids[at] != self.pad]]
            weights = np.exp(keys @ x[t] / 4)
            rows.append(w["head.weight"] @ (x[t] + weights @ keys / weights.sum()) + w["head.bias"])
        return np.array(rows)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(16)])
def test_special_ids_padding_and_extra_outputs(seed, tmp_path):
    random = np.random.default_rng(seed)
    special, refused, pad, *plain = random.permutation(23).tolist()
    results = random.permutation(["logits", "loss", "hidden", "early"][: 4 - seed % 3]).tolist()
    module, given = (
        models.randomised(Wrapped(special, refused, pad, results), seed),
        torch.tensor(plain[:14]).view(2, 7),
    )
    real = torch.arange(7) < torch.tensor(random.permutation([7, 4]))[:, None]
    example = {"labels": given.roll(-1, 1), "real": real, "sequence": torch.where(real, given, pad)}
    export(module, tmp_path / "b", example_inputs=example, task="generate", max_length=24)
    with load(tmp_path / "b", "cpu", threads=1) as model:
        for _ in range(5):
            ids = [int(random.choice([special, *plain])), *random.choice([special, pad, pad, *plain[:5]], 23).tolist()]
            expected = module.oracle(ids)
            with model.sequence() as sequence:
                while sequence.length < len(ids):
                    logits = sequence.feed(ids[sequence.length :][: random.integers(1, 7)])
                    models.close(logits, expected[sequence.length - 1])
        for ids in ([plain[0], refused], [pad, plain[0]]):
            with pytest.raises(InputError, match="refuses this input"):
                model.logits(ids)
