"""Tiny tokenizers of the kinds that models come with."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def pieces():
    """Llama 2's kind: spaces are part of pieces, and unknown characters become byte tokens."""
    letters = [*string.ascii_lowercase]
    names = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, *("▁" + x for x in letters)]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", x) for x in letters], unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(names[:2])
    return tokenizer


def merged_bytes():
    """GPT-2's kind, where a token can hold the end of one character and the start of the next."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizer.model.get_trainer()
    trainer.initial_alphabet, trainer.special_tokens = pre_tokenizers.ByteLevel.alphabet(), ["<s>"]
    trainer.vocab_size, trainer.show_progress = 263, False
    tokenizer.train_from_iterator([" é", " à", " ü", "a漢", "a汉", "🙂é", "🙃é"], trainer)
    return tokenizer


def word_pieces():
    """BERT's kind."""
    names = ["[UNK]", "<s>", ".", *"abé漢", *("##" + x for x in "abé")]
    tokenizer = Tokenizer(models.WordPiece({name: index for index, name in enumerate(names)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.add_special_tokens(names[:2])
    return tokenizer


def word_ends():
    """The first GPT's kind, where a word's last piece carries the space after it."""
    names = ["<unk>", "<s>", *(x + end for end in ("</w>", "") for x in [*"abé123truefals", "true"])]
    vocab = {name: index for index, name in enumerate(dict.fromkeys(names))}
    tokenizer = Tokenizer(models.BPE(vocab, [], unk_token="<unk>", end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    tokenizer.add_special_tokens(names[:2])
    return tokenizer
