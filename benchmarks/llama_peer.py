"""A llama.cpp-style peer, such as ik_llama.cpp, through the programs of a build that you made."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.common import FOLDER, THREADS, Figures

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_HYBRID_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{
        f"linear_attn.{ours}": theirs
        for ours, theirs in {
            "in_proj_qkv": "attn_qkv",
            "in_proj_z": "attn_gate",
            "in_proj_b": "ssm_beta",
            "in_proj_a": "ssm_alpha",
            "conv1d": "ssm_conv1d",
            "norm": "ssm_norm",
            "out_proj": "ssm_out",
        }.items()
    },
}
_OF_THE_SCAN = {"dt_bias": "ssm_dt.bias", "A_log": "ssm_a"}


def gguf_of(source: str, kind: str) -> Path:
    """A Llama or a Qwen with a tied head, for timing. As `llama-quantize` does, Q4_0 keeps that table in Q8_0."""
    import gguf
    from transformers import AutoModel

    path = FOLDER / f"{source.rpartition('/')[2]}-{kind}.gguf"
    if path.exists():
        return path
    model = AutoModel.from_pretrained(source.removeprefix("hf:"))
    config, hybrid = model.config, model.config.model_type.startswith("qwen3_5")
    writer, names = gguf.GGUFWriter(path, "qwen35" if hybrid else "llama"), _HYBRID_NAMES if hybrid else _NAMES
    if hybrid:
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.head_dim // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    for name, value in model.state_dict().items():
        *parts, suffix = name.split(".")
        layer, parts = (f"blk.{parts[1]}.", parts[2:]) if parts[0] == "layers" else ("", parts)
        value = -value.exp() if suffix == "A_log" else value
        stored = gguf.GGMLQuantizationType["F32" if value.dim() != 2 else kind if layer else "Q8_0"]
        theirs = _OF_THE_SCAN.get(suffix) or f"{names['.'.join(parts)]}.{suffix}"
        writer.add_tensor(layer + theirs, gguf.quantize(value.squeeze().float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_peer(
    programs: Path,
    model: Path,
    flags: Sequence[str],
    contexts: Sequence[int],
    steps: int,
    streams: tuple[int, int, int] | None,
) -> Callable[[], Figures]:
    """`streams` is how many run together, the length of each one's prompt, and their steps."""

    def rates(count: int, lengths: Sequence[int], steps: int) -> list[tuple[float, float]]:
        sizes = [
            "-npp",
            ",".join(map(str, lengths)),
            "-ntg",
            steps,
            "-npl",
            count,
            "-c",
            count * (max(lengths) + steps + 32),
        ]
        command = [programs.resolve() / "llama-batched-bench", "-m", model.resolve(), "-t", THREADS, *sizes, *flags]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, cwd=FOLDER)
        rows = [line.split("|") for line in (done.stdout + done.stderr).splitlines() if line.startswith("|")]
        return [(float(row[6]), float(row[8])) for row in rows if row[1].strip().isdecimal()]

    def measure() -> Figures:
        figures = {}
        for context, (prefill, decode) in zip(contexts, rates(1, contexts, steps), strict=True):
            figures |= {f"decode {context}": decode, f"prefill {context}": prefill}
        return figures | (
            {f"{streams[0]} streams": rates(streams[0], streams[1:2], streams[2])[0][1]} if streams else {}
        )

    return measure
