"""Real models from the hub, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mdha.export import export
from mdha.runtime import load
from tests.support.bundles import mdha

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models_give_the_same_greedy_tokens(name, tmp_path):
    export(f"hf:{name}", tmp_path / "b", max_length=512)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), "The history of the printing press"
    given = tokenizer(prompt, return_tensors="pt")
    expected = theirs.generate(**given, max_new_tokens=64, do_sample=False)[0]
    with load(tmp_path / "b", "cpu") as model, torch.no_grad():
        completion = model.generate(prompt, 64)
        assert completion.token_ids == expected[-64:].tolist() and completion.text == tokenizer.decode(expected[-64:])
        ours = torch.tensor(model.logits(expected)).log_softmax(1)
        assert (ours - theirs(expected[None]).logits[0].log_softmax(1)).abs().max() <= 2e-3
    stored = sum(file.stat().st_size for file in (tmp_path / "b").iterdir() if not file.name.startswith("cases"))
    assert stored <= 1.15 * 4 * theirs.num_parameters()
    if tokenizer.chat_template:
        from mdha._files import read_json
        from mdha.runtime.text.chat_template import render_chat
        from mdha.runtime.text.conversation import Conversation

        turn = {"role": "user", "content": "Hello"}
        rendered = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        assert render_chat(read_json(tmp_path / "b" / "chat.json"), Conversation.of([turn])) == rendered


def test_vit_gives_the_same_top_five_for_an_image_file(tmp_path):
    name = "google/vit-base-patch16-224"
    export(f"hf:{name}", tmp_path / "b")
    image = Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 60).convert("RGB")
    image.save(tmp_path / "an image.png")
    theirs = transformers.ViTForImageClassification.from_pretrained(name)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt").pixel_values
    chances, best = theirs(pixels).logits[0].softmax(0).topk(5)
    lines = [
        line.split(maxsplit=1) for line in mdha("run", tmp_path / "b", tmp_path / "an image.png").stdout.splitlines()
    ]
    assert [label for _, label in lines] == [theirs.config.id2label[index] for index in best.tolist()]
    assert np.allclose([float(chance) for chance, _ in lines], chances.tolist(), atol=2e-4)


def test_bart_gives_transformers_summary_with_no_options(tmp_path):
    name = "facebook/bart-large-cnn"
    article = (
        "The harbour council voted on Tuesday to rebuild the old ferry pier, which a storm closed last winter. "
        "The work will cost four million pounds and take two years. Fishermen welcomed the plan, but shop owners fear "
        "that visitors will stay away while the road to the pier is shut. The mayor said that a free bus would run "
        "from the station in summer, and that the first ferry should sail again in the spring after next."
    )
    export(f"hf:{name}", tmp_path / "b", max_length=144, max_batch=4)
    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModelForSeq2SeqLM
    expected = theirs.from_pretrained(name).generate(**tokenizer(article, return_tensors="pt"))[0]
    with load(tmp_path / "b", "cpu") as model:
        summary = model.generate(article)
    assert summary.token_ids == expected[1:].tolist()
    assert summary.text == tokenizer.decode(expected, skip_special_tokens=True)
