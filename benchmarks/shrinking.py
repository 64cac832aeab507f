"""Any of transformers' causal families at a tiny size, with each kind of layer that it has, and random weights."""

import re
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

VOCAB, LENGTH = 128, 96
_LAYERS = r"(num_)?(hidden_|decoder_|n_)?layers?|num_blocks"
_SIZES = {
    r".*vocab_size.*": VOCAB,
    r"(attention_)?hidden_size|d_model|n_embd|(word_)?embed(ding)?_(proj_)?(dim|size)|emb_dim|lru_width": 64,
    r".*(intermediate|ffn|ff|mlp).*(size|dim)|d_ff|dff|n_inner|d_inner|dim_ff": 64,
    r".*(key_value|kv).*heads.*|linear_num_key_heads": 2,
    r".*n_groups?|.*num_groups?|topk_group": 1,
    r".*heads|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_dim|.*d_head|dim_head|head_size|d_kv|kv_channels": 16,
    r".*rank|state_size|.*d_state|ssm_state_size|.*per_layer_input": 16,
    r".*per_tok.*|moe_k|moe_topk|.*top_k.*": 2,
    r".*shared_experts?": 1,
    r".*experts": 4,
    r".*window(_size)?|attention_chunk_size": 12,
    r".*chunk_size": 16,
    r"max_position_embeddings|n_positions|max_seq_len|context_length|max_target_positions": LENGTH,
    r"first_k_dense_replace|num_dense_layers|.*_layer_offset|moe_layer_start_index": 1,
    r".*_layer_period|full_attention_interval": 2,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_ZAMBA = {"num_hidden_layers": 3, "attention_hidden_size": 128, "attention_head_dim": 32}
_OWN: dict[str, dict[str, Any]] = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "qwen4_exp_text": _INDEXER,
    "bailing_hybrid": {"num_expert_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 97},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots3_note_text": {
        "per_layer_config": {},
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_qk_rope_head_dim": 8,
    },
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2], "index_num_heads": 2, "mlp_only_layers": [0]}
    | {"layer_types": ["sliding_attention", "indexed_attention", "sliding_attention"]},
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA2 | {"layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "reformer": {"axial_pos_embds": False},
    "whisper": {"begin_suppress_tokens": None},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": _ZAMBA | {"layers_block_type": ["mamba", "hybrid", "hybrid"]},
}
"""What the rules above do not get right for a family."""


def _fields(config: Any) -> dict[str, Any]:
    given, fields = config.to_dict(), dict[str, Any]()
    depth = next((x for name, x in given.items() if re.fullmatch(_LAYERS, name) and type(x) is int), None)
    depth = depth or getattr(config, "num_hidden_layers", 0)
    lists = {
        name: x
        for name, x in given.items()
        if isinstance(x, list) and len(x) == depth > 3 and "rope_section" not in name
    }
    kinds = [str([x[layer] for x in lists.values()]) for layer in range(depth)]
    kept = sorted({0, *map(kinds.index, kinds)})[:3]
    kept = kept if kept[1:] else [0, 1]
    for name, x in given.items():
        if name in config.sub_configs and hasattr(sub := getattr(config, name), "to_dict"):
            fields[name] = _fields(sub) | {"model_type": sub.model_type} | _OWN.get(sub.model_type, {})
        elif name in lists:
            fields[name] = [min(y, 64) if type(y) is int and y > 64 else y for y in (x[layer] for layer in kept)]
        elif type(x) is not int:
            fields |= {name: [VOCAB - 1]} if name.endswith("token_id") and isinstance(x, list) else {}
        elif re.fullmatch(_LAYERS, name) or name in ("depth", "encoder_layers"):
            fields[name] = len(kept)
        elif re.search("token_(id|index)$", name):
            fields[name] = min(x, VOCAB - 1)
        elif x > 0 and (size := next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), 0)):
            fields[name] = min(x, size)
    if given.get("kv_lora_rank"):
        fields |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in fields else {})
    return fields


def shrunk(family: str) -> Any:
    """Its convolutions and biases are random too, as identity taps and zeros would hide a lost state."""
    kind = CONFIG_MAPPING[family]
    own = _OWN.get(family, {})
    config = kind(**_fields(kind()) | {"is_decoder": True} | own)
    with torch.device("meta"):
        if (size := AutoModelForCausalLM.from_config(config).num_parameters()) > 2e7:
            raise ValueError(f"it still has {size} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for x in model.parameters():
            x.add_(torch.randn_like(x) * (0.1 if x.dim() < 2 else 0.5 * x.shape[-1] ** -0.5))
        model(torch.arange(3, 23)[None], use_cache=False)
    return model
