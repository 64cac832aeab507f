"""The state manager, on every back end."""

import gc
import itertools
import logging
import random

import numpy as np
import pytest

from mdha import BackendError, InputError
from mdha.plugins import native
from mdha.runtime import Model, load
from mdha.runtime.backends.memory import HostMemory, View
from mdha.runtime.backends.onnx import CanonicalBackend
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.loading import open_backend
from mdha.runtime.state.buffers import StateBuffers
from mdha.runtime.state.slots import Feed
from tests.support.models import MAX_LENGTH, close, full_pass, ids
from tests.test_released import RELEASED


def test_ragged_steps_equal_solo_runs(tiny, on_backend):
    """Short rows beside long ones, idle rows between them, and a full row that idles."""
    pool = on_backend(tiny.path).engine.pool
    slots, seen = [pool.acquire() for _ in range(4)], [[] for _ in range(4)]
    steps = [[1, 2, 9, 0], [4, 0, 0, 5], [1, 5, 16, 1], [1, 0, 0, 1], [0, 41, 1, 0], *[[1, 0, 1, 1]] * 4]
    for step, sizes in enumerate(steps):
        rows = [row for row, size in enumerate(sizes) if size]
        chunks = [ids(sizes[row], 10 * step + row) for row in rows]
        for row, chunk, outputs in zip(rows, chunks, pool.step([slots[r] for r in rows], chunks), strict=True):
            seen[row] += chunk
            close(outputs["logits"][0], full_pass(tiny.model, seen[row])[-1])


def test_any_mix_of_steps_forks_rewinds_and_releases_is_right(tiny, on_backend):
    """With more slots than a batch has rows, so that a dense step takes several spans."""
    pool = on_backend(tiny.path, state_bytes=11 * tiny_bytes(tiny), speculate=True).engine.pool
    choose, seen = random.Random(0), {}
    assert pool.max_slots > 6
    for step in range(40):
        for slot in [slot for slot in seen if slot.length > MAX_LENGTH - 5 or choose.random() < 0.1]:
            pool.release(slot)
            del seen[slot]
        while len(seen) < pool.max_slots - step % 3:
            parent = choose.choice([None, None, *seen])
            seen[pool.fork(parent) if parent else pool.acquire()] = list(seen.get(parent, ()))
        feeds = []
        for slot in choose.sample(list(seen), choose.randint(1, 5)):
            count = choose.choice([1, 1, 1, 2, 4])
            feeds.append(Feed(slot, ids(count, 100 * step + slot.index), count, draft=count - 1))
        pool.run(feeds)
        for feed in feeds:
            tokens = seen[feed.slot] + feed.tokens
            close(feed.outputs["logits"], full_pass(tiny.model, tokens)[-feed.wanted :])
            if choose.random() < 0.8:
                pool.commit(feed, rejected := choose.randint(0, feed.draft))
                assert feed.slot.length in (len(tokens) - rejected, len(seen[feed.slot]))
            seen[feed.slot] = tokens[: feed.slot.length]


def tiny_bytes(tiny):
    return open_bundle(tiny.path).manifest.state_bytes


def test_a_reused_slot_inherits_nothing(tiny, on_backend):
    model = on_backend(tiny.path)
    pool, long = model.engine.pool, model.sequence()
    long.feed(ids(20))
    for state in pool.buffers.all:
        for plane in range(state.planes):
            view = View(
                state.buffer,
                state._at(1, plane),
                (len(state.specs), 1, state.slot_bytes),
                (state._pitch, state.slot_bytes),
            )
            pool.backend.memory.upload(view, np.full(view.size, 0xFF, np.uint8))  # NaN in any type
    with model.sequence() as short:
        together = pool.step([long._slot, short._slot], [[1], [2]])
    close(together[1]["logits"], full_pass(tiny.model, [2]))


def test_slots_never_move_and_the_lowest_free_one_is_taken(tiny, on_backend):
    model = on_backend(tiny.path)
    sequences = [model.sequence() for _ in range(4)]
    for index, sequence in enumerate(sequences):
        sequence.feed(ids(5 + index, index))
    with pytest.raises(InputError, match="slots are in use"):
        model.sequence()
    sequences[0].close()
    sequences[2] = None
    gc.collect()
    fresh = [model.sequence(), model.sequence()]
    assert [x._slot.index for x in (*fresh, sequences[1], sequences[3])] == [0, 2, 1, 3]
    for index in (1, 3):
        close(sequences[index].feed([7]), full_pass(tiny.model, [*ids(5 + index, index), 7])[-1])
    close(fresh[1].feed([7]), full_pass(tiny.model, [7])[-1])


def test_a_fork_and_its_parent_go_their_own_ways(tiny, on_backend):
    model, start = on_backend(tiny.path), ids(19)
    parent = model.sequence()
    close(parent.fork().feed([1]), full_pass(tiny.model, [1])[-1])
    parent.feed(start)
    child = parent.fork()
    assert child.length == 19
    close(parent.feed([1, 2]), full_pass(tiny.model, [*start, 1, 2])[-1])
    parent.close()
    model.logits(ids(30, 1))
    close(child.feed([3]), full_pass(tiny.model, [*start, 3])[-1])
    with pytest.raises(InputError, match="closed"):
        parent.fork()


def test_a_step_of_many_chunks_is_rewound_without_a_copy_of_the_cache(tiny, on_backend, monkeypatch):
    pool = on_backend(tiny.path).engine.pool
    slot, pool.max_chunk = pool.acquire(), 4
    pool.step([slot], [ids(6)])
    copied, copy = [], pool.backend.memory.copy
    monkeypatch.setattr(pool.backend.memory, "copy", lambda to, view: copied.append(view.shape[1]) or copy(to, view))
    for seed, wanted in enumerate([1, 6, 13]):
        pool.run([feed := Feed(slot, ids(13, seed), wanted)])
        close(feed.outputs["logits"], full_pass(tiny.model, ids(6) + ids(13, seed))[-wanted:])
    assert slot.length == 6 and set(copied) == {1}  # K/V would come as three heads.


def test_a_snapshot_restores_any_token(tiny, on_backend):
    model = on_backend(tiny.path, prefix_cache_bytes=2**16)
    pool, sequence = model.engine.pool, model.sequence()
    sequence.feed(ids(6))
    snapshot = pool.save(sequence._slot, 2, 256)
    for ending in ([1], [2, 3, 4], [1]):
        close(sequence.feed(ending), full_pass(tiny.model, ids(6) + ending)[-1])
        pool.restore(sequence._slot, snapshot)


def test_new_sequences_start_from_the_declared_state(tiny, prepare):
    bundle, tokens = open_bundle(tiny.path), ids(5)
    state = {spec.name: np.zeros((1, *spec.shape), np.float32) for spec in bundle.manifest.state}
    first, second = (spec for spec in bundle.manifest.state if spec.update == "replace")
    first.initial, second.initial = 0.5, np.random.default_rng(0).normal(size=(1, second.shape[1])).tolist()
    state[first.name][:], state[second.name][:] = first.initial, second.initial
    step = {"tokens": [tokens], "positions": [0], "counts": [5], "select": [range(5)], "window": range(5)}
    expected = CanonicalBackend(bundle).run("model", state | {name: np.array(x) for name, x in step.items()})["logits"]
    assert abs(expected[0] - full_pass(tiny.model, tokens)).max() > 0.1
    for backend in ("cpu", "cpu with stock kernels"):
        with Model(bundle, open_backend(bundle, prepare(tiny.path, backend), threads=1)) as model:
            for _ in range(2):
                close(model.logits(tokens), expected[0])


@pytest.mark.parametrize("budget", [80_000, 400_000])
def test_the_budget_is_reserved_once_and_never_passed(tiny, on_backend, monkeypatch, budget):
    model = on_backend(tiny.path, state_bytes=budget, prefix_cache_bytes=50_000)
    pool = model.engine.pool
    assert pool._buffer.size - 50_000 <= budget < StateBuffers(pool.backend, pool.max_slots + 1, 0).size
    prompts = [ids(3 + seed, seed) for seed in range(9)]
    expected = model.generate_batch(prompts, 3)  # A GPU's staging buffers reach their size here.
    with monkeypatch.context() as patch:
        for name in ("allocate", "free"):
            patch.setattr(pool.backend.memory, name, lambda *_: pytest.fail("a step allocates"))
        assert model.generate_batch(prompts[::-1], 3) == expected[::-1]


def test_a_budget_below_one_sequence_is_refused_with_the_size(tiny):
    with pytest.raises(InputError, match=r"one sequence needs \d+") as refused:
        load(tiny.path, "cpu", state_bytes=1000)
    with load(tiny.path, "cpu", state_bytes=int(str(refused.value).split()[-1])) as model:
        assert model.engine.max_slots == 1


def test_only_the_default_budget_shrinks_to_fit_the_device(tiny, monkeypatch, caplog):
    allocate, most = HostMemory.allocate, 3 * tiny_bytes(tiny)

    def small(self, size):
        if size > most:
            raise BackendError("out of memory")
        return allocate(self, size)

    monkeypatch.setattr(HostMemory, "allocate", small)
    with caplog.at_level(logging.WARNING, "mdha"), load(tiny.path, "cpu") as model:
        assert model.engine.max_slots == 2 and "2 sequences at a time" in caplog.text
    with pytest.raises(BackendError, match="out of memory"):
        load(tiny.path, "cpu", state_bytes=2 * most)


def test_steady_steps_copy_nothing_even_after_a_neighbour_ends(tiny, prepare, monkeypatch):
    for backend in ("cpu", "cpu with stock kernels"):
        with load(tiny.path, prepare(tiny.path, backend), threads=1) as model, monkeypatch.context() as patch:
            pool = model.engine.pool
            slots = [pool.acquire() for _ in range(4)]
            pool.step(slots, [ids(3)] * 4)
            for name in ("copy", "zero"):
                patch.setattr(pool.backend.memory, name, lambda *_: pytest.fail("a step moves state"))
            for leaving, _ in itertools.product([1, 0], range(2)):
                pool.step(slots, [[1]] * len(slots))
                if len(slots) > 2 - leaving:
                    pool.release(slots.pop(leaving))


@pytest.mark.parametrize("asked, message", [("int8", "must be 'fp16' or 'fp32'"), ("fp16", "own kernels")])
def test_a_cache_type_that_cannot_be_had_is_refused(tiny, prepare, asked, message):
    backend = prepare(tiny.path, "cpu with stock kernels")
    load(tiny.path, backend, kv_dtype="fp32").close()
    with pytest.raises(InputError, match=message):
        load(tiny.path, backend, kv_dtype=asked)


@pytest.mark.skipif(not native.chosen_set(), reason="needs mdha's own kernels")
@pytest.mark.parametrize(
    "int8, asked, size", [(True, None, 2), (True, "fp32", 4), (False, None, 4), (False, "fp16", 2)]
)
def test_the_cache_has_the_type_that_was_asked_for(tiny, int8, asked, size):
    path = RELEASED / "format-1" / "bundle" if int8 else tiny.path
    with load(path, "cpu", kv_dtype=asked) as model, load(path, "cpu", kv_dtype="fp32") as wide:
        assert {x.dtype.itemsize for x in model.engine.pool.buffers.all if x.specs[0].update == "append"} == {size}
        logits, expected = model.logits([1, 2, 3, 4]), wide.logits([1, 2, 3, 4])
    close(logits, expected, 0.1 if int8 else 0.01)
    assert np.array_equal(logits, expected) == (size == 4)
