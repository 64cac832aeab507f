"""A source's tokenizer, chat template and end tokens, with transformers as the oracle."""

import json

import pytest
import sentencepiece
import tokenizers
import transformers as hf

from mdha import InputError, ParityError
from mdha.export import export
from mdha.export.tasks.generator_text import check_text
from mdha.models.huggingface import open_pretrained
from mdha.models.huggingface.tokenizer import text_settings
from mdha.models.text import Text
from mdha.models.text_options import with_options
from mdha.runtime.bundle.manifest import TextSettings
from mdha.runtime.text.chat_template import render_chat
from mdha.runtime.text.conversation import Conversation
from tests.models.test_huggingface import WORDS, fast, llama, words
from tests.support.tokenizers import merged_bytes, pieces

TURNS = "{% for m in messages %}{{ m.role }}: BODY<|end|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}")
PARTS = "{% for x in m.content %}{{ x.text }}{% endfor %}"


def check(text, size=None):
    return check_text(text, TextSettings(vocab_size=size or text.tokenizer.get_vocab_size(), eos_ids=text.eos_ids))


def chatty(template=PLAIN, end="<|end|>"):
    core = merged_bytes()
    core.add_special_tokens(["<|end|>"])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, chat_template=template)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        PARTS,
        "{{ m.content[0]['text'] | trim }}",
        "{% if m.role == 'system' %}{{ m.content + '' }}{% else %}" + PARTS + "{% endif %}",
    ],
)
def test_a_message_keeps_its_text_however_the_template_reads_it(body):
    text = text_settings(chatty(TURNS.replace("BODY", body)))
    assert check(text) == ["5 texts and 4 chats give transformers' ids"]
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": [{"type": "text", "text": "y"}]}]
    assert render_chat(text.chat, Conversation.of(messages)) == "system: x<|end|>user: y<|end|>a:"


def test_other_ids_than_transformers_fail_the_gate(monkeypatch):
    class Shouting(hf.PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.upper(), **options)

    with pytest.raises(InputError, match="Shouting encodes"):
        check(text_settings(Shouting(tokenizer_object=merged_bytes())))
    monkeypatch.setattr("mdha.runtime.text.chat_template._to_json", repr)
    with pytest.raises(ParityError, match="depart from transformers"):
        check(text_settings(chatty(TURNS.replace("BODY", "{{ m.content | tojson }} "))))


def test_our_own_model_without_an_end_token_takes_a_template():
    text = with_options(Text(ends_by_length=True), 264, tokenizer=chatty().backend_tokenizer, chat_template=PLAIN)
    check(text)
    with pytest.raises(InputError, match="could never end"):
        check(with_options(text, 264, eos_ids=[0]))


def test_a_chat_that_can_never_end_is_refused():
    with pytest.raises(InputError, match=r"closes an answer with '<\|end\|>'.*--eos-id 0 --eos-id 263"):
        check(text := text_settings(chatty(end="<s>")))
    assert check(with_options(text, 264, eos_ids=[0, 263]))
    with pytest.raises(InputError, match="no end token"):
        check(text_settings(chatty(PLAIN.replace("<|end|>", "\n"), None)))


@pytest.mark.parametrize(
    "size, fits", [(264, True), (320, True), (512, True), (600, False), (1024, False), (200, False)]
)
def test_a_tokenizer_may_lack_only_the_ids_that_pad_the_table(size, fits):
    if fits:
        assert check(Text(merged_bytes()), size) == []
    else:
        with pytest.raises(InputError, match="the one it was trained with"):
            check(Text(merged_bytes()), size)


def test_a_special_token_of_the_vocabulary_may_lie_beyond_the_models_ids():
    core = merged_bytes()
    core.add_special_tokens([core.id_to_token(262)])
    assert check(Text(core), 262) == []


def test_a_template_may_not_write_an_id_that_the_model_lacks():
    with pytest.raises(InputError, match="id 263, but the model has 263"):
        check(text_settings(chatty()), 263)


def test_the_export_refuses_a_folder_whose_tokenizer_is_another_models(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path)
    fast().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"text for {len(WORDS)} of"):
        export(tmp_path, tmp_path / "bundle", max_length=8)


def test_randomness_from_training_is_off_and_stays_on_in_the_callers_tokenizer():
    dropping, sampling = (
        pieces(),
        tokenizers.Tokenizer(tokenizers.models.Unigram([("?", 0), ("a", -1), ("aa", -1.9)], 0)),
    )
    expected = [x.encode("aa " * 20).ids for x in (dropping, sampling)]
    dropping.model.dropout, sampling.model.alpha = 0.9, 0.1
    for core, ids in zip((dropping, sampling), expected, strict=True):
        for given in (core, hf.PreTrainedTokenizerFast(tokenizer_object=core)):
            check(text := with_options(Text(), 999, tokenizer=given))
            assert text.tokenizer.encode("aa " * 20).ids == ids
    assert dropping.model.dropout and sampling.model.alpha


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json", "chat_template.jinja"])
def test_a_template_is_found_wherever_it_was_saved(file, tmp_path):
    words().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / file).write_text(PLAIN if file.endswith("jinja") else json.dumps({"chat_template": PLAIN}))
    assert with_options(Text(), 99, tokenizer=tmp_path).template == PLAIN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(encoding, tmp_path):
    model = llama(vocab_size=264)
    model.generation_config.update(no_repeat_ngram_size=3)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    chatty().save_pretrained(tmp_path)
    for file in (*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"):
        file.write_text(file.read_text("utf-8"), encoding)
    text = open_pretrained(tmp_path).text
    assert (text.generation, text.template, text.eos_ids) == ({"no_repeat_ngram_size": 3}, PLAIN, (2, 263))


def test_marians_sentencepiece_files_become_a_tokenizer(tmp_path):
    names = ["</s>", "<unk>", ">>de<<"]
    for side, line in (
        ("source", "the cat sat by a warm-ish [stove] & ^"),
        ("target", "die kätzin saß öfter äö 日本 語"),
    ):
        options = {"model_prefix": str(tmp_path / side), "vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([line, line[4:]]), **options)
        model = sentencepiece.SentencePieceProcessor(str(tmp_path / f"{side}.model"))
        names += model.id_to_piece(list(range(3, len(model))))
    names = dict.fromkeys([*names, "日本", "<pad>"])
    (tmp_path / "vocab.json").write_text(json.dumps({name: index for index, name in enumerate(names)}))
    files = [str(tmp_path / name) for name in ("source.model", "target.model", "vocab.json")]
    theirs = hf.MarianTokenizer(*files)
    check(text := text_settings(hf.MarianTokenizer(*files, sp_model_kwargs={"enable_sampling": True, "alpha": 0.1})))
    for line in (">>de<< the cat", " a  wärm äö stove ", "日本 日本語 語", "die katze</s>sat", "ﬁ [a]"):
        ids = theirs(line).input_ids
        assert text.tokenizer.encode(line).ids == ids
    target = theirs(text_target="die kätzin saß").input_ids
    assert text.tokenizer.decode(target) == theirs.decode(target, skip_special_tokens=True)


def test_a_templates_first_token_is_the_tokenizers_or_is_asked_for():
    core, options = words(), {"eos_ids": [3], "chat_template": "{{ bos_token }}" + PLAIN}
    with pytest.raises(InputError, match="reads bos_token"):
        with_options(Text(), 99, tokenizer=core, **options)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    text = with_options(Text(), 99, tokenizer=core, **options)
    assert render_chat(text.chat, Conversation.of([{"role": "user", "content": "a"}])) == "<s>user: a<|end|>a:"
