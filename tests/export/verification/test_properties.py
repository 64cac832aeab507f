"""Any config, any chunking and any ragged batch give the oracle's logits."""

import tempfile
from contextlib import closing

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from mdha.export import export
from mdha.runtime.backends.cpu import CpuBackend
from mdha.runtime.backends.onnx import CanonicalBackend
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.state.pool import Pool
from tests.support import models
from tests.support.oracle import Oracle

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
