"""Penalties, bias, `n` and beam search, against transformers' own `generate`."""

from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
import torch
import transformers

from mdha import InputError
from mdha.runtime import load
from mdha.runtime.engine.sampler import Sampler
from mdha.runtime.engine.settings import Options, SamplingParams
from mdha.runtime.engine.speculation import Drafter
from tests.export.decoder import families
from tests.runtime.engine.test_scoring import MIXED, count_fed, expected
from tests.support.models import VOCAB, close, full_pass, ids

ENDS = [2, 7, 19, 40]  # So many that beams end at different lengths.
PENALTIES = {"repetition_penalty": 1.3, "logit_bias": {13: -100.0, 5: 1.5}}
CASES = [
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 0.7, "ignore_eos": True},
    PENALTIES,
    {"num_beams": 2},
    {"num_beams": 4, "n": 3},
    {"num_beams": 3, "ignore_eos": True},
    {"num_beams": 3} | PENALTIES,
]


def theirs(model, prompt, count, n=1, logit_bias=None, ignore_eos=False, **options):
    ends, prompt = [] if ignore_eos else ENDS, torch.tensor([prompt])
    bias = [[[token], value] for token, value in logit_bias.items()] if logit_bias else None
    model.generation_config.eos_token_id, model.generation_config.forced_eos_token_id = ends or None, None
    options |= {"max_new_tokens": count, "num_return_sequences": n, "sequence_bias": bias, "do_sample": False}
    rows = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    rows = rows[:, 1 if model.config.is_encoder_decoder else prompt.shape[1] :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]


@pytest.mark.parametrize("family", ["gpt2", pytest.param("t5", marks=pytest.mark.slow)])
def test_tokens_and_scores_are_transformers(exported, family):
    layers = {"num_layers": 1} if family == "t5" else {"num_hidden_layers": 1, "tie_word_embeddings": False}
    made = exported(
        f"{family} for options", lambda: families.tiny(family, **layers), eos_ids=ENDS, max_length=48, max_batch=6
    )
    prompts, lengths = [ids(3 + 4 * seed, seed) for seed in range(4)], set()
    with load(made.path, "cpu", threads=1, prefix_cache_bytes=1_000_000 * (family != "t5"), speculate=True) as model:
        for options in CASES:
            ours = [done.token_ids for done in model.generate_batch(prompts, 14, **options)]
            assert ours == [row for prompt in prompts for row in theirs(made.model, prompt, 14, **options)], options
            lengths |= set(map(len, ours))
        assert len(lengths) > 2 and model.engine.stats().slots_in_use == 0
        if family == "t5":
            scores = model.score(MIXED, source=prompts[1])
            for tokens, found in zip(MIXED, scores, strict=True):
                logits = made.model(torch.tensor(prompts[1:2]), decoder_input_ids=torch.tensor([tokens])).logits
                close(found, expected(logits[0], tokens))
            with pytest.raises(InputError, match="source="):
                model.score(MIXED)


class Uncached(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Our decoder, with its convolutions, under transformers' `generate`."""

    def __init__(self, decoder):
        super().__init__(transformers.PreTrainedConfig(vocab_size=VOCAB))
        self.decoder = decoder

    def forward(self, input_ids, **_):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.decoder(input_ids))


def test_beams_carry_their_convolution_state_on_each_back_end(tiny, on_backend):
    model, prompts, options = on_backend(tiny.path), [ids(19), ids(1)], {"num_beams": 3, "n": 2, "ignore_eos": True}
    beside = model.stream(ids(5), 30)
    first = next(beside)
    wanted = [row for prompt in prompts for row in theirs(Uncached(tiny.model), prompt, 20, use_cache=False, **options)]
    assert [done.token_ids for done in model.generate_batch(prompts, 20, **options)] == wanted
    assert [first, *beside] == model.generate(ids(5), 30).token_ids


def test_openais_penalties_count_generated_tokens_also_in_a_draft(tiny, on_backend, monkeypatch):
    tokens, counts = ids(9), np.zeros(VOCAB)
    for _ in range(30):
        tokens.append(int(np.argmax(full_pass(tiny.model, tokens)[-1] - 0.2 * counts + 0.7 * (counts > 0))))
        counts[tokens[-1]] += 1
    monkeypatch.setattr(Drafter, "draft", lambda self, fed, most: [*tokens[len(fed) : len(fed) + 4], 0][:most])
    model = on_backend(tiny.path, speculate=True)
    assert model.generate(ids(9), 30, presence_penalty=-0.7, frequency_penalty=0.2).token_ids == tokens[9:]
    assert counts.max() > 1 and model.generate(ids(9), 30).token_ids != tokens[9:]


def test_min_p_keeps_what_transformers_keeps():
    logits = np.float32(np.random.default_rng(0).normal(size=12))
    warped = transformers.MinPLogitsWarper(0.25)(None, torch.tensor(logits[None]) / 0.8).softmax(-1)[0]
    sample = Sampler(SamplingParams(temperature=0.8, min_p=0.25, seed=0))
    counts = Counter(sample(logits, place) for place in range(3000))
    assert [counts[token] / 3000 for token in range(12)] == pytest.approx(warped.tolist(), abs=0.025)
    assert set(counts) == set(warped.nonzero().flatten().tolist()) != set(range(12))


def test_n_results_differ_repeat_with_a_seed_and_read_the_prompt_once(tiny, on_backend, monkeypatch):
    model, options = on_backend(tiny.path), {"temperature": 1.0, "seed": 3}
    first, steps = model.generate(ids(30), 6, **options), count_fed(model, monkeypatch)
    results = model.generate_batch([ids(30)], 6, n=7, **options)  # more than its four slots
    assert sum(steps) == 29 + 7 * 6
    assert results[0] == first and len({tuple(done.token_ids) for done in results}) == 7
    assert model.generate_batch([ids(4), ids(30)], 6, n=2, **options)[2:] == results[:2]
    assert model.generate_batch([ids(30)], 6, n=7) == [model.generate(ids(30), 6)] * 7


def test_a_beam_ends_at_a_stop_string(demo):
    with load(demo, "cpu", threads=1) as model:
        results = model.generate_batch(["The loop"], 30, num_beams=3, n=3, stop=" t")
        for done in results:
            assert done.finish_reason == "stop" and bytes(done.token_ids).decode() == done.text + " t"
        assert len({done.text for done in results}) == 3
        assert "".join(model.stream("The loop", 30, num_beams=3, stop=" t")) == results[0].text


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n": 2}, "generate_batch"),
        ({"n": 0}, "n must be"),
        ({"num_beams": 5}, "room for 4"),
        ({"num_beams": 2, "temperature": 1}, "temperature of 0"),
        ({"min_p": 1.5}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"logit_bias": {-1: 1}}, "outside the vocabulary"),
        ({"logit_bias": {VOCAB: 1}}, "outside the vocabulary"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias must"),
        ({"logit_bias": [1]}, "logit_bias must"),
        ({"logit_bias": dict.fromkeys(range(VOCAB), -np.inf)}, "leave no token"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"regex": "a"}, "no tokenizer"),
        ({"regex": "a", "json_schema": {}}, "cannot go with"),
    ],
)
def test_a_bad_option_is_named(tiny, options, message):
    with load(tiny.path, "cpu", threads=1) as model, pytest.raises(InputError, match=message):
        model.generate([1], 4, **options)


def test_pythons_keywords_are_the_engines_options():
    assert {x.name for x in fields(SamplingParams)} - Options.__annotations__.keys() == {
        "max_tokens",
        "logprobs",
        "echo",
        "max_length",
    }
    assert SamplingParams.of(1, {name: getattr(SamplingParams, name) for name in Options.__annotations__})
