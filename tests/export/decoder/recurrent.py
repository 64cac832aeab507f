"""Layers that carry state from token to token, as users write them."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.export.decoder.decoders import WIDTH, Apply


def appended(x, gate):
    h, rows = torch.zeros(x.shape[0], WIDTH), []
    for t in range(x.size(1)):
        keep = gate(x[:, t] + h).sigmoid()
        h = keep * h + (1 - keep) * x[:, t]
        rows.append(h)
    return torch.stack(rows, 1)


def fast_weights(x, q, k):
    """A matrix for a state, written into a buffer, and read before it is updated."""
    keys, out, state = F.normalize(k(x), dim=-1), torch.empty_like(x), x.new_zeros(len(x), 4, WIDTH)
    for t in range(x.shape[1]):
        out[:, t] = torch.einsum("bk,bkv->bv", q(x[:, t]), state)
        state = 0.9 * state + keys[:, t, :, None] * x[:, t, None]
    return out


def from_the_second(x):
    out = x.clone()
    for t in range(1, x.shape[1]):
        out[:, t] += 0.5 * out[:, t - 1].tanh() - 0.25 * x[:, t - 1]
    return out


def running_mean(x):
    total, rows = 0, []
    for t in range(x.shape[1]):
        total = total + x[:, t : t + 1]
        rows.append(total / (t + 1))
    return torch.cat(rows, dim=1)


def zipped(x, gate):
    h, out = None, torch.zeros_like(x)
    for t, (row, keep) in enumerate(zip(x.unbind(1), gate(x).sigmoid().transpose(0, 1), strict=True)):
        h = row if h is None else keep * h + row
        out[:, t] = h.tanh()
    return out


def with_a_cell(x, cell, start):
    state, rows = (start.expand(len(x), -1), torch.zeros(len(x), WIDTH)), []
    for row in x.split(1, dim=1):
        state = cell(row[:, 0], state)
        rows.append(state[0])
    return torch.cat([row.unsqueeze(1) for row in rows], 1)


def linear_attention(x, q, k):
    q, k = F.elu(q(x)) + 1, F.elu(k(x)) + 1
    summed = (k[..., None] * x[..., None, :]).cumsum(1)
    return (q[..., None] * summed).sum(2) / (q * k.cumsum(1)).sum(-1, keepdim=True)


def counted(x):
    counts = ((x[..., :2] > 0).long() * torch.tensor([1, -300])).cumsum(1) + (x[..., :2] > 1).cumsum(1)
    return x * (counts % 7).float().mean(-1, keepdim=True).cos()


def in_log_space(x):
    """minGRU's parallel form."""
    decays = F.pad(F.logsigmoid(x + 3).cumsum(1), (0, 0, 1, 0))
    return (decays + (F.pad(x, (0, 0, 1, 0)) - decays).logcumsumexp(1))[:, 1:] + x.cummax(1).values


def by_index(x, cell):
    rows, state, results = x.unbind(axis=1), None, []
    for index in range(len(rows)):
        results.append(state := cell(rows[index], state))
    return torch.stack(results, axis=1)


def grown(x):
    h, out = 0, x[:, :0]
    for row in x.chunk(x.shape[1], 1):
        h = (0.5 * h + row).tanh()
        out = torch.cat([out, h], 1)
    return out


def keyed(function):
    return Apply(function, nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 4))


LOOPS = {
    "appended": lambda: Apply(appended, nn.Linear(WIDTH, WIDTH)),
    "fast weights": lambda: keyed(fast_weights),
    "from the second": lambda: Apply(from_the_second),
    "running mean": lambda: Apply(running_mean),
    "zipped": lambda: Apply(zipped, nn.Linear(WIDTH, WIDTH)),
    "LSTMCell": lambda: Apply(with_a_cell, nn.LSTMCell(WIDTH, WIDTH), (1, WIDTH)),
    "GRUCell": lambda: Apply(by_index, nn.GRUCell(WIDTH, WIDTH)),
    "LSTM": lambda: Apply(lambda x, rnn: rnn(x)[0], nn.LSTM(WIDTH, 2 * WIDTH, 3, batch_first=True, proj_size=WIDTH)),
    "GRU": lambda: Apply(lambda x, rnn: rnn(x.transpose(0, 1))[0].transpose(0, 1), nn.GRU(WIDTH, WIDTH, bias=False)),
    "RNN": lambda: Apply(lambda x, rnn: rnn(x)[0], nn.RNN(WIDTH, WIDTH, batch_first=True)),
    "grown": lambda: Apply(grown),
    "log space": lambda: Apply(in_log_space),
}
SUMS = {"linear attention": lambda: keyed(linear_attention), "integers": lambda: Apply(counted)}
