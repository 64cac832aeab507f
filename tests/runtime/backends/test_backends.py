"""What every back end must do. The GPU ones run here over stand-ins, and under `make test-gpu` for real."""

import io
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import loky
import numpy as np
import pytest

from mdha import InputError
from mdha.runtime.backends.onnx import default_threads
from tests.support.models import MAX_LENGTH, VOCAB, close, full_pass, ids


def state_of(sequence):
    return sequence._engine.pool.read(sequence._slot, ["append", "replace"])


def greedy(source, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(full_pass(source, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("length", [1, 2, 17, MAX_LENGTH])
def test_logits_equal_the_full_pass(tiny, on_backend, length):
    logits = on_backend(tiny.path).logits(ids(length))
    assert logits.dtype == np.float32
    close(logits, full_pass(tiny.model, ids(length)))


def test_one_graph_takes_any_past_and_any_chunk(tiny, on_backend):
    """It includes an empty past after a used one, and 1 and 3 queries over 8 cached keys."""
    model = on_backend(tiny.path)
    for past, new in [(0, 1), (1, 1), (0, 2), (0, 9), (9, 1), (9, 4), (8, 1), (8, 3), (0, 1)]:
        tokens = ids(past + new, past)
        with model.sequence() as sequence:
            if past:
                sequence.feed(tokens[:past])
            close(sequence.feed(tokens[past:]), full_pass(tiny.model, tokens)[-1])


def test_every_chunking_gives_the_same_logits_and_state(tiny, on_backend):
    model, tokens, first = on_backend(tiny.path), ids(7), None
    for cuts in itertools.product([False, True], repeat=6):
        with model.sequence() as sequence:
            for start, stop in itertools.pairwise([0, *itertools.compress(range(1, 7), cuts), 7]):
                logits = sequence.feed(tokens[start:stop])
            close(logits, full_pass(tiny.model, tokens)[-1])
            first = first or state_of(sequence)
            for name, rows in state_of(sequence).items():
                close(rows, first[name])


@pytest.mark.parametrize(
    "bad, message",
    [
        ([VOCAB], "outside"),
        ([1, -1], "outside"),
        ([], "empty"),
        ([1.5], "whole-number"),
        ([[1]], "flat"),
        ([1] * 44, "48"),
    ],
)
def test_a_refused_feed_leaves_the_sequence_usable(tiny, on_backend, bad, message):
    sequence = on_backend(tiny.path).sequence()
    sequence.feed(ids(5))
    with pytest.raises(InputError, match=message):
        sequence.feed(bad)
    close(sequence.feed([3]), full_pass(tiny.model, [*ids(5), 3])[-1])


def test_batched_generation_equals_greedy_full_passes(tiny, on_backend):
    prompts = [ids(1 + 3 * index, index) for index in range(9)]  # more than there are slots
    completions = on_backend(tiny.path).generate_batch(prompts, 12)
    assert [x.token_ids for x in completions] == [greedy(tiny.model, prompt, 12) for prompt in prompts]


def test_more_slots_than_one_batch_holds(tiny, on_backend):
    model = on_backend(tiny.path, state_bytes=7 * 56_000)
    assert model.engine.max_slots == 7
    prompts = [ids(2 + index, index) for index in range(7)]
    assert [x.token_ids for x in model.generate_batch(prompts, 6)] == [greedy(tiny.model, p, 6) for p in prompts]


def test_threads_get_their_own_results_and_keep_them(tiny, on_backend):
    model = on_backend(tiny.path)

    def calls(thread):
        results = [model.logits(ids(1 + thread * 5 + call % 3, thread)) for call in range(50)]
        return results, model.generate(ids(3, thread), 5).token_ids

    with ThreadPoolExecutor(8) as threads:
        for thread, (results, generated) in enumerate(list(threads.map(calls, range(8)))):
            expected = full_pass(tiny.model, ids(MAX_LENGTH, thread))
            assert generated == greedy(tiny.model, ids(3, thread), 5)
            for result in results:
                close(result, expected[: len(result)])


def test_a_closed_model_says_so(tiny, on_backend):
    model = on_backend(tiny.path)
    sequence = model.sequence()
    model.close()
    for call in (lambda: model.logits([1]), lambda: model.generate([1]), lambda: sequence.feed([1])):
        with pytest.raises(InputError, match="closed"):
            call()


@pytest.mark.parametrize(
    "files, threads",
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 0),
    ],
)
def test_the_default_threads_follow_the_containers_quota(monkeypatch, files, threads):
    """0 leaves the choice to onnxruntime."""
    files, context = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}, loky.backend.context
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
        patch.setattr(os.path, "exists", files.__contains__)
        patch.setattr(context, "open", lambda name: io.StringIO(files[name]), raising=False)
        assert default_threads() == threads
