import numpy as np
import pytest
import torch
from torch import nn

from mdha import InputError
from mdha.models import ConvolutionalAttention, DecoderConfig, GridMask
from tests.support import models
from tests.support.models import DECODERS, close, full_pass, ids, randomised
from tests.support.oracle import Oracle


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_follows_the_formulas_whole_and_with_state(name):
    model, tokens = models.decoder(**DECODERS[name]), ids(11)
    expected = Oracle(model).logits(tokens)
    close(full_pass(model, tokens), expected)
    state, parts = None, []
    for chunk in torch.tensor([tokens]).split([1, 4, 1, 5], 1):
        logits, state = model.step(chunk, state)
        parts.append(logits[0])
    close(torch.cat(parts), expected)


@pytest.mark.parametrize("pad", [0, 7, -100])
@pytest.mark.parametrize("positions", ["learned", "rotary", "alibi"])
def test_left_padded_prompts_equal_their_solo_runs(pad, positions):
    model, prompts = models.decoder(positions=positions), [ids(1), ids(2, 1), ids(9, 2), []]
    tokens = torch.tensor([[pad] * (9 - len(prompt)) + prompt for prompt in prompts])
    padding = torch.tensor([[index < 9 - len(prompt) for index in range(9)] for prompt in prompts])
    logits, state = model.step(tokens, padding_mask=padding)
    assert logits.isfinite().all() and all(x.isfinite().all() for x in state.tensors.values())
    following, _ = model.step(torch.full((4, 1), 5), state)
    for row, prompt in enumerate(prompts):
        close(torch.cat([logits[row, 9 - len(prompt) :], following[row]]), full_pass(model, [*prompt, 5]))


@pytest.mark.parametrize("taps", ["centred", "causal"])
def test_encoder_follows_the_formulas_and_ignores_padding(taps):
    tokens, options = ids(7), {"encoder_taps": taps, "labels": ["a", "b"]}
    oracle = Oracle(models.encoder(**options, output="scores"), causal=False, causal_taps=taps == "causal")
    hidden = oracle.hidden(tokens)
    padded, padding = torch.tensor([[3, 3, *tokens, 3]]), torch.tensor([[True] * 2 + [False] * 7 + [True]])
    close(models.encoder(**options)(padded, padding)[0, 2:9], hidden)
    close(models.encoder(**options, output="embedding")(padded, padding)[0], hidden.mean(0))
    scores = models.encoder(**options, output="scores", pooling="first")(padded, padding)
    close(scores[0], oracle.linear(hidden[0], "head"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("placement", ["pre", "post"])
def test_encoder_decoder_without_taps_is_torchs_transformer(placement):
    ours = models.encoder_decoder(conv="none", activation="relu", positions="none", norm_placement=placement)
    theirs = nn.Transformer(32, 2, 2, 2, 128, 0.0, batch_first=True, norm_first=placement == "pre")
    for mine, stack in ((ours.encoder, theirs.encoder), (ours, theirs.decoder)):
        stack.norm = mine.norm
        for block, layer in zip(mine.layers, stack.layers, strict=True):
            layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attention.qkv.parameters()
            layer.self_attn.out_proj = block.attention.output
            layer.linear1, layer.linear2 = block.feed_forward.up, block.feed_forward.down
            layer.norm1, layer.norm2 = block.attention_norm, block.feed_forward_norm
            if (cross := block.cross_attention) is not None:
                layer.norm2, layer.norm3 = block.cross_attention_norm, block.feed_forward_norm
                layer.multihead_attn.in_proj_weight.data = torch.cat([cross.q.weight, cross.kv.weight])
                layer.multihead_attn.in_proj_bias.data = torch.cat([cross.q.bias, cross.kv.bias])
                layer.multihead_attn.out_proj = cross.output
    source, target = torch.tensor([ids(9), ids(9, 1)]), torch.tensor([ids(5, 2), ids(5, 3)])
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    hidden = theirs(
        ours.encoder.embedding(source),
        ours.embedding(target),
        tgt_mask=theirs.generate_square_subsequent_mask(5),
        src_key_padding_mask=padding,
        memory_key_padding_mask=padding,
    )
    close(ours(source, target, padding), hidden @ ours.head["weight"].T + ours.head["bias"])


def test_vision_transformer_convolves_over_the_patch_sequence():
    model, image = models.vision(), torch.randn(3, 16, 16)
    oracle = Oracle(model, causal=False, causal_taps=False)
    w = oracle.weights
    patches = [image[:, y : y + 4, x : x + 4].numpy().ravel() for y in range(0, 16, 4) for x in range(0, 16, 4)]
    tokens = np.array(patches) @ w["patches.weight"].reshape(32, -1).T + w["patches.bias"]
    hidden = oracle.blocks(np.vstack([w["class_token"][0], tokens]) + w["positions"][0])
    close(model(image[None])[0], oracle.linear(hidden[0], "head"))


@pytest.mark.parametrize("stride, class_token", [(1, False), (2, True)])
def test_convolutional_attention_is_cvts(stride, class_token):
    from transformers.models.cvt.modeling_cvt import CvtSelfAttention

    ours = randomised(ConvolutionalAttention(16, 2, (4, 6), kv_stride=stride, class_token=class_token))
    theirs = CvtSelfAttention(2, 16, 3, 1, 1, 1, stride, "dw_bn", True, 0.0, class_token).eval()
    for part, conv, linear in zip(("query", "key", "value"), ours.conv, ours.qkv, strict=True):
        projection = getattr(theirs, f"convolution_projection_{part}").convolution_projection
        projection.convolution.load_state_dict(conv[0].state_dict())
        projection.normalization.load_state_dict(conv[1].state_dict())
        getattr(theirs, f"projection_{part}").load_state_dict(linear.state_dict())
    x = torch.randn(2, 24 + class_token, 16)
    close(ours(x), ours.output(theirs(x, 4, 6)))


def test_gridmask_keeps_stripes_at_the_given_offsets():
    mask = GridMask(r=0.5, d=4, delta_x=1, delta_y=0)(torch.ones(1, 4, 8))[0]
    assert mask.tolist() == [[1] * 8] * 2 + [[0, 1, 1, 0] * 2] * 2


def test_gridmask_is_seeded_draws_per_image_and_rests_in_eval():
    images = torch.ones(16, 3, 120, 120)
    first, second = (GridMask(r=0.6, d=(10, 30), seed=1)(images) for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first[0], first[1])
    assert first.mean().item() == pytest.approx(2 * 0.6 - 0.6**2, abs=0.03)
    assert GridMask().eval()(images) is images


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"width": 30, "heads": 4}, "heads"),
        ({"kernel_size": 0}, "kernel_size"),
        ({"taps": "all"}, "taps"),
        ({"widht": 8}, "widht"),
        ({"kv_heads": 3}, "kv_heads"),
        ({"layers": 2.5}, "layers"),
    ],
)
def test_a_config_error_names_the_field(fields, named):
    with pytest.raises(InputError, match=named):
        DecoderConfig(**fields)
