"""Tiny models with random weights, saved as the hub has them."""

import string

import torch
import transformers as hf

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *string.printable[:94],
    *(f"##{x}" for x in string.ascii_letters),
]
TEXTS = ["The cat sat on the mat.", "a", "Tokens, and MORE tokens: " * 9, "né 日本 ok"]
LIMIT = 48


def noisy(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for x in model.parameters():
            x.add_(torch.randn_like(x) * (0.1 if x.dim() < 2 else x[0].numel() ** -0.5))
    return model.eval()


def text_folder(folder, family="bert", auto=hf.AutoModel, **fields):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 64}
    ids = {"vocab_size": len(WORDS), "max_position_embeddings": LIMIT + 2, "pad_token_id": 0}
    model = noisy(auto.from_config(hf.AutoConfig.for_model(family, **sizes | ids | fields)))
    tokenizer = hf.BertTokenizer({x: i for i, x in enumerate(WORDS)}, do_lower_case=False, model_max_length=LIMIT)
    if getattr(model.config, "type_vocab_size", 0) < 2:
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def alone(model, tokenizer, text, pair=None):
    return model(**tokenizer(text, pair, truncation=True, return_tensors="pt"))[0][0].numpy()
