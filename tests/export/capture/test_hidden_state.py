import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mdha import InputError
from mdha.export.tasks.select import Options, task_for
from tests.export.stateless.user_modules import Fn


def check(function):
    module = Fn(function, calls=0, last=None, seen=[], table=torch.arange(8.0), longest=0)
    module.register_buffer("history", torch.zeros(4))
    module.register_buffer("steps", torch.tensor(0))
    before = copy.deepcopy(module.state_dict())
    try:
        task_for(module, Options({"x": torch.randn(2, 5, 4)}), max_length=40, max_batch=4)
    finally:
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
        assert (module.calls, module.last, module.seen) == (0, None, [])


def in_a_buffer(self, x):
    result = x + self.history
    self.history.copy_(x[0, -1])
    return result


def in_an_attribute(self, x):
    previous, self.last = self.last, x.mean()
    return x if previous is None else x + previous


def every_thousandth_call(self, x):
    self.calls += 1
    return x * 2 if self.calls % 1000 == 0 else x


def after_a_warm_up(self, x):
    self.steps += 1
    return x * (self.steps < 500)


def slow_average(self, x):
    self.history.lerp_(x.mean((0, 1)), 1e-9)
    return x - self.history


def rescaled_for_the_longest_so_far(self, x):
    self.longest = max(self.longest, x.shape[1])
    return x / max(1, self.longest / 32)


def in_a_weight(self, x):
    self.linear.weight.data.mul_(0.9)
    return self.linear(x)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (in_a_buffer, "history"),
        (in_an_attribute, "last"),
        (every_thousandth_call, "calls"),
        (after_a_warm_up, "steps"),
        (slow_average, "history"),
        (rescaled_for_the_longest_so_far, "longest"),
        (in_a_weight, "linear.weight"),
    ],
)
def test_state_that_changes_later_results_is_refused_by_name(function, named):
    with pytest.raises(InputError, match=f"keeps state between calls in {named},"):
        check(function)


@pytest.mark.parametrize("function", [lambda self, x: F.dropout(x, 0.1), lambda self, x: x * (random.random() > 0.2)])
def test_randomness_in_eval_mode_is_refused_by_name(function):
    module = nn.Sequential(nn.Linear(4, 4), Fn(function))
    with pytest.raises(InputError, match=r"^1 \(Fn\) draws random numbers"):
        task_for(module, Options({"input": torch.randn(2, 5, 4)}), max_length=40, max_batch=4)


def kept_for_logging(self, x):
    self.calls, self.last = self.calls + 1, self.linear(x)
    self.seen.append(x.mean())
    return self.last + 1


def growing_table(self, x):
    if len(self.table) < x.shape[1]:
        self.table = torch.arange(x.shape[1]).float()
    return x + self.table[: x.shape[1], None]


def layer_drop(self, x):
    return x if torch.rand([]) < 0.5 and self.training else self.linear(x)


def clipped_weights(self, x):
    self.linear.weight.data.clamp_(-0.1, 0.1)
    return self.linear(x)


@pytest.mark.parametrize("function", [kept_for_logging, growing_table, layer_drop, clipped_weights])
def test_what_changes_no_result_is_accepted_and_the_module_is_untouched(function):
    check(function)
