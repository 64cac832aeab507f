import numpy as np
import pytest

from mdha import BackendError
from mdha.plugins import native
from mdha.runtime import load
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.engine.speculation import Drafter
from mdha.runtime.state.prefix_cache import BLOCK
from tests.support import models
from tests.support.models import close, ids


@pytest.fixture(scope="module")
def long(exported):
    return exported("long", lambda: models.decoder(max_length=400), max_batch=4)


def submit(model, prompt, max_tokens=3):
    request, updates = model.engine.request(prompt, SamplingParams(max_tokens, logprobs=0)), []
    request.listener = updates.append
    model.engine.scheduler.submit(request)
    return request, updates


def drain(model):
    scheduler = model.engine.scheduler
    while scheduler.waiting or scheduler.running:
        scheduler.tick()
    assert scheduler.pool.in_use == 0


def cached_tokens(model, source, prompt):
    """Runs the prompt, holds the result to the source model, and says how much came from the cache."""
    request, updates = submit(model, prompt)
    drain(model)
    logits = models.full_pass(source, prompt + request.generated[:-1])[len(prompt) - 1 :]
    assert request.generated == logits.argmax(1).tolist()
    close([update.logprob for update in updates], logits.max(1) - np.logaddexp.reduce(logits, 1))
    return request.cached_tokens


@pytest.mark.parametrize("shared", [1, BLOCK - 1, BLOCK, BLOCK + 1])
def test_a_shared_prefix_is_reused_by_the_block(long, on_backend, shared):
    model, prefix = on_backend(long.path, prefix_cache_bytes=2**24), ids(shared)
    counts = [cached_tokens(model, long.model, [*prefix, first, 9, 9]) for first in (1, 2, 3)]
    assert counts == [0, shared // BLOCK * BLOCK, shared // BLOCK * BLOCK]


def test_replays_and_extensions_reuse_everything_and_spoil_nothing(long, on_backend):
    model, prompt = on_backend(long.path, prefix_cache_bytes=2**24), ids(300)
    unlikely = np.argsort(models.full_pass(long.model, prompt)[-1])[:2].tolist()
    endings = [[], [], unlikely[:1], unlikely[1:], unlikely[:1], []]
    assert [cached_tokens(model, long.model, prompt + end) for end in endings] == [0, 300, 300, 300, 301, 300]
    answer = model.generate(prompt, 6).token_ids
    assert cached_tokens(model, long.model, [*prompt, *answer, 5]) == 305


def test_a_planted_guess_is_kept_no_longer_for_having_been_right(long):
    secret, left = ids(40, 1), []
    for guess in (secret[:20], [*secret[:19], secret[19] ^ 1]):
        with load(long.path, "cpu", threads=1, prefix_cache_bytes=2**24) as model:
            used = [cached_tokens(model, long.model, prompt) for prompt in (guess, ids(30, 2), secret)]
            assert used == [0, 0, 20 if guess == secret[:20] else 0]
            left.append([(segment.stop, segment.size) for segment in model.engine.scheduler.cache._recent])
    assert left[0] == left[1]


def test_the_cache_stays_within_its_budget(long, on_backend):
    model = on_backend(long.path, prefix_cache_bytes=200_000)
    for seed in range(8):
        assert cached_tokens(model, long.model, ids(100, seed)) == 0
        assert 0 < model.engine.scheduler.cache.size <= 200_000
    assert [cached_tokens(model, long.model, ids(100, seed)) for seed in (7, 0)] == [100, 0]
    for seed, length in enumerate([30, 200, 10, 140, 60, 390, 200], 10):  # Freed ranges join, and are used again.
        counts = [cached_tokens(model, long.model, ids(length, seed)) for _ in range(2)]
        assert counts == [0, length if length < 390 else 2 * BLOCK]


def test_decoding_goes_on_while_a_long_prompt_is_read(long, on_backend):
    model = on_backend(long.path)
    short, _ = submit(model, ids(3), 9)
    late, _ = submit(model, ids(390))
    for _ in range(2):
        model.engine.scheduler.tick()
    assert (len(short.generated), len(late.generated)) == (2, 0)
    drain(model)
    assert late.generated == model.generate(ids(390), 3).token_ids


def test_cancelling_at_any_stage_frees_the_slot_and_harms_nobody(long, on_backend):
    model = on_backend(long.path)
    scheduler = model.engine.scheduler
    kept, decoding, prefilling, _, queued = (submit(model, ids(n, n), 8)[0] for n in (4, 5, 390, 6, 7))
    for _ in range(2):
        scheduler.tick()
    assert decoding.generated and not prefilling.generated and queued in scheduler.waiting
    for request in (decoding, prefilling, queued):
        scheduler.cancel(request)
    drain(model)
    assert len(decoding.generated) == 2 and not prefilling.generated and not queued.generated
    assert kept.generated == model.generate(ids(4, 4), 8).token_ids


def test_a_nan_row_fails_alone_and_is_never_cached(long, on_backend):
    model = on_backend(long.path, prefix_cache_bytes=2**24)
    scheduler = model.engine.scheduler
    (healthy, _), (spoilt, updates) = submit(model, ids(4), 8), submit(model, ids(5, 1), 2)
    scheduler.tick()
    (state,) = scheduler.pool.buffers.whole
    view = state.used(scheduler.running[spoilt].slot)
    scheduler.pool.backend.memory.upload(view, np.full(view.size // 4, np.nan, np.float32))
    drain(model)
    assert isinstance(updates[-1].error, BackendError) and "not finite" in str(updates[-1].error)
    assert healthy.generated == model.generate(ids(4), 8).token_ids
    assert cached_tokens(model, long.model, [*ids(5, 1), updates[0].token, 1]) == 5


def test_a_sequence_waits_for_generations_that_hold_every_slot(long, on_backend):
    model = on_backend(long.path)
    requests = [submit(model, ids(3, seed), 5)[0] for seed in range(6)]
    model.engine.scheduler.tick()
    close(model.logits(ids(4)), models.full_pass(long.model, ids(4)))
    drain(model)
    assert [len(request.generated) for request in requests] == [5] * 6


def test_an_abandoned_stream_gives_its_slot_back(long, on_backend):
    model = on_backend(long.path)
    for _ in range(6):
        next(model.stream(ids(3), 50))
    assert len([model.sequence() for _ in range(4)]) == 4


@pytest.mark.parametrize("accepted", range(5))
def test_a_draft_is_rolled_back_to_the_accepted_token(long, on_backend, monkeypatch, accepted):
    """Two requests draft four tokens at a time, beside one that drafts none, against plain decoding."""
    model, prompts = on_backend(long.path, speculate=True), [ids(5, seed) for seed in range(3)]
    scheduler, pool = model.engine.scheduler, model.engine.pool
    monkeypatch.setattr(Drafter, "draft", lambda self, tokens, most: [])
    expected = [x.token_ids for x in model.generate_batch(prompts, 14)]

    def draft(self, tokens, most):
        row = prompts.index(tokens[:5])
        following = [] if row == 1 else expected[row][len(tokens) - 5 :][: min(4, most)]
        return [(token + (index >= accepted)) % models.VOCAB for index, token in enumerate(following)]

    monkeypatch.setattr(Drafter, "draft", draft)
    requests = [submit(model, prompt, 14)[0] for prompt in prompts]
    for _ in range(2):
        scheduler.tick()
    assert [len(request.generated) for request in requests] == [2 + accepted, 2, 2 + accepted]
    scheduler.tick()
    run = scheduler.running[requests[2]]
    with model.sequence() as plain:
        for token in run.catch_up()[: run.slot.length]:
            plain.feed([token])
        for name, rows in pool.read(plain._slot, ["append", "replace"]).items():
            close(pool.read(run.slot, ["append", "replace"])[name], rows)
    assert run.slot.length == len(run.tokens) - 1
    drain(model)
    assert [request.generated for request in requests] == expected


def test_a_fault_in_one_request_ends_only_that_one(long, on_backend):
    model = on_backend(long.path)
    (healthy, _), (faulty, updates) = submit(model, ids(4), 5), submit(model, ids(5), 5)
    faulty.eos_ids = None
    drain(model)
    assert isinstance(updates[-1].error, TypeError) and healthy.generated == model.generate(ids(4), 5).token_ids


@pytest.mark.skipif(not native.chosen_set(), reason="needs mdha's own kernels")
def test_prompts_decode_rows_and_drafts_share_one_call(long, monkeypatch):
    with load(long.path, "cpu", threads=1, speculate=True) as model:
        backend, calls = model.engine.backend, []
        monkeypatch.setattr(Drafter, "draft", lambda self, tokens, most: [1, 2, 3][: most * (len(tokens) == 6)])
        requests = [submit(model, ids(length), 9)[0] for length in (5, 7)]
        model.engine.tick()
        requests += [submit(model, ids(length), 9)[0] for length in (20, 30)]
        run = backend.run_packed
        monkeypatch.setattr(backend, "run_packed", lambda rows, *rest: calls.append(rows) or run(rows, *rest))
        model.engine.tick()
        assert [[len(row.tokens) for row in rows] for rows in calls] == [[4, 1, 20, 30]]
        drain(model)
    for request in requests:
        logits = models.full_pass(long.model, request.prompt + request.generated[:-1])
        assert request.generated == logits[len(request.prompt) - 1 :].argmax(1).tolist()
