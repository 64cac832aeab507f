"""Published models' shapes with random bf16 weights, as transformers folders."""

from pathlib import Path

from benchmarks.common import FOLDER

_LLAMA = {"tie_word_embeddings": True, "max_position_embeddings": 32768}
_HYBRID = _LLAMA | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
_MIXTURE = _LLAMA | {"num_local_experts": 32, "num_experts_per_tok": 4}
SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", 896, 4864, 24, 14, 2, 151936, _LLAMA),
    "Llama-3.2-3B": ("llama", 3072, 8192, 28, 24, 8, 128256, _LLAMA),
    "Qwen3.5-0.8B": ("qwen3_5_text", 1024, 3584, 24, 8, 2, 248320, _HYBRID),
    "mixture": ("mixtral", 1024, 512, 6, 16, 4, 8192, _MIXTURE),
    "dense": ("llama", 1024, 4 * 512, 6, 16, 4, 8192, _LLAMA),
}
_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


def source_of(name: str) -> str:
    """The folder of a shape, made on first use. Any other name is a SOURCE already."""
    if name not in SHAPES:
        return name
    if not (path := FOLDER / name).exists():
        _save(name, path)
    return str(path)


def _save(name: str, path: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, *sizes, more = SHAPES[name]
    config = AutoConfig.for_model(kind, **dict(zip(_FIELDS.split(), sizes, strict=True)), **more)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path)
