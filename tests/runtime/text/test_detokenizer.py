import random

import pytest
from tokenizers import Tokenizer, decoders, models

from mdha.runtime.text.detokenizer import TextStream
from mdha.runtime.text.spelling import Spelling
from mdha.runtime.text.tokenizer import ContextLengthError, Vocabulary
from tests.support.tokenizers import merged_bytes, pieces, word_pieces


def streamed(tokenizer, context, answer):
    stream = TextStream(tokenizer, context, ())
    return "".join(map(stream.push, answer)) + stream.flush()


@pytest.mark.parametrize("make", [pieces, merged_bytes, word_pieces])
def test_prompt_and_streamed_text_are_the_tokenizers_decoding_of_both(make):
    tokenizer, draw = make(), random.Random(0)
    for _ in range(500):
        texts = ["".join(draw.choices([*"ab  .é漢🙂\ufffd", "<s>", "<s>" * 5], k=draw.randrange(9))) for _ in range(2)]
        prompt, answer = (tokenizer.encode(text).ids for text in texts)
        assert tokenizer.decode(prompt) + streamed(tokenizer, prompt, answer) == tokenizer.decode(prompt + answer)


@pytest.mark.parametrize("make", [pieces, merged_bytes])
def test_a_prompt_that_ends_inside_a_character_is_not_repeated(make):
    tokenizer = make()
    ids = tokenizer.encode("some words 語ह").ids
    assert streamed(tokenizer, ids[:-1], ids[-1:]) == streamed(tokenizer, ids[:-2], ids[-2:]) == "ह"


def test_a_stray_byte_after_a_sent_character_costs_only_itself():
    tokenizer = pieces()
    answer = [tokenizer.token_to_id(name) for name in ("<0xC3>", "<0xA9>", "<0xFF>", "▁a", "▁b", "<0xC3>")]
    assert streamed(tokenizer, tokenizer.encode("x").ids, answer) == "é\ufffd a b\ufffd"


@pytest.mark.parametrize("make", [pieces, merged_bytes, word_pieces])
def test_any_tokens_can_be_streamed(make):
    tokenizer, draw = make(), random.Random(0)
    for _ in range(200):
        answer = draw.choices(range(tokenizer.get_vocab_size() + 2), k=20)
        text, whole = streamed(tokenizer, [], answer), tokenizer.decode(answer)
        assert text == whole or (make is pieces and "\ufffd" in text)


def test_a_huge_text_is_refused_after_a_part_of_it_and_one_that_fits_is_encoded_whole():
    tokenizer, lengths = pieces(), []
    tokenizer.add_tokens(["=" * 100])

    class Watched:
        def __getattr__(self, name):
            return getattr(tokenizer, name)

        def encode_batch_fast(self, texts, **options):
            lengths.extend(map(len, texts))
            return tokenizer.encode_batch_fast(texts, **options)

    vocabulary = Vocabulary(400, 32_768, Watched())
    with pytest.raises(ContextLengthError):
        vocabulary.ids("a" * 3_000_000)
    assert sum(lengths) < 100_000
    assert vocabulary.ids("=" * 100 * 2000) == tokenizer.encode("=" * 100 * 2000).ids


@pytest.mark.parametrize(
    "stop, expected", [("<s>", "ab"), ("b<s>", "a"), ("<s>d", "abc"), ("<s>c<s>", "ab"), ("<s>x", None), ("s", None)]
)
def test_a_stop_string_may_hold_special_tokens(stop, expected):
    tokenizer = merged_bytes()
    answer, stream, text = tokenizer.encode("ab<s>c<s>d").ids, TextStream(tokenizer, [], [stop]), ""
    assert stream.would_stop(answer) == (expected is not None)
    for token in answer:
        text += "" if stream.stopped else stream.push(token)
    assert (text + stream.flush(), stream.stopped) == (expected or "abcd", expected is not None)


def test_spaces_are_cleaned_up_as_transformers_does_it():
    from transformers import PreTrainedTokenizerBase

    tokenizer, draw = merged_bytes(), random.Random(0)
    for _ in range(300):
        text = " ".join(draw.choices(["a", ".", ",", "'", "n't", "'ve", "'s", "no", "?"], k=5))
        stream = TextStream(tokenizer, [], (), clean_up=True)
        ours = "".join(map(stream.push, tokenizer.encode(text).ids)) + stream.flush()
        assert ours == PreTrainedTokenizerBase.clean_up_tokenization(None, text)


def test_a_token_that_the_decoder_panics_on_leaves_the_others_spelt():
    tokenizer = Tokenizer(models.BPE({" ": 0, "a": 1}, []))
    tokenizer.decoder = decoders.Strip(" ", 1, 1)
    assert Spelling(tokenizer).of(1, False) == b"a"
