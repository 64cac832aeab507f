"""A decoder with each of the four recurrences, attention sinks and experts. The scans are transformers' own."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import mamba_selective_scan
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from tests.export.decoder.attentions import COUNT, Attend, sinks
from tests.export.decoder.decoders import WIDTH, Apply, Stack, experts
from tests.support.models import randomised

KEY, VALUE = 5, 40  # Neither fills a whole number of vectors.


class Recurrent(nn.Module):
    """Primer's convolution in front of `scan(q, k, v, gates, rates)`, with four heads that share two of q and k."""

    def __init__(self, scan, gates, rates, key=KEY, value=VALUE):
        super().__init__()
        self.scan, self.sizes, width = scan, [2 * key, 2 * key, 4 * value], 4 * key + 4 * value
        self.qkv, self.conv = nn.Linear(WIDTH, width), nn.Conv1d(width, width, 4, padding=3, groups=width)
        self.gates, self.rates, self.out = (
            nn.Linear(WIDTH, gates),
            nn.Parameter(torch.ones(rates)),
            nn.Linear(4 * value, WIDTH),
        )

    def forward(self, x):
        q, k, v = F.silu(self.conv(self.qkv(x).mT)[..., : x.shape[1]].mT).split(self.sizes, -1)
        heads = q.unflatten(2, (2, -1)), k.unflatten(2, (2, -1)), v.unflatten(2, (4, -1))
        return self.out(self.scan(*heads, self.gates(x), -0.1 * self.rates.exp()).flatten(2))


def gated_delta(q, k, v, gates, rates):
    decay, beta = rates[0] * F.softplus(gates[..., :4]), gates[..., 4:].sigmoid()
    return torch_chunk_gated_delta_rule(q, k, v, decay, beta, 16, use_qk_l2norm_in_kernel=True)[0]


def kda(q, k, v, gates, rates):
    decay, beta = rates * F.softplus(gates[..., 4:].unflatten(2, (4, KEY))), gates[..., :4].sigmoid()
    q, k = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2)
    return chunk_kimi_delta_attention(q, k, v, decay, beta, 16, use_qk_l2norm_in_kernel=True)[0]


def mamba2(q, k, v, gates, rates):
    return mamba2_chunk_scan(v, gates, rates[0], k, q, 16, D=rates[1], dt_softplus=True)


def mamba1(q, k, v, gates, rates):
    x, b, c = (y.flatten(2).mT for y in (v, k, q))
    return mamba_selective_scan(x, gates.mT, rates, b, c, z=x, delta_softplus=True).mT


SCANS = {
    "gated delta rule": lambda: Recurrent(gated_delta, 8, (1, 4)),
    "KDA": lambda: Recurrent(kda, 4 + 4 * KEY, (4, KEY)),
    "Mamba-2": lambda: Recurrent(mamba2, 4, (2, 4)),
    "Mamba-1": lambda: Recurrent(mamba1, 4 * VALUE, (4 * VALUE, 2 * KEY)),
}
OTHERS = {
    "sinks": lambda: Attend(sinks, COUNT, kv_heads=2),
    "experts": lambda: Apply(experts, nn.Linear(WIDTH, 4), (4, WIDTH, WIDTH)),
}


def hybrid(*names):
    layers = [(SCANS | OTHERS)[name]() for name in names or SCANS | OTHERS]
    return randomised(Stack(*(nn.Sequential(nn.LayerNorm(WIDTH), layer) for layer in layers)))
