"""Values beyond a narrower type's range."""

import numpy as np
import pytest
import torch
from PIL import Image

from mdha import BackendError, InputError
from mdha.export import export
from mdha.runtime import load
from mdha.runtime.bundle.image_settings import ImageSettings
from mdha.runtime.inputs.images import read_image
from tests.models.test_huggingface import llama

GREY = np.arange(256, dtype=np.uint16).reshape(16, 16)
SETTINGS = ImageSettings(size=16, channels=1, mean=[0], std=[1], resample="nearest")


@pytest.mark.parametrize(
    "suffix, order, options",
    [
        *((x, "<u2", {}) for x in ("png", "pgm", "tif", "jp2")),
        ("tif", ">u2", {}),
        ("tif", "<u2", {"compression": "lzw"}),
    ],
)
def test_sixteen_bits_of_grey_read_as_eight_in_any_format(suffix, order, options, tmp_path):
    Image.fromarray((GREY * 257).astype(order)).save(file := tmp_path / f"x.{suffix}", **options)
    np.testing.assert_allclose(read_image(file, SETTINGS)[0, 0] * 255, GREY, atol=1e-3)


def test_other_depths_are_scaled_by_their_own_white_or_refused(tmp_path):
    (file := tmp_path / "x.pgm").write_bytes(b"P5 16 16 1020\n" + (GREY * 4).astype(">u2").tobytes())
    np.testing.assert_allclose(read_image(file, SETTINGS)[0, 0] * 255, GREY, atol=1e-3)
    Image.fromarray(GREY * 257).save(file := tmp_path / "x.tif", tiffinfo={262: 0})
    np.testing.assert_allclose(read_image(file, SETTINGS)[0, 0] * 255, 255 - GREY, atol=1e-3)
    Image.fromarray(GREY.astype(np.float32)).save(file)
    with pytest.raises(InputError, match="which value is white"):
        read_image(file, SETTINGS)


@pytest.mark.parametrize("large, small", [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_a_cache_that_overflows_fp16_names_the_remedy(large, small, tmp_path):
    model, prompt = llama(num_hidden_layers=1), [3, 4, 5]
    with torch.no_grad():
        getattr(model.model.layers[0].self_attn, large).weight *= 2**20
        getattr(model.model.layers[0].self_attn, small).weight /= 2**20
    export(model, tmp_path / "b", max_length=8, max_batch=2)
    with load(tmp_path / "b", "cpu", threads=1) as bundle:
        if not bundle.engine.backend.packed:
            pytest.skip("only mdha's own kernels keep a cache in fp16")
    with load(tmp_path / "b", "cpu", threads=1, kv_dtype="fp16") as bundle:
        calls = (bundle.logits, bundle.generate, bundle.sequence().feed, lambda x: bundle.score([x]))
        for call in calls:
            with pytest.raises(BackendError, match="kv_dtype='fp32'"):
                call(prompt)
