"""Tiny models with random taps and non-zero biases, since identity kernels and zeros hide state faults."""

import numpy as np
import torch

from mdha.models import (
    Decoder,
    DecoderConfig,
    Encoder,
    EncoderConfig,
    EncoderDecoder,
    EncoderDecoderConfig,
    VisionConfig,
    VisionTransformer,
)

SIZES = {"width": 32, "heads": 2, "layers": 2}
VOCAB, MAX_LENGTH = 61, 48
TOKENS = SIZES | {"vocab_size": VOCAB, "max_length": MAX_LENGTH}


def randomised(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, value in [*model.named_parameters(), *model.named_buffers()]:
            noise = torch.randn(value.shape, generator=generator)
            if name.endswith("running_var") or (value.dim() == 1 and name.endswith("weight")):
                value.copy_(1 + 0.2 * noise.clamp(-2, 2))
            elif name.endswith(("bias", "running_mean")):
                value.copy_(0.2 * noise)
            elif isinstance(value, torch.nn.Parameter):
                value.copy_(noise * value[0].numel() ** -0.5)
    return model.eval()


def decoder(seed=0, **options):
    return randomised(Decoder(DecoderConfig(**TOKENS | options)), seed)


def encoder(**options):
    return randomised(Encoder(EncoderConfig(**TOKENS | options)))


def encoder_decoder(**options):
    return randomised(EncoderDecoder(EncoderDecoderConfig(**TOKENS | {"encoder_layers": 2} | options)))


def vision(**options):
    fields = SIZES | {"labels": list("abcdefg"), "image_size": 16, "patch_size": 4}
    return randomised(VisionTransformer(VisionConfig(**fields | options)))


def ids(count, seed=0, vocab=VOCAB):
    return np.random.default_rng(seed).integers(vocab, size=count).tolist()


@torch.no_grad()
def full_pass(model, tokens):
    return model(torch.tensor([tokens]))[0].numpy()


def close(actual, expected, tolerance=1e-4):
    actual, expected = (x.detach().numpy() if torch.is_tensor(x) else x for x in (actual, expected))
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0, equal_nan=False)


DECODERS = {
    "primer-ez": {},
    "plain transformer": {
        "conv": "none",
        "activation": "relu",
        "positions": "sinusoidal",
        "norm_placement": "post",
    },
    "full primer": {"query_from_key": True, "norm_placement": "primer", "taps": "shared_heads"},
    "llama-like": {
        "positions": "rotary",
        "kv_heads": 1,
        "norm": "rms",
        "gated": True,
        "activation": "silu",
        "bias": False,
        "conv_bias": False,
        "tie_head": True,
        "head_bias": False,
    },
    "alibi, taps on q and v": {
        "positions": "alibi",
        "width": 48,
        "heads": 3,
        "conv_on": "qv",
        "taps": "single",
    },
    "wide kernel, odd head size": {"kernel_size": 7, "width": 30, "activation": "gelu_tanh"},
    "separable": {"conv": "separable", "kv_heads": 1, "kernel_size": 2, "activation": "gelu"},
    "full convolution": {"conv": "full", "embedding_scale": 2.0},
    "width-one kernel": {"kernel_size": 1, "conv_on": "k", "positions": "none"},
}
