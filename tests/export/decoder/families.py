"""transformers' own classes at tiny size."""

import torch
import transformers

from tests.support.models import randomised

SMALL = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"max_position_embeddings": 48, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = SMALL | {"num_key_value_heads": 1, "intermediate_size": 48, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "gpt2": SMALL,
    "llama": LLAMA,
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "zaya": LLAMA | EXPERTS | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 1},
    "inkling_text": LLAMA
    | {"layer_types": ["hybrid_sliding", "hybrid"], "sliding_window_size": 6, "rel_extent": 9, "d_rel": 4}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 8, "log_scaling_n_floor": 4}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "t5": {"vocab_size": 61, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    | {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"},
    "gemma2": LLAMA | {"sliding_window": 6, "attn_logit_softcapping": 2.0, "_attn_implementation": "eager"},
    "gemma3_text": LLAMA | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "mistral": LLAMA | {"sliding_window": 6},
    "mixtral": LLAMA | {"num_local_experts": 4},
    "gpt_oss": LLAMA | {"num_local_experts": 4, "sliding_window": 6},
    "gpt_neox": SMALL | {"intermediate_size": 48},
    "gptj": SMALL | {"rotary_dim": 8},
    "opt": SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": SMALL,
    "falcon": SMALL,
    "phi": SMALL | {"intermediate_size": 48},
    "phi3": LLAMA,
    "mpt": SMALL | {"max_seq_len": 48},
    "gpt_neo": SMALL | {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "gpt_bigcode": SMALL,
    "cohere": LLAMA,
    "bart": SMALL
    | {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2},
}


def tiny(family, **fields):
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, SMALL) | fields)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config)
    buffers = {name: x.clone() for name, x in model.named_buffers()}
    for name, x in randomised(model).named_buffers():
        x.copy_(buffers[name])
    return model
