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


def gguf_of(source: str, kind: str) -> Path:
    """A Llama or a Qwen2 with a tied head, for timing. As `llama-quantize` does, Q4_0 keeps that table in Q8_0."""
    import gguf
    from transformers import AutoModel

    path = FOLDER / f"{source.rpartition('/')[2]}-{kind}.gguf"
    if path.exists():
        return path
    model, writer = AutoModel.from_pretrained(source.removeprefix("hf:")), gguf.GGUFWriter(path, "llama")
    config = model.config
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
        stored = gguf.GGMLQuantizationType["F32" if value.dim() == 1 else kind if layer else "Q8_0"]
        data = gguf.quantize(value.float().numpy(), stored)
        writer.add_tensor(f"{layer}{_NAMES['.'.join(parts)]}.{suffix}", data, raw_dtype=stored)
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
