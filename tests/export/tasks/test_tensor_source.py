"""Encoder-decoders whose source is a tensor. The oracles are transformers' generate, and the module's own pass."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

from mdha import InputError
from mdha.export import assert_parity, export
from mdha.runtime import load
from tests.export.tasks.hub import noisy


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()}
    ids = {"pad_token_id": 50, "bos_token_id": 50, "eos_token_id": 50, "decoder_start_token_id": 51}
    lengths = {"max_source_positions": 150, "max_target_positions": 24, "begin_suppress_tokens": None}
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=60, num_mel_bins=8, d_model=32, **sizes | ids | lengths)
    )
    model.generation_config = hf.GenerationConfig(
        **ids,
        forced_decoder_ids=[[1, None], [2, 58]],
        lang_to_id={f"<|{x}|>": 52 + i for i, x in enumerate(["en", "de", "fr", "zh", "es"])},
        task_to_id={"translate": 57, "transcribe": 58},
        no_timestamps_token_id=59,
        suppress_tokens=list(range(50, 60)),
        begin_suppress_tokens=list(range(20)),
        is_multilingual=True,
    )
    return noisy(model)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("whisper"), whisper()
    model.save_pretrained(folder / "source")
    export(folder / "source", folder / "bundle", max_batch=4)
    return model, folder / "bundle"


@pytest.mark.parametrize(
    "backend", ["cpu", "cpu with stock kernels", pytest.param("tensorrt stand-in", marks=pytest.mark.slow)]
)
def test_whisper_detects_the_language_and_gives_transformers_tokens(speech, prepare, backend):
    (theirs, path), features = speech, torch.randn(3, 1, 8, 300) + 3 * torch.randn(3, 1, 8, 1)
    with load(path, prepare(path, backend), threads=1) as model:
        ours = model.generate_batch([{"input_features": x.numpy()} for x in features], 10)
        assert [x.token_ids for x in ours] == [theirs.generate(x, max_new_tokens=10)[0].tolist() for x in features]
        german = model.generate(
            {"input_features": features[0, 0], "decoder_input_ids": [51, 53, 57, 59]}, 6, num_beams=2
        )
        assert (
            german.token_ids
            == theirs.generate(features[0], max_new_tokens=6, language="de", task="translate", num_beams=2)[0].tolist()
        )


def test_its_recorded_cases_verify_and_a_wrong_source_is_named(speech):
    assert_parity(speech[1], backend="cpu", threads=1)
    with load(speech[1], "cpu", threads=1) as model:
        model.engine.warm_up()
        for given, message in (([1, 2], "no text"), ({"input_features": np.zeros((8, 9))}, r"shape \[1, 8, 300\]")):
            with pytest.raises(InputError, match=message):
                model.generate(given, 2)


class Transcriber(nn.Module):
    """Its encoder halves a source of any length."""

    def __init__(self):
        super().__init__()
        self.front, self.embed, self.head = nn.Conv1d(5, 16, 3, 2), nn.Embedding(20, 16), nn.Linear(16, 20)
        self.layers = nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True)

    def forward(self, sound, words):
        mask = nn.Transformer.generate_square_subsequent_mask(words.shape[1])
        return self.head(
            self.layers(self.front(sound.mT).relu().mT, self.embed(words), tgt_mask=mask, tgt_is_causal=True)
        )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_users_module_takes_a_source_of_any_length(precision, tmp_path):
    module, example = noisy(Transcriber()), {"sound": torch.randn(2, 21, 5), "words": torch.randint(20, (2, 6))}
    export(module, tmp_path / "b", precision, example_inputs=example, task="generate", max_length=32)
    with load(tmp_path / "b", "cpu", threads=1) as model, torch.no_grad():
        for frames in (3, 12, 66):
            sound, words = torch.randn(1, frames, 5), torch.randint(20, (1, 9))
            error = np.abs(model.logits(words[0], source={"sound": sound}) - module(sound, words)[0].numpy()).max()
            assert error < (1e-4 if precision == "fp32" else 0.2)
        with pytest.raises(InputError, match="takes 3 to 66"):
            model.logits([1], source={"sound": torch.randn(1, 67, 5)})
