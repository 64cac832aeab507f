"""The architectures as plain float64 loops, written from the formulas. It shares no code with the package."""

import math

import numpy as np


def convolve(x, taps, bias, current):
    """y[t, c] = bias[c] + sum over j of taps[c, j] * x[t + j - current, c], with zeros outside."""
    y = np.zeros_like(x) + bias
    for t in range(len(x)):
        for j in range(taps.shape[1]):
            if 0 <= t + j - current < len(x):
                y[t] += taps[:, j] * x[t + j - current]
    return y


class Oracle:
    def __init__(self, model, config=None, causal=True, causal_taps=True):
        self.weights = {name: value.double().numpy() for name, value in model.state_dict().items()}
        self.config, self.causal = config or model.config, causal
        size = self.config.kernel_size
        self.current = size - 1 if causal_taps else (size - 1) // 2

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, x, name):
        if self.config.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config.norm_eps)
        return x * self.weights[f"{name}.weight"] + self.weights.get(f"{name}.bias", 0)

    def projections(self, x, prefix):
        c, size = self.config, self.config.width // self.config.heads
        widths = {"q": c.width, "k": (c.kv_heads or c.heads) * size, "v": (c.kv_heads or c.heads) * size}
        found, row, tap = {}, 0, 0
        for part in "kv" if c.query_from_key else "qkv":
            rows = slice(row, row := row + widths[part])
            weight = self.weights[f"{prefix}qkv.weight"][rows]
            bias = self.weights[f"{prefix}qkv.bias"][rows] if c.bias else 0

            def taps(x, distinct, start):
                chosen = [start + channel % distinct for channel in range(x.shape[1])]
                shift = self.weights[f"{prefix}conv.bias"][chosen] if c.conv_bias else 0
                return convolve(x, self.weights[f"{prefix}conv.weight"][chosen, 0], shift, self.current)

            if c.conv == "full":
                each = [convolve(x, weight[out], 0, self.current).sum(1) for out in range(len(weight))]
                found[part] = np.stack(each, 1) + bias
            elif c.conv == "separable":
                found[part], tap = taps(x, c.width, tap) @ weight.T + bias, tap + c.width
            else:
                found[part] = x @ weight.T + bias
                if c.conv == "depthwise" and part in c.conv_on:
                    distinct = {"per_head": widths[part], "shared_heads": size, "single": 1}[c.taps]
                    found[part], tap = taps(found[part], distinct, tap), tap + distinct
        if c.query_from_key:
            found["q"] = self.linear(found["k"], f"{prefix}query")
        return [found[part].reshape(len(x), -1, size) for part in "qkv"]

    def attention(self, x, prefix):
        q, k, v = self.projections(x, prefix)
        (length, heads, size), positions = q.shape, getattr(self.config, "positions", None)
        if positions == "rotary":
            turn = np.exp(1j * np.outer(range(length), 10000.0 ** (-np.arange(0, size, 2) / size)))[:, None]
            q, k = ((z[..., : size // 2] + 1j * z[..., size // 2 :]) * turn for z in (q, k))
            q, k = (np.concatenate([z.real, z.imag], -1) for z in (q, k))
        slopes = {2: [2**-4, 2**-8], 3: [2**-4, 2**-8, 2**-2]}[heads] if positions == "alibi" else [0] * heads
        out = np.zeros_like(q)
        for head in range(heads):
            shared = head * k.shape[1] // heads
            for t in range(length):
                seen = np.arange(t + 1 if self.causal else length)
                scores = k[seen, shared] @ q[t, head] / math.sqrt(size) - slopes[head] * abs(seen - t)
                weights = np.exp(scores - scores.max())
                out[t, head] = weights @ v[seen, shared] / weights.sum()
        return self.linear(out.reshape(length, -1), f"{prefix}output")

    def feed_forward(self, x, prefix):
        activate = {
            "squared_relu": lambda z: np.maximum(z, 0) ** 2,
            "relu": lambda z: np.maximum(z, 0),
            "silu": lambda z: z / (1 + np.exp(-z)),
            "gelu": lambda z: z / 2 * (1 + np.vectorize(math.erf)(z / math.sqrt(2))),
            "gelu_tanh": lambda z: z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))),
        }[self.config.activation]
        up = self.linear(x, f"{prefix}up")
        inner = activate(self.linear(x, f"{prefix}gate")) * up if self.config.gated else activate(up)
        return self.linear(inner, f"{prefix}down")

    def blocks(self, x):
        placement = self.config.norm_placement
        for layer in range(self.config.layers):
            for name in ("attention", "feed_forward"):
                branch, prefix, norm = (
                    getattr(self, name),
                    f"layers.{layer}.{name}.",
                    f"layers.{layer}.{name}_norm",
                )
                if placement == "post":
                    x = self.norm(x + branch(x, prefix), norm)
                elif placement == "primer" and name == "feed_forward":
                    x = x + self.norm(branch(x, prefix), norm)
                else:
                    x = x + branch(self.norm(x, norm), prefix)
        return self.norm(x, "norm")

    def hidden(self, tokens):
        c = self.config
        x = self.weights["embedding.weight"][tokens] * c.embedding_scale
        if c.positions == "learned":
            x = x + self.weights["positions.weight"][: len(tokens)]
        elif c.positions == "sinusoidal":
            for t, channel in np.ndindex(x.shape):
                x[t, channel] += (math.sin, math.cos)[channel % 2](t / 10000 ** (channel // 2 * 2 / c.width))
        return self.blocks(x)

    def logits(self, tokens):
        head = self.weights["embedding.weight" if self.config.tie_head else "head.weight"]
        return self.hidden(tokens) @ head.T + self.weights.get("head.bias", 0)
