"""Decoders as people write them. None of them knows about mdha, or has a cache."""

import math

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, SIZE, BLOCK = 37, 32, 2, 16, 40


def heads(x, size=SIZE):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


def angles(length, size=SIZE):
    return torch.outer(torch.arange(length).float(), 100.0 ** (-torch.arange(0, size, 2) / size))


def rotate_halves(x):
    turn = angles(x.shape[-2], x.shape[-1]).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return x * turn.cos() + torch.cat([-second, first], -1) * turn.sin()


def rotate_pairs(x):
    turn, even, odd = angles(x.shape[-2], x.shape[-1]), x[..., 0::2], x[..., 1::2]
    return torch.stack([even * turn.cos() - odd * turn.sin(), even * turn.sin() + odd * turn.cos()], -1).flatten(-2)


def rotate_complex(x):
    turn = angles(x.shape[-2], x.shape[-1])
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(turn), turn)).flatten(-2)


def rotate_part(x):
    return torch.cat([rotate_halves(x[..., :8]), x[..., 8:]], -1)


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x.float() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x)


class Stack(nn.Module):
    """An embedding, residual layers and a head."""

    def __init__(self, *layers):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCAB, WIDTH), nn.ModuleList(layers)
        self.norm, self.head = RMSNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, idx):
        x = self.embed(idx)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(self.norm(x))


class Apply(nn.Module):
    """`function(x, *parts)`, where the parts are modules or parameters of these shapes."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(x if isinstance(x, nn.Module) else nn.Parameter(torch.ones(x)) for x in parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Attention(nn.Module):
    """`turn` changes Q and K, and `scores` their products. Without `scores`, torch's fused function attends."""

    def __init__(self, turn=lambda x: x, scores=None, kv_heads=HEADS, mask=None):
        super().__init__()
        self.turn, self.scores, self.mask = turn, scores, mask
        self.q, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, kv_heads * SIZE), nn.Linear(WIDTH, kv_heads * SIZE)

    def forward(self, x):
        q, k, v = self.turn(heads(self.q(x))), self.turn(heads(self.k(x))), heads(self.v(x))
        k, v = (y.repeat_interleave(HEADS // y.shape[1], 1) for y in (k, v))
        mask = self.mask(distances(x.shape[1])) if self.mask else None
        if self.scores is None:
            return self.out(merged(F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)))
        scores = self.scores(torch.einsum("bhid,bhjd->bhij", q, k) / 4)
        scores = scores.masked_fill(distances(x.shape[1]) < 0 if mask is None else ~mask, -1e9)
        return self.out(merged(scores.softmax(-1) @ v))


class NanoBlock(nn.Module):
    def __init__(self, width, count, block):
        super().__init__()
        self.ln_1, self.ln_2, self.count = nn.LayerNorm(width), nn.LayerNorm(width), count
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.dconv = nn.ModuleList(nn.Conv1d(width, width, 3, padding=2, groups=width) for _ in "qkv")
        self.c_fc, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.register_buffer("seen", torch.tril(torch.ones(block, block)).view(1, 1, block, block))

    def forward(self, x):
        B, T, C = x.size()
        parts = self.c_attn(self.ln_1(x)).split(C, dim=2)
        q, k, v = (
            conv(y.transpose(1, 2))[:, :, :T].transpose(1, 2).reshape(B, T, self.count, -1).transpose(1, 2)
            for conv, y in zip(self.dconv, parts, strict=True)
        )
        att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        att = F.softmax(att.masked_fill(self.seen[:, :, :T, :T] == 0, float("-inf")), dim=-1)
        x = x + self.c_proj((att @ v).transpose(1, 2).contiguous().view(B, T, C))
        return x + self.down(F.relu(self.c_fc(self.ln_2(x))) ** 2)


class NanoPrimer(nn.Module):
    """Like nanoGPT, it returns a tuple, and only the last position's logits unless it has targets."""

    def __init__(self, layers=2):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.h = nn.ModuleList(NanoBlock(WIDTH, HEADS, BLOCK) for _ in range(layers))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, idx, targets=None):
        assert idx.size(1) <= BLOCK, f"cannot forward {idx.size(1)} tokens"
        x = self.wte(idx) + self.wpe(torch.arange(0, idx.size(1), dtype=torch.long))
        for block in self.h:
            x = block(x)
        x = self.ln_f(x)
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


class TimeFirst(nn.Module):
    """torch's own layers, [length, batch], with the mask as an argument."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.register_buffer("table", angles(BLOCK, 2 * WIDTH).sin()[:, None])
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48)
        self.layers = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, src, mask):
        return self.head(self.layers(self.embed(src) + self.table[: len(src)], mask)).log_softmax(-1)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = nn.Embedding(VOCAB + 5, WIDTH), nn.Embedding(VOCAB, WIDTH)
        self.core, self.head = nn.Transformer(WIDTH, HEADS, 1, 1, 48, batch_first=True), nn.Linear(WIDTH, VOCAB)

    def forward(self, src, tgt):
        mask = nn.Transformer.generate_square_subsequent_mask(tgt.shape[1])
        return self.head(self.core(self.source(src), self.target(tgt), tgt_mask=mask))


def depthwise(taps, **options):
    return nn.Conv1d(WIDTH, WIDTH, taps, groups=WIDTH, **options)


def canon(x, conv):
    return x + conv(x.mT)[..., : x.shape[1]].mT


def canon_with_silu(x, conv):
    return x + F.silu(conv(F.pad(x.mT, (3, 0)))).mT


def unfolded_taps(x, taps):
    """Baichuan-M1's form: short taps for each head, on [batch, length, heads, size]."""
    windows = F.pad(x.unflatten(2, (HEADS, SIZE)), (0, 0, 0, 0, 1, 0)).unfold(1, 2, 1)
    return (windows * taps[:, None]).sum(-1).flatten(2)


def summed_shifts(x, taps):
    return sum(taps[i] * F.pad(x, (0, 0, i, 0))[:, : x.shape[1]] for i in range(3))


def added_in_place(x, taps):
    y = x * taps[0]
    y[:, 2:] += x[:, :-2] * taps[1]
    return y


def shifted_after_a_learned_row(x, first, mix):
    return torch.lerp(x, torch.cat([first.expand(len(x), 1, -1), x[:, :-1]], 1), mix)


def smeared(x, gate):
    return torch.cat([x[:, :1], x[:, 1:] + gate(x[:, 1:]).sigmoid() * x[:, :-1]], 1)


def two_convolutions_behind_one_pad(x, first, second):
    return second(first(F.pad(x.mT, (3, 0), value=0.5))).mT


def shared_across_heads(x, conv):
    return conv(x.unflatten(2, (HEADS, SIZE)).permute(0, 2, 3, 1).flatten(0, 1))[..., :-2].reshape(len(x), WIDTH, -1).mT


def experts(x, router, weights):
    flat = x.view(-1, WIDTH)
    shares, chosen = router(flat).softmax(-1).topk(2)
    results = torch.bmm(flat.repeat_interleave(2, 0)[:, None], weights[chosen.flatten()]).view(-1, 2, WIDTH)
    return (results * shares[..., None]).sum(1).view_as(x)


def differential(x, qkv, share):
    q, k, v = qkv(x).chunk(3, -1)
    scores = heads(q, 8) @ heads(k, 8).mT + torch.full((x.shape[1],) * 2, -math.inf).triu(1)
    weights = (scores - scores.amax(-1, keepdim=True)).softmax(-1).unflatten(1, (HEADS, 2))
    return merged((weights[:, :, 0] - share * weights[:, :, 1]) @ heads(v))


def query_bias(x, qkv, profile):
    """Inkling's form: each query's row gives a bias for each distance."""
    q, k, v = map(heads, qkv(x).chunk(3, -1))
    far = distances(x.shape[1])
    bias = profile(q).gather(-1, far.clamp(0, 5).expand(len(x), HEADS, -1, -1))
    return merged(F.scaled_dot_product_attention(q, k, v, torch.where(far >= 0, bias, -math.inf)))


def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def alibi(scores):
    return scores + torch.tensor([0.5, 0.125])[:, None, None] * torch.arange(scores.shape[-1])


def qkv():
    return nn.Linear(WIDTH, 3 * WIDTH)


# Each with the composite ops that it must give, apart from the usual ones.
def rolled_and_zeroed(x):
    before = x.roll(1, 1)
    before[:, 0] = 0
    return before


def softmax_by_hand(x, qkv):
    q, k, v = map(heads, qkv(x).chunk(3, -1))
    length = x.shape[1]
    mask = torch.hstack([torch.zeros(length, 0), torch.full((length, length), -math.inf).triu(1)])
    scores = mask + q @ k.mT / 4
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return merged(powers / powers.sum(-1)[..., None] @ v)


LAYERS = {
    "canon": (lambda: Apply(canon, depthwise(4, padding=3)), "CausalConv"),
    "canon with silu": (lambda: Apply(canon_with_silu, depthwise(4)), "CausalConv"),
    "unfolded taps": (lambda: Apply(unfolded_taps, (HEADS, 2)), "CausalConv"),
    "summed shifts": (lambda: Apply(summed_shifts, (3, WIDTH)), "CausalConv"),
    "added in place": (lambda: Apply(added_in_place, (2, WIDTH)), "CausalConv"),
    "learned first row": (lambda: Apply(shifted_after_a_learned_row, (1, 1, WIDTH), (WIDTH,)), "CausalConv"),
    "smear": (lambda: Apply(smeared, nn.Linear(WIDTH, 1)), "CausalConv"),
    "dilated": (lambda: Apply(canon, depthwise(3, padding=4, dilation=2)), "CausalConv"),
    "two convolutions": (
        lambda: Apply(two_convolutions_behind_one_pad, depthwise(2), nn.Conv1d(WIDTH, WIDTH, 3, groups=2)),
        "CausalConv CausalConv",
    ),
    "shared taps": (lambda: Apply(shared_across_heads, nn.Conv1d(SIZE, SIZE, 3, padding=2, groups=SIZE)), "CausalConv"),
    "pooled": (lambda: Apply(lambda x: F.avg_pool1d(F.pad(x.mT, (2, 0)), 3, 1).mT), "CausalConv"),
    "max pool": (lambda: Apply(lambda x: F.max_pool1d(F.pad(x.mT, (2, 0)), 3, 1).mT), "CausalConv"),
    "rolled and zeroed": (lambda: Apply(rolled_and_zeroed), "CausalConv"),
    "first row twice": (lambda: Apply(lambda x: torch.cat([x[:, :1], x[:, :-1]], 1)), "CausalConv"),
    "sinusoids": (lambda: Apply(lambda x: angles(x.shape[1], 2 * WIDTH).sin()), ""),
    "gelu": (lambda: Apply(lambda x, up: gelu_by_hand(up(x)), nn.Linear(WIDTH, WIDTH)), ""),
    "experts": (lambda: Apply(experts, nn.Linear(WIDTH, 4), (4, WIDTH, WIDTH)), ""),
    "rotary and grouped": (lambda: Attention(rotate_halves, kv_heads=1), "Rotary Rotary Attention"),
    "interleaved rotary": (lambda: Attention(rotate_pairs), "Rotary Rotary Attention"),
    "complex rotary": (lambda: Attention(rotate_complex), "Rotary Rotary Attention"),
    "partial rotary": (lambda: Attention(rotate_part), "Rotary Rotary Attention"),
    "qk norm": (lambda: Attention(nn.Sequential(RMSNorm(SIZE), Apply(rotate_halves))), "Rotary Rotary Attention"),
    "sliding window": (lambda: Attention(mask=lambda far: (far >= 0) & (far < 5)), "Attention"),
    "chunked": (
        lambda: Attention(mask=lambda far: (far >= 0) & (far <= torch.arange(far.shape[0])[:, None] % 4)),
        "Attention",
    ),
    "soft cap": (lambda: Attention(scores=lambda x: 2 * torch.tanh(x / 2)), "Attention"),
    "alibi": (lambda: Attention(scores=alibi), "Attention"),
    "distance bias": (
        lambda: Attention(scores=Apply(lambda x, table: x + table[:, distances(x.shape[-1]).clamp(0, 6)], (HEADS, 7))),
        "Attention",
    ),
    "query bias": (lambda: Apply(query_bias, qkv(), nn.Linear(SIZE, 6)), "Attention"),
    "softmax by hand": (lambda: Apply(softmax_by_hand, qkv()), "Attention"),
    "differential": (lambda: Apply(differential, qkv(), (1,)), "Attention Attention"),
}
