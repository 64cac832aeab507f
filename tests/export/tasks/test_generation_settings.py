"""A model's generation settings in its bundle, with transformers' `generate` as the oracle."""

import json
import re

import numpy as np
import pytest
import torch
import transformers as hf

from mdha import InputError
from mdha.export import export
from mdha.models import load_model
from mdha.models.huggingface.generation import generation_settings
from mdha.runtime import load
from mdha.runtime.engine.sampler import Sampler
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.server.bodies import parse
from mdha.runtime.server.schemas import CompletionBody
from tests.cli.test_commands import cli  # noqa: F401
from tests.models.test_huggingface import llama

SIZE, END = 14, 2
OWN = {
    "num_beams": 3,
    "length_penalty": 2.0,
    "early_stopping": True,
    "no_repeat_ngram_size": 2,
    "min_length": 6,
    "max_length": 13,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": END,
}
PROMPTS = [[0, 11, 12, 13, 4, 2], [5], [7, 8, 7, 9, 3, 3, 10]]
RENAMED = {"min_new_tokens": "min_tokens", "max_new_tokens": "max_tokens"}


@pytest.fixture(scope="module", params=["bart", "llama"])
def pair(request, tmp_path_factory):
    """Exported for fewer rows than it has beams."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()}
    if request.param == "bart":
        theirs = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=SIZE, d_model=16, init_std=0.4, **sizes))
    else:
        theirs = llama(vocab_size=SIZE, num_hidden_layers=1)
    theirs.generation_config.update(**OWN)
    folder = tmp_path_factory.mktemp("settings")
    theirs.save_pretrained(folder / "source")
    export(folder / "source", folder / "bundle", max_length=32, max_batch=2)
    with load(folder / "bundle", "cpu", threads=1, speculate=True) as ours:
        yield theirs.eval(), ours, folder


def in_transformers(theirs, prompt, **options):
    given = torch.tensor([prompt])
    whole = theirs.generate(given, attention_mask=torch.ones_like(given), **options)[0].tolist()
    return whole[1 if theirs.config.is_encoder_decoder else len(prompt) :]


@pytest.mark.parametrize("beams", [{}, {"num_beams": 1}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"max_new_tokens": 20, "early_stopping": False, "length_penalty": 0.5},
        {"max_new_tokens": 20, "early_stopping": "never"},
        {"length_penalty": -1.0, "min_length": 0},
        {"min_new_tokens": 2, "forced_bos_token_id": None, "forced_eos_token_id": None},
        {"forced_bos_token_id": 9, "forced_eos_token_id": [4], "begin_suppress_tokens": [3, 4, 5, 6, 7, 8, 10]},
        {"no_repeat_ngram_size": 0, "repetition_penalty": 1.7, "encoder_repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 3, "encoder_no_repeat_ngram_size": 1, "suppress_tokens": [1, 6]},
        {"encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 4.0},
        {"bad_words_ids": [[END], [3], *([x, y] for x in range(SIZE) for y in range(4, 9) if (x + y) % 2)]},
        {"sequence_bias": [[[5], 4.0], [[5, 6], 9.0], [[5, 6, 7], 9.0]], "repetition_penalty": 1.3},
        {"exponential_decay_length_penalty": (2, 1.6), "renormalize_logits": True, "max_new_tokens": 20},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_models_settings_and_a_requests_give_transformers_tokens(pair, options, beams):
    theirs, ours, _ = pair
    results = ours.generate_batch(PROMPTS, **{RENAMED.get(name, name): x for name, x in (options | beams).items()})
    assert [x.token_ids for x in results] == [in_transformers(theirs, x, **options, **beams) for x in PROMPTS]


def test_the_models_beams_give_way_to_sampling_and_scoring(pair):
    theirs, ours, _ = pair
    prompt = PROMPTS[0]
    assert list(ours.stream(prompt)) == in_transformers(theirs, prompt)
    assert ours.generate(prompt, temperature=1, top_k=1).token_ids == in_transformers(theirs, prompt, num_beams=1)
    assert ours.generate(prompt, 3, min_tokens=9).finish_reason == "length"
    given = {"decoder_input_ids": torch.tensor([prompt])} if theirs.config.is_encoder_decoder else {}
    expected = theirs(torch.tensor([prompt]), **given).logits[0].detach().log_softmax(1)[range(5), prompt[1:]]
    np.testing.assert_allclose(ours.score([prompt], source=prompt if given else None)[0], expected, atol=1e-4)


def test_the_command_takes_the_models_settings_and_overrides_them(pair, cli):  # noqa: F811
    theirs, _, folder = pair
    done = cli("generate", folder / "bundle", "--prompt", "5", "--num-beams", 2, "--option", "forced_bos_token_id=null")
    assert list(map(int, done.out.split())) == in_transformers(theirs, [5], num_beams=2, forced_bos_token_id=None)


def test_an_imported_model_keeps_its_settings(tmp_path):
    model = llama()
    model.generation_config.update(**OWN)
    model.save_pretrained(tmp_path / "source")
    for _ in range(2):
        load_model(tmp_path / "source").save(tmp_path / "checkpoint")
    assert load_model(tmp_path / "checkpoint")._text.generation == OWN


def served(model, **fields):
    body = parse(CompletionBody, json.dumps({"model": "m", "prompt": "a"} | fields).encode())
    return body.sampling(generation_settings(hf.GenerationConfig(**model), "m")[0], 16, None, body.echo)


def test_the_server_samples_as_the_model_says_and_python_only_if_asked():
    own = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "stop_strings": ["x"], "max_new_tokens": 99}
    assert served(own) == SamplingParams(99, 0.6, top_p=0.9, stop="x")
    assert served(own, temperature=0.0, top_p=1.0, stop=[], max_tokens=5) == SamplingParams(5)
    assert served({}) == SamplingParams(16, 1.0)
    assert SamplingParams.of(None, {}, {"temperature": 0.6, "top_p": 0.9}) == SamplingParams(top_p=0.9)
    assert (served(OWN).num_beams, served(OWN).temperature, served(OWN).room(1), served(OWN).room(13)) == (3, 0, 12, 16)
    assert served(OWN, n=5).num_beams == 5 and served(OWN, forced_eos_token_id=-1).forced_eos_token_id == ()
    for settings in (served(OWN, temperature=0.5), served(OWN, echo=True), served(OWN | {"do_sample": True})):
        assert settings.num_beams == 1 and settings.no_repeat_ngram_size == 2
    searched = {name: OWN[name] for name in ("num_beams", "length_penalty", "early_stopping", "forced_bos_token_id")}
    assert served(OWN, regex="a+") == SamplingParams(16, regex="a+", **searched)
    assert SamplingParams.of(None, {"regex": "a+"}, OWN).room(1) > 10**6


def test_a_forced_first_token_comes_before_structured_output(demo):
    with load(demo, "cpu", threads=1) as model:
        forced = model.engine.tokenizer.token_to_id("x")
        for beams in (1, 2):
            done = model.generate("a", regex=r"\d{70}", forced_bos_token_id=forced, num_beams=beams)
            assert done.token_ids[0] == forced and re.fullmatch(r"x\d{70}", done.text)


@pytest.mark.parametrize(
    "name, value, warper",
    [("typical_p", 0.6, "Typical"), ("epsilon_cutoff", 0.05, "Epsilon"), ("eta_cutoff", 0.3, "Eta")],
)
def test_sampling_keeps_the_tokens_that_transformers_keeps(name, value, warper):
    logits = np.random.default_rng(0).normal(size=20).astype(np.float32)
    kept = getattr(hf, f"{warper}LogitsWarper")(value)(None, torch.tensor(logits)[None])[0].isfinite()
    sample = Sampler(SamplingParams(temperature=1, seed=0, **{name: value}))
    assert {sample(logits, place) for place in range(400)} == set(kept.nonzero()[:, 0].tolist()) != set(range(20))


@pytest.mark.parametrize(
    "name, value",
    [
        ("bad_words_ids", [3]),
        ("bad_words_ids", [[]]),
        ("suppress_tokens", "12"),
        ("suppress_tokens", [SIZE]),
        ("sequence_bias", [[[1], "a"]]),
        ("forced_bos_token_id", SIZE),
        ("forced_eos_token_id", 1.5),
        ("early_stopping", 1),
        ("exponential_decay_length_penalty", [1]),
        ("no_repeat_ngram_size", -1),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=name):
        SamplingParams.of(4, {name: value}).check_ids(SIZE)
