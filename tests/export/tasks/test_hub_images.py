"""Image classifiers and backbones by their folders. The oracle is transformers' processor and model."""

import base64
import io
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from PIL import Image

from mdha import InputError
from mdha.export import export
from mdha.models.huggingface.images import image_settings
from mdha.models.huggingface.repository import Repository
from mdha.runtime import load
from mdha.runtime.bundle.image_settings import ImageSettings
from mdha.runtime.inputs.images import read_image
from tests.export.tasks.hub import noisy
from tests.runtime.server.conftest import serving
from tests.support.models import close

IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*x, 3), dtype=np.uint8)) for x in ((45, 71), (203, 38))
]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def claiming(width, height):
    """A small file whose header has that size."""
    data = png(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@torch.no_grad()
def exported(folder, model, processor):
    noisy(model).save_pretrained(folder / "source")
    processor.save_pretrained(folder / "source")
    export(folder / "source", folder / "bundle", max_batch=2)
    return SimpleNamespace(path=folder / "bundle", expected=model(**processor(IMAGES, return_tensors="pt")))


@pytest.fixture(scope="module")
def cvt(tmp_path_factory):
    config = hf.CvtConfig(embed_dim=[16], num_heads=[2], depth=[1], cls_token=[True], num_labels=5)
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 48})
    return exported(tmp_path_factory.mktemp("cvt"), hf.CvtForImageClassification(config), processor)


def test_cvt_keeps_its_depthwise_projections_and_takes_files_bytes_and_images(cvt, tmp_path):
    nodes = onnx.load(cvt.path / "model.onnx", load_external_data=False).graph.node
    assert sum(x.name == "group" and x.i == 16 for node in nodes for x in node.attribute) == 3
    IMAGES[0].save(tmp_path / "a b.png")
    with load(cvt.path, "cpu", threads=1) as model:
        close(
            model.run(image=[str(tmp_path / "a b.png"), IMAGES[1], png(IMAGES[0])])["scores"],
            cvt.expected.logits[[0, 1, 0]],
        )


def test_the_server_takes_encoded_images_and_never_a_path(cvt, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    with serving(f"m={cvt.path}") as server:

        def infer(*data):
            inputs = [{"name": "image", "datatype": "BYTES", "shape": [len(data)], "data": data}]
            return server.http.post("/v2/models/m/infer", json={"inputs": inputs}).json()

        (output,) = infer(*(base64.b64encode(png(x)).decode() for x in IMAGES))["outputs"]
        close(np.reshape(output["data"], output["shape"]), cvt.expected.logits)
        assert "base64" in infer(str(tmp_path / "a.png"))["error"]
        for size in ((9000, 9000), (30000, 30000), (1, 60000)):
            assert "pixels" in infer(base64.b64encode(claiming(*size)).decode())["error"]


@pytest.mark.slow
def test_an_image_model_builds_an_engine(cvt, prepare):
    with load(cvt.path, prepare(cvt.path, "tensorrt stand-in")) as model:
        close(model.run(image=IMAGES)["scores"], cvt.expected.logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov2", "vit"])
def test_a_backbone_gives_its_pooled_result_or_its_class_token(name, tmp_path):
    model = hf.Dinov2Model(hf.Dinov2Config(**SMALL)) if name == "dinov2" else hf.ViTModel(hf.ViTConfig(**SMALL), False)
    made = exported(tmp_path, model, hf.BitImageProcessorPil(size={"shortest_edge": 40}, crop_size=32))
    with load(made.path, "cpu", threads=1) as ours:
        close(ours.run(image=IMAGES)["embedding"], made.expected.last_hidden_state[:, 0])
        assert "no depthwise convolutions found" in ours.engine.manifest.notes


@pytest.mark.parametrize(
    "processor",
    [
        hf.DeiTImageProcessorPil(size=37, crop_size=30, resample=1),
        hf.MobileViTImageProcessorPil(size={"shortest_edge": 36}, crop_size=32),
        hf.LevitImageProcessorPil(size={"shortest_edge": 28}, crop_size=28),
        hf.ViTImageProcessorPil(size={"height": 20, "width": 30}, do_normalize=False),
    ],
    ids=lambda x: type(x).__name__,
)
def test_resizing_and_cropping_follow_the_processor(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    settings = ImageSettings(**image_settings(Repository(str(tmp_path)), 3))
    for image in IMAGES:
        close(read_image(image, settings), processor(image, return_tensors="np").pixel_values)


def test_a_processor_of_no_fixed_size_is_refused(tmp_path):
    hf.BitImageProcessorPil(size={"shortest_edge": 40}, do_center_crop=False).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="different sizes"):
        image_settings(Repository(str(tmp_path)), 3)
