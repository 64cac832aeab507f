"""Causal attentions that the fused operator does not compute, as people write them."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.export.decoder.decoders import VOCAB, WIDTH, Apply, depthwise, distances, heads, merged, rotate_halves

COUNT, SIZE, LEARNED, PAD = 4, 8, 3, 0


class Attend(nn.Module):
    """`function(q, k, v, *parts)`, on four heads that share `kv_heads` of K and V."""

    def __init__(self, function, *parts, kv_heads=COUNT):
        super().__init__()
        self.q, self.kv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * kv_heads * SIZE)
        self.inner, self.out = Apply(lambda qkv, *parts: function(*qkv, *parts), *parts), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        k, v = (heads(y, SIZE) for y in self.kv(x).chunk(2, -1))
        k, v = (y.repeat(1, COUNT // y.shape[1], 1, 1) for y in (k, v))
        return self.out(merged(self.inner((heads(self.q(x), SIZE), k, v))))


def later(x):
    return distances(x.shape[-2]) < 0


def causal(scores, filling=-torch.inf):
    return scores.masked_fill(later(scores), filling).softmax(-1)


def scored(change, *parts, filling=-1e9, **options):
    """`change(scores, *parts)` comes before the mask."""
    return Attend(lambda q, k, v, *parts: causal(change(q @ k.mT / 3, *parts), filling) @ v, *parts, **options)


def weighted(change, *parts):
    """`change(weights, *parts)` comes after the softmax."""
    return Attend(lambda q, k, v, *parts: change(causal(q @ k.mT / 3), *parts) @ v, *parts)


def by_halves(scores):
    near, far = scores.chunk(2, 1)
    return torch.cat([near - 0.3 * distances(scores.shape[-1]).abs(), far.clamp(max=0.5)], 1)


def head_by_head(q, k, v):
    return causal(torch.stack([(q[:, at] @ k[:, at].mT).clamp(max=at) for at in range(COUNT)], 1)) @ v


def across_heads(x, layer):
    return layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def talking_by_einsum(q, k, v, before, after):
    scores = torch.einsum("bhij,hg->bgij", torch.einsum("bhid,bhjd->bhij", q, k), before)
    return torch.einsum("bhij,bhjd->bhid", torch.einsum("gh,bhij->bgij", after, causal(scores)), v)


def talking_by_convolution(q, k, v, before, after):
    return after(causal(before(rotate_halves(q) @ rotate_halves(k).mT), -1e4)) @ v


def peak_before_the_mask(scores):
    scores = scores.clamp(-1, 1)
    return scores - scores.amax(-1, keepdim=True).detach()


def renormalised(weights):
    weights = weights * 0.9 ** distances(weights.shape[-1]).abs()
    return weights / weights.sum(-1, keepdim=True)


def spelled_out(q, k, v):
    scores = F.gelu(q @ k.mT).masked_fill(later(q), -torch.inf)
    powers = (scores - scores.max(-1, keepdim=True).values).exp()
    return powers @ v / (powers.sum(-1, keepdim=True) + 0.1)


def symmetric(q, k, v):
    scores = q @ k.mT
    return causal(scores + scores.mT) @ v


def gated_by_key(q, k, v):
    return causal(q @ k.mT + F.logsigmoid(v[..., 0]).unsqueeze(2), -1e9) @ v


def time_first(q, k, v):
    q, k, v = (x.permute(2, 0, 1, 3) for x in (q, k, v))
    scores = torch.einsum("ibnd,jbnd->ijbn", q, k).sin()
    weights = scores.masked_fill((distances(len(q)) < 0)[:, :, None, None], -1e30).softmax(1)
    return torch.einsum("ijbn,jbnd->bnid", weights, v)


def sinks(q, k, v, sink):
    scores = (q @ k.mT / 3).masked_fill(later(q), torch.finfo(torch.float32).min)
    scores = torch.cat([scores, sink.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def with_memory(x, memory):
    return torch.cat([memory.expand(x.shape[0], -1, -1, -1), x], 2)


def prefix_tuning(q, k, v, keys, values):
    seen = torch.ones(q.shape[2], q.shape[2] + LEARNED, dtype=torch.bool).tril(LEARNED)
    return F.scaled_dot_product_attention(q, with_memory(k, keys), with_memory(v, values), seen)


def talking_memory(q, k, v, keys, values, mix):
    scores = torch.einsum("bhij,hg->bgij", q @ with_memory(k, keys).mT, mix)
    hidden = F.pad(distances(q.shape[2]) <= 0, (LEARNED, 0), value=False)
    return scores.masked_fill(hidden, -1e9).softmax(-1) @ with_memory(v, values)


def torchs_own(x, attention):
    return attention(x, x, x, attn_mask=later(x), need_weights=attention.add_zero_attn)[0]


def by_indices(q, k, v):
    rows, columns = torch.triu_indices(q.shape[2], q.shape[2], 1)
    scores = q @ k.mT
    scores[:, :, rows, columns] = -torch.inf
    return scores.softmax(-1) @ v


def mask_by_indices(q, k, v):
    seen, at = torch.zeros(q.shape[2], q.shape[2]), torch.tril_indices(q.shape[2], q.shape[2])
    seen[at[0], at[1]] = 1
    return (q @ k.mT).masked_fill(seen == 0, -1e9).softmax(-1) @ v


def mixing(bias=False):
    return nn.Linear(COUNT, COUNT, bias=bias)


MEMORY = (COUNT, LEARNED, SIZE)
PER_PAIR = {
    "split by head": lambda: scored(by_halves, kv_heads=2),
    "head by head": lambda: Attend(head_by_head),
    "any function": lambda: scored(lambda x: x * x.sigmoid() / (1 + x.abs()), filling=-1e4),
    "times both positions": lambda: scored(lambda x: x * (0.3 * distances(x.shape[-1])).cos()),
    "linear": lambda: scored(across_heads, nn.Sequential(mixing(True), nn.ReLU(), mixing(True))),
    "einsum": lambda: Attend(talking_by_einsum, (COUNT, COUNT), (COUNT, COUNT), kv_heads=1),
    "convolution": lambda: Attend(
        talking_by_convolution, nn.Conv2d(COUNT, 6, 1, groups=2), nn.Conv2d(6, COUNT, 1, bias=False)
    ),
    "peak before the mask": lambda: scored(peak_before_the_mask),
    "renormalised": lambda: weighted(renormalised),
    "clipped weights": lambda: weighted(lambda x: (1.1 * x - 0.05).clamp(0, 1)),
    "spelled out": lambda: Attend(spelled_out),
    "no softmax": lambda: Attend(lambda q, k, v: (q @ k.mT / 8).relu().tril() @ v),
    "symmetric": lambda: Attend(symmetric),
    "gated by key": lambda: Attend(gated_by_key),
    "time first": lambda: Attend(time_first),
}
LEARNED_KEYS = {
    "sinks": lambda: Attend(sinks, COUNT, kv_heads=2),
    "prefix tuning": lambda: Attend(prefix_tuning, MEMORY, MEMORY),
    "talking memory": lambda: Attend(talking_memory, MEMORY, MEMORY, (COUNT, COUNT)),
    "bias kv": lambda: Apply(torchs_own, nn.MultiheadAttention(WIDTH, COUNT, add_bias_kv=True, batch_first=True)),
    "zero attn": lambda: Apply(
        torchs_own, nn.MultiheadAttention(WIDTH, COUNT, add_bias_kv=True, add_zero_attn=True, batch_first=True)
    ),
}
BY_INDICES = {"scores": lambda: Attend(by_indices), "mask": lambda: Attend(mask_by_indices)}


class Prompted(nn.Module):
    """Learned embeddings in front of the tokens, under each usual spelling of the mask."""

    def __init__(self, cut_last=False, rows=50):
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(rows, WIDTH)
        self.prompt, self.conv = nn.Parameter(torch.ones(LEARNED, WIDTH)), depthwise(3, padding=2)
        self.register_buffer("seen", torch.ones(1, 1, rows, rows).tril())
        self.layers = nn.ModuleList(
            [
                Attend(lambda q, k, v: F.scaled_dot_product_attention(*map(rotate_halves, (q, k)), v, is_causal=True)),
                Attend(self.by_buffer),
                Attend(self.open_prefix),
                scored(across_heads, mixing()),
            ]
        )
        self.last = nn.TransformerEncoderLayer(WIDTH, COUNT, 48, batch_first=True)
        self.head, self.cut_last = nn.Linear(WIDTH, VOCAB), cut_last

    def by_buffer(self, q, k, v):
        return (q @ k.mT).masked_fill(self.seen[:, :, : q.shape[2], : q.shape[2]] == 0, -1e9).softmax(-1) @ v

    def open_prefix(self, q, k, v):
        seen = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        seen[:LEARNED, :LEARNED] = True
        return F.scaled_dot_product_attention(q, k, v, seen)

    def forward(self, idx):
        x = torch.cat([self.prompt.expand(idx.shape[0], -1, -1), self.embed(idx)], 1)
        x = x + self.places(torch.arange(x.shape[1]))
        x = x + self.conv(x.mT)[..., : x.shape[1]].mT
        for layer in self.layers:
            x = x + layer(F.layer_norm(x, [WIDTH]))
        x = self.last(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))
        return self.head(x)[:, -idx.shape[1] :] if self.cut_last else self.head(x[:, LEARNED:])


class ByIds(nn.Module):
    """`function(ids, q, k, v)`."""

    def __init__(self, function):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, 96), nn.Linear(WIDTH, VOCAB)
        self.function = function

    def forward(self, idx):
        q, k, v = (heads(x, SIZE) for x in self.qkv(self.embed(idx)).chunk(3, -1))
        return self.head(merged(self.function(idx, q, k, v)))


def padded_and_clamped(idx, q, k, v):
    return (q @ k.mT).clamp(-2, 2).masked_fill((idx == PAD)[:, None, None] | later(q), -1e9).softmax(-1) @ v


def padded_time_first(idx, q, k, v):
    q, k, v = (x.permute(2, 0, 1, 3) for x in (q, k, v))
    seen = (distances(q.shape[0]) >= 0)[:, :, None] & (idx.T != PAD)[None]
    weights = torch.einsum("ibnd,jbnd->ijbn", q, k).masked_fill(~seen[..., None], -torch.inf).softmax(1)
    return torch.einsum("ijbn,jbnd->bnid", weights, v)


def padded_keys_first(idx, q, k, v):
    real = (idx.T != PAD).float()
    scores = k @ q.mT + (1 - real).T[:, None, :, None] * -1e9
    return scores.masked_fill(later(q).T, -1e9).softmax(-2).mT @ v


def sees_itself(idx, q, k, v):
    far = distances(idx.shape[1])
    return F.scaled_dot_product_attention(q, k, v, (idx != PAD)[:, None, None] & (far > 0) & (far < 6) | (far == 0))


def same_id(idx, q, k, v):
    wide = idx * 2**56 - 1
    return causal(q @ k.mT + 2.0 * (wide[:, None, :, None] == wide[:, None, None]), -1e9) @ v


class Crossing(nn.Module):
    """Cross-attention with a learned bias by distance, a soft cap and padding, and then with learned keys."""

    def __init__(self):
        super().__init__()
        self.source, self.target = nn.Embedding(VOCAB, WIDTH), nn.Embedding(VOCAB, WIDTH)
        self.q, self.kv, self.bias = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Embedding(9, COUNT)
        self.own, self.head = scored(lambda x: x), nn.Linear(WIDTH, VOCAB)
        self.second = nn.MultiheadAttention(WIDTH, COUNT, add_bias_kv=True, batch_first=True)

    def forward(self, src, tgt):
        memory, x = self.source(src), self.target(tgt)
        x = x + self.own(x)
        q, k, v = (heads(y, SIZE) for y in (self.q(x), *self.kv(memory).chunk(2, -1)))
        far = (torch.arange(tgt.shape[1])[:, None] - torch.arange(src.shape[1])).clamp(-4, 4) + 4
        scores = 2 * (q @ k.mT / 2).tanh() + self.bias(far).permute(2, 0, 1)
        x = x + merged(scores.masked_fill((src == PAD)[:, None, None], -torch.inf).softmax(-1) @ v)
        return self.head(x + self.second(x, memory, memory, key_padding_mask=src == PAD)[0])
