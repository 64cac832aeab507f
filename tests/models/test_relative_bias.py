"""T5's relative position bias, against transformers' T5."""

import pytest
import torch
import transformers

from tests.support import models
from tests.support.models import VOCAB, close, full_pass, ids, randomised


def as_ours(t5):
    tensors = {"head.weight": t5.lm_head.weight * (32**-0.5 if t5.config.scale_decoder_outputs else 1)}
    for prefix, stack in (("", t5.decoder), ("encoder.", t5.encoder)):
        own = {"embedding": stack.embed_tokens.weight, "norm": stack.final_layer_norm.weight}
        own["relative_bias"] = stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight
        for index, block in enumerate(stack.block):
            first, *crosses, last = block.layer
            attention, dense = first.SelfAttention, last.DenseReluDense
            layer = {
                "attention_norm": first.layer_norm.weight,
                "attention.qkv": torch.cat([attention.q.weight, attention.k.weight, attention.v.weight]),
                "attention.output": attention.o.weight,
                "feed_forward_norm": last.layer_norm.weight,
                "feed_forward.up": dense.wi.weight,
                "feed_forward.down": dense.wo.weight,
            }
            for cross in crosses:
                attention = cross.EncDecAttention
                layer["cross_attention_norm"] = cross.layer_norm.weight
                layer["cross_attention.q"], layer["cross_attention.output"] = attention.q.weight, attention.o.weight
                layer["cross_attention.kv"] = torch.cat([attention.k.weight, attention.v.weight])
            own |= {f"layers.{index}.{name}": value for name, value in layer.items()}
        tensors |= {f"{prefix}{name}.weight": value for name, value in own.items()}
    return tensors


@pytest.mark.parametrize("buckets, distance, length", [(32, 128, 150), (10, 17, 40)])
def test_an_encoder_decoder_without_taps_is_t5(buckets, distance, length):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 128, "num_heads": 2, "num_layers": 2, "vocab_size": VOCAB}
    relative = {"relative_attention_num_buckets": buckets, "relative_attention_max_distance": distance}
    theirs = randomised(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **relative)))
    t5 = {"activation": "relu", "norm": "rms", "norm_eps": 1e-6, "bias": False, "head_bias": False}
    t5 |= {"positions": "relative", "relative_buckets": buckets, "relative_distance": distance, "attention_scale": 1}
    ours = models.encoder_decoder(conv="none", head_size=8, max_length=length, **t5)
    ours.load_state_dict(as_ours(theirs))
    source, target = (torch.tensor([ids(length, seed), ids(length, seed + 1)]) for seed in (0, 2))
    padding = torch.arange(length) >= torch.tensor([[length], [9]])
    close(ours(source, target, padding), theirs(source, (~padding).long(), decoder_input_ids=target).logits)


def test_steps_and_padding_leave_the_offsets_as_they_are():
    model = models.decoder(positions="relative", relative_buckets=8, relative_distance=12)
    rows, padding = [ids(20), ids(20, 1)], torch.arange(20) < torch.tensor([[0], [5]])
    state, parts = None, []
    for tokens, mask in zip(*(x.split([7, 1, 12], 1) for x in (torch.tensor(rows), padding)), strict=True):
        logits, state = model.step(tokens, state, mask)
        parts.append(logits)
    close(torch.cat(parts, 1)[0], full_pass(model, rows[0]))
    close(torch.cat(parts, 1)[1, 5:], full_pass(model, rows[1][5:]))
