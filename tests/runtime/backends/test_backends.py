"""What every back end must do. The GPU ones run here over stand-ins, and under `make test-gpu` for real."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mdha import InputError
from mdha.runtime.state.memory import dense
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


def test_a_reused_slot_inherits_nothing(tiny, on_backend):
    model = on_backend(tiny.path)
    pool, long = model.engine.pool, model.sequence()
    long.feed(ids(20))
    model.logits(ids(30))
    for bank in pool._banks:
        view = bank.slots(1, 1)
        pool.backend.memory.upload(view, np.full(view.size // 4, np.nan, np.float32))
    with model.sequence() as short:
        together = pool.step([long._slot, short._slot], [[1], [2]])
    close(together[1]["logits"], full_pass(tiny.model, [2]))


def test_closing_a_gap_keeps_the_other_sequences(tiny, on_backend):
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
    for index in (1, 3):
        close(sequences[index].feed([7]), full_pass(tiny.model, [*ids(5 + index, index), 7])[-1])
    close(fresh[1].feed([7]), full_pass(tiny.model, [7])[-1])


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
    model = on_backend(tiny.path, state_bytes=7 * 50_500)
    assert model.engine.pool.max_slots == 7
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


def test_a_snapshot_restores_any_token(tiny, on_backend):
    model = on_backend(tiny.path)
    pool, sequence = model.engine.pool, model.sequence()
    sequence.feed(ids(6))
    snapshot = pool.save(sequence._slot, 2)
    saved = pool.backend.memory.download(dense(snapshot.buffer, (1, 1, snapshot.buffer.size)))
    for ending in ([1], [2, 3, 4], [1]):
        close(sequence.feed(ending), full_pass(tiny.model, ids(6) + ending)[-1])
        pool.restore(sequence._slot, snapshot)
    assert np.array_equal(saved, pool.backend.memory.download(dense(snapshot.buffer, saved.shape)))


def test_a_closed_model_says_so(tiny, on_backend):
    model = on_backend(tiny.path)
    sequence = model.sequence()
    model.close()
    for call in (lambda: model.logits([1]), lambda: model.generate([1]), lambda: sequence.feed([1])):
        with pytest.raises(InputError, match="closed"):
            call()
