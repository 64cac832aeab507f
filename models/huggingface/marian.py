"""Marian's tokenizer, which transformers runs in Python, as a tokenizer.json."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_NEVER = -1000.0  # A score for each character, far below that of any piece.
_UNKNOWN = "\U0010ffff"


def marian_tokenizer(tokenizer: Any) -> Tokenizer | None:
    """The source's SentencePiece model cuts the text, and a vocabulary that both languages share numbers the pieces."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(Path(tokenizer.spm_files[0]).read_bytes())
    names = sorted(tokenizer.encoder, key=tokenizer.encoder.get)
    numbered = [tokenizer.encoder[name] for name in names] == list(range(len(names)))
    if tokenizer.separate_vocabs or proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM or not numbered:
        return None
    scores = {x.piece: x.score for x in proto.pieces if x.type in (x.NORMAL, x.USER_DEFINED)}
    pieces = [(name, scores.get(name, _NEVER * len(name) - 1)) for name in names]
    core = Tokenizer(models.Unigram(pieces, tokenizer.unk_token_id))

    # A run of characters that the source's model lacks is one piece: the other language's, or else the unknown one.
    letters = {" ", *(piece for piece in scores if len(piece) == 1)}
    other = f"[^{re.escape(''.join(sorted(letters)))}]"
    wholes = "|".join(re.escape(name) for name in names if letters.isdisjoint(name)) or _UNKNOWN
    table = proto.normalizer_spec.precompiled_charsmap
    core.normalizer = normalizers.Sequence(
        [
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Replace(Regex(r"\A +| +\z"), ""),
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Replace(Regex(f"(?<!{other})(?={other})(?!(?:{wholes})(?!{other})){other}+"), _UNKNOWN),
        ]
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = tokenizer.eos_token
    core.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, tokenizer.eos_token_id)])
    core.add_tokens([AddedToken(code, normalized=False) for code in tokenizer.supported_language_codes])
    for _, token in sorted(tokenizer.added_tokens_decoder.items()):
        core.add_tokens([AddedToken(token.content, normalized=False, special=token.special)])
    return core
