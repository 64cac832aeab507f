from collections import Counter
from functools import partial

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordLevel

from mdha import InputError
from mdha.models.train import byte_tokenizer
from mdha.runtime import Model, load
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.engine.request import Request
from mdha.runtime.engine.sampler import Sampler
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.loading import open_backend
from mdha.runtime.text.detokenizer import TextStream
from tests.support.models import VOCAB, full_pass, ids


@pytest.fixture(scope="module")
def model(demo):
    with load(demo, "cpu", threads=1) as loaded:
        yield loaded


def scripted(tokenizer, tokens, stop=(), context=(), eos=()):
    """The pieces of text that a model choosing `tokens` would stream, and why it ended."""
    updates = []
    text = partial(TextStream, tokenizer, context, stop)
    request = Request([0], None, SamplingParams(), len(tokens), frozenset(eos), text, updates.append)
    for token in tokens:
        if not request.done:
            request.accept(*request.choose(np.eye(256)[None, token]))
    return [update.text for update in updates if update.text], updates[-1].finish_reason


def words(*pieces, decoder=None):
    tokenizer = Tokenizer(WordLevel({piece: index for index, piece in enumerate(pieces)}, pieces[0]))
    tokenizer.decoder = decoder or decoders.Fuse()
    return tokenizer


def test_streams_never_split_a_character():
    data = list("é漢🙂".encode())
    assert scripted(byte_tokenizer(), data) == (["é", "漢", "🙂"], "length")
    for cut in range(1, len(data)):
        assert "".join(scripted(byte_tokenizer(), data[:cut])[0]) == bytes(data[:cut]).decode(errors="replace")


def test_a_stop_string_across_tokens_is_held_back():
    tokenizer = words("xE", "N", "Dy")
    assert scripted(tokenizer, [0, 1, 2, 0], ["END"]) == (["x"], "stop")
    assert scripted(tokenizer, [0, 1], ["END"]) == (["x", "EN"], "length")
    assert scripted(tokenizer, [0, 1, 2], ["END"], eos=[2]) == (["x", "EN"], "stop")


def test_the_first_words_space_survives():
    tokenizer = words("▁a", "▁b", decoder=decoders.Metaspace())
    assert scripted(tokenizer, [1, 0], context=[0])[0] == [" b", " a"]


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, np.array([1, 25, 2.25, 6.25]) / 34.5),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1, "top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_right_distribution(options, expected):
    sample, logits = Sampler(SamplingParams(seed=0, **options)), np.log(np.float32([0.1, 0.5, 0.15, 0.25]))
    counts = Counter(sample(logits, place) for place in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(expected[token] > 0 for token in counts)


def test_a_seed_repeats_alone_streamed_and_in_a_batch(model):
    options = {"max_tokens": 40, "temperature": 1.0, "seed": 3}
    text = model.generate("The ", **options).text
    assert text == "".join(model.stream("The ", **options)) == model.generate_batch(["A", "The "], **options)[1].text
    assert text != model.generate("The ", **options | {"seed": 4}).text


def test_the_demo_writes_words_and_stops(model):
    whole = model.generate("The function", 60)
    assert whole.finish_reason == "length" and whole.token_ids == list(whole.text.encode())
    assert {"the", "is", "a", "of", "to"} & set(whole.text.split())
    stopped = model.generate("The function", 60, stop=whole.text[20:24])
    assert (stopped.text, stopped.finish_reason) == (
        whole.text[: whole.text.index(whole.text[20:24])],
        "stop",
    )


def test_generation_ends_at_the_length_limit(model):
    assert len(model.generate("a" * 505, 100).token_ids) == 7
    assert model.generate("a", 0).token_ids == []


@pytest.mark.parametrize(
    "prompt, options, message",
    [
        ("", {}, "empty"),
        ("a" * 513, {}, "at most 512"),
        ("a" * 10**7, {}, "at most 512"),
        ("a" * 512, {}, "fills"),
        ("\ud800", {}, "Unicode"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": [""]}, "stop"),
    ],
    ids=range(10),
)
def test_bad_requests_are_refused_before_the_first_piece(model, prompt, options, message):
    with pytest.raises(InputError, match=message):
        model.stream(prompt, **options)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 2}, {"stop": "object is"}])
def test_speculation_changes_nothing_but_the_number_of_steps(model, demo, options, monkeypatch):
    prompt = "The value of the object is the value of the object. " * 6
    with load(demo, "cpu", threads=1, speculate=True, prefix_cache_bytes=2**24) as guessing:
        steps, run = [], guessing.engine.pool.run
        monkeypatch.setattr(guessing.engine.pool, "run", lambda feeds: steps.append(1) or run(feeds))
        completion = guessing.generate(prompt, 300, **options)
        assert completion == model.generate(prompt, 300, **options)
        assert options or len(steps) < 0.75 * len(completion.token_ids)
        longer = (prompt + completion.text)[:480]
        assert guessing.generate(longer, 9) == model.generate(longer, 9)


def test_an_unknown_option_is_refused_by_name(model):
    with pytest.raises(TypeError, match=r"'temprature'; choose from .*temperature"):
        model.generate("a", temprature=1)


def test_ids_that_the_tokenizer_lacks_are_never_chosen_unless_they_end_the_text(tiny, monkeypatch):
    known, bundle = [*range(10), 20, 21], open_bundle(tiny.path)
    bundle.manifest.text.eos_ids = [VOCAB - 1]
    tokenizer = Tokenizer(WordLevel({f"w{index}": index for index in known}, "w0"))
    monkeypatch.setattr("mdha.runtime.engine.engine.open_tokenizer", lambda file: tokenizer)
    allowed, prompts = np.array([*known, VOCAB - 1]), [ids(3, seed) for seed in range(12)]
    with Model(bundle, open_backend(bundle, "cpu", threads=1)) as model:
        best = [[allowed[full_pass(tiny.model, prompt)[-1, allowed].argmax()]] for prompt in prompts]
        assert [x.token_ids for x in model.generate_batch(prompts, 1)] == best
        for options in ({}, {"top_k": 30}, {"top_p": 0.999}):
            drawn = [model.generate([1], 20, temperature=50, seed=seed, **options).token_ids for seed in range(12)]
            assert set().union(*drawn) == set(allowed)
        ((_, update),) = model.engine.follow([model.engine.request([1], SamplingParams(1, logprobs=20))])
        assert set(update.alternatives) == set(allowed)
