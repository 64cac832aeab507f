"""Models with other state than a convolution and K/V in every layer."""

import ctypes
import math

import numpy as np
import pytest
import torch

from mdha.runtime import load
from mdha.runtime.backends.base import Backend
from mdha.runtime.backends.memory import HostMemory
from mdha.runtime.bundle.manifest import Manifest
from mdha.runtime.state.pool import Pool
from mdha.runtime.state.slots import Feed
from tests.export.tasks.test_families import FAMILIES
from tests.support.models import close, full_pass, ids

ON_THE_CPU = pytest.mark.parametrize("backend", ["cpu", "cpu with stock kernels"])


@ON_THE_CPU
def test_a_fork_keeps_its_source(exported, prepare, backend):
    made, source = exported("encoder-decoder", FAMILIES["encoder-decoder"]), ids(19, vocab=33)
    with load(made.path, prepare(made.path, backend), threads=1) as model:
        with model.sequence(source=source) as parent:
            parent.feed([0, 5])
            child = parent.fork()
        model.logits([0], source=[1, 2])
        close(child.feed([6]), made.model(torch.tensor([source]), torch.tensor([[0, 5, 6]]))[0, -1])


@ON_THE_CPU
def test_without_convolutions_a_draft_is_cut_by_the_length_alone(exported, prepare, backend):
    made = exported("plain transformer", FAMILIES["plain transformer"])
    with load(made.path, prepare(made.path, backend), threads=1, speculate=True) as model:
        pool, slot = model.engine.pool, model.engine.open()
        pool.run([feed := Feed(slot, ids(7), draft=4)])
        pool.commit(feed, rejected=3)
        close(model.engine.feed(slot, [1]), full_pass(made.model, [*ids(7)[:4], 1])[-1])


class RecentSums(Backend):
    """No attention. Each layer remembers its last few tokens, and has the sum of them as its logit."""

    name, memory, ragged = "sums", HostMemory(), True

    def __init__(self, shapes):
        inputs = [{"name": name, "dtype": "int64", "shape": []} for name in ("tokens", "counts", "select")]
        common = {"dtype": "float32", "update": "replace", "role": "conv", "layer": None, "initial": 1.0}
        self.manifest = Manifest(
            kind="decoder",
            source="",
            config={},
            precision="fp32",
            limits={"max_length": 40, "max_batch": 3, "max_chunk": 4},
            text={"vocab_size": len(shapes)},
            graphs={"model": {"file": "", "inputs": inputs, "outputs": [], "axes": {"length": (1, 4)}}},
            state=[{"name": str(i), "output": f"{i}+", "shape": shape} | common for i, shape in enumerate(shapes)],
        )

    def run(self, graph, arrays, state=None):
        def at(bound):
            return np.frombuffer((ctypes.c_float * math.prod(bound.shape)).from_address(bound.address), np.float32)

        logits = np.zeros((*arrays["select"].shape, self.manifest.vocab_size), np.float32)
        for before, after in zip(state.inputs, state.outputs, strict=True):
            for row, count in enumerate(arrays["counts"]):
                kept = np.r_[at(before).reshape(before.shape)[row, :, -1], arrays["tokens"][row, :count]][count:]
                at(after).reshape(after.shape)[row] = kept[:, None]
                logits[row, :, int(before.name)] = kept.sum()
        return {"logits": logits}

    def close(self):
        pass


@pytest.mark.parametrize("shapes", [[], [[2, 5], [6, 3], [2, 5], [1, 1]]], ids=["no state", "four shapes"])
def test_a_model_needs_no_cache_and_its_layers_may_differ(shapes):
    pool = Pool(RecentSums(shapes), 2**14)
    seen = {pool.acquire(): [1] * 6 for _ in range(3)}
    for step, sizes in enumerate([[1, 3, 0], [0, 11, 0], [2, 0, 4], [1, 1, 1], [1, 0, 1], [1, 1, 1]]):
        fed = {slot: ids(size, step + slot.index) for slot, size in zip(seen, sizes, strict=True) if size}
        for slot, outputs in zip(fed, pool.step(list(fed), list(fed.values())), strict=True):
            seen[slot] += fed[slot]
            assert outputs["logits"].tolist() == [[sum(seen[slot][-rows:]) for rows, _ in shapes]]
            assert slot.length == len(seen[slot]) - 6
