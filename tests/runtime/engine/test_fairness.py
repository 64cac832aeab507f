"""Whose turn it is, counted in steps. The results are held to those of the same request alone."""

import random
import sys

import pytest

from mdha import BackendError
from mdha.runtime import load
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.state.prefix_cache import BLOCK, save_points
from tests.support import models
from tests.support.models import ids


@pytest.fixture
def model(exported):
    path = exported("long", lambda: models.decoder(max_length=400), max_batch=4).path
    with load(path, "cpu", threads=1) as loaded:
        loaded.engine.pool.max_chunk = 16  # So that 400 tokens are a long prompt.
        yield loaded


def submit(model, prompts, max_tokens=1, **options):
    requests = model.engine.requests(prompts, SamplingParams(max_tokens, **options))
    model.engine.submit(*requests)
    return requests


def steps_until(model, condition, each_step=lambda: None):
    for step in range(1000):
        if condition():
            return step
        each_step()
        model.engine.tick()
    pytest.fail("it starved")


def done(requests):
    return lambda: all(request.done for request in requests)


@pytest.mark.parametrize("options", [{}, {"echo": True, "logprobs": 0}])
def test_a_short_prompt_is_read_at_once_beside_long_ones(model, options):
    long = [submit(model, [ids(390, seed)], **options)[0] for seed in range(3)]
    for seed in range(6):
        model.engine.tick()
        assert steps_until(model, done(submit(model, [ids(5, seed)]))) == 1
    assert steps_until(model, done(submit(model, [ids(40)]))) <= 12 and not any(x.done for x in long)
    steps_until(model, done(long))
    assert [x.generated for x in long] == [model.generate(x.prompt, 1).token_ids for x in long]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(model):
    long = submit(model, [ids(160)])
    assert steps_until(model, done(long), lambda: submit(model, [ids(3)])) <= 4 * 10


@pytest.mark.parametrize("free", [1, 4])
@pytest.mark.parametrize("length", [1, 40])
def test_the_next_free_slot_goes_to_the_request_behind_a_wide_one(model, free, length):
    options = {"n": 24, "temperature": 1.0, "seed": 1}
    alone = [x.token_ids for x in model.generate_batch([ids(length)], 6, **options)]
    held = [model.sequence() for _ in range(4 - free)]
    wide = submit(model, [ids(length)], 6, **options)
    steps_until(model, lambda: wide[0].generated)
    short = submit(model, [ids(3)])
    steps_until(model, lambda: any(x.done for x in wide))
    assert steps_until(model, done(short)) == 1
    steps_until(model, done(wide), lambda: sum(x.open for x in short) < 5 and short.extend(submit(model, [ids(3)], 2)))
    assert [x.generated for x in wide] == alone
    steps_until(model, lambda: not model.engine.busy)
    assert model.engine.stats().slots_in_use == len(held)


def test_a_waiting_beam_search_is_overtaken_but_not_for_ever(model):
    alone = model.generate(ids(4), 5, num_beams=4).token_ids
    running = submit(model, [ids(2)], 30)
    model.engine.tick()
    beams, unbounded = submit(model, [ids(4)], 5, num_beams=4), submit(model, [ids(3)], 60)
    assert steps_until(model, lambda: unbounded[0].generated) == 1
    steps_until(model, done(running))
    assert steps_until(model, done(submit(model, [ids(3)], 2))) == 2
    assert steps_until(model, done(beams), lambda: submit(model, [ids(3)], 7)) <= 40
    assert beams[0].generated == alone


def test_a_short_request_goes_between_two_beam_searches(model):
    first = submit(model, [ids(4)], 9, num_beams=4)
    model.engine.tick()
    second, short = submit(model, [ids(5)], 9, num_beams=4), submit(model, [ids(3)])
    steps_until(model, done(first))
    assert steps_until(model, done(short)) == 1
    assert steps_until(model, done(second), lambda: submit(model, [ids(3)])) <= 9


@pytest.mark.parametrize("together", [True, False])
def test_the_work_grows_in_proportion_to_the_prompts(model, together):
    def calls(count):
        seen, prompts = [], [[1, 2, 3, 4, 5, 6, index % 50] for index in range(count)]
        sys.setprofile(lambda *_: seen.append(None))
        try:
            groups = [prompts] if together else [[prompt] for prompt in prompts]
            for group in groups:
                submit(model, group, echo=True, logprobs=0)
            steps_until(model, lambda: not model.engine.busy)
        finally:
            sys.setprofile(None)
        return len(seen)

    assert calls(600) < 11 * calls(60)


class Panic(BaseException):
    """As pyo3 raises for a panic in Rust."""


@pytest.mark.parametrize("where", ["_describe", "update_for"])
def test_a_panic_ends_only_its_own_request(model, where):
    def panic(*_):
        raise Panic

    (healthy,), (faulty,) = submit(model, [ids(4)], 5), submit(model, [ids(5)], 5)
    setattr(faulty, where, panic)
    steps_until(model, lambda: not model.engine.busy)
    assert isinstance(faulty.updates[-1].error, BackendError)
    assert healthy.generated == model.generate(ids(4), 5).token_ids


def test_a_prompt_is_saved_at_messages_and_at_whole_intervals_after_them():
    assert save_points(2 * BLOCK, []) == [BLOCK, 2 * BLOCK]
    assert save_points(400, [BLOCK - 2]) == [BLOCK - 2, 2 * BLOCK - 2, 3 * BLOCK - 2, 400]
    assert save_points(230, [20, 30, 40, 200, 210, 220]) == [20, 20 + BLOCK, 200, 220, 230]


@pytest.mark.parametrize("cache", [0, 2**22])
def test_any_mix_of_requests_gives_the_bits_of_each_alone(model, cache):
    kinds = [
        {"max_tokens": 4},
        {"max_tokens": 3, "n": 7, "temperature": 1.0, "seed": 2},
        {"max_tokens": 3, "num_beams": 3, "n": 2},
        {"max_tokens": 1, "echo": True},
        {"max_tokens": 0, "echo": True, "n": 2},
    ]
    draw = random.Random(cache)
    prompts = [[ids(length)[: length - cut] + [cut] * cut for cut in (1, 3, 3)] for length in (9, 140)]
    asked = [(draw.choice(prompts)[: draw.randint(1, 3)], draw.choice(kinds)) for _ in range(40)]

    def results(requests):
        return [(x.generated, [*x.prompt_logprobs, *(y.logprob or 0 for y in x.updates)]) for x in requests]

    with load(model.engine.bundle.path, "cpu", threads=1, prefix_cache_bytes=cache) as mixed:
        mixed.engine.pool.max_chunk, groups = 64, []
        for given, options in asked:
            groups.append(submit(mixed, given, logprobs=0, **options))
            for _ in range(draw.randrange(5)):
                mixed.engine.tick()
            mixed.engine.cancel(draw.choice(draw.choice(groups)))
        steps_until(mixed, lambda: not mixed.engine.busy)
        assert mixed.engine.stats().slots_in_use == 0
    for (given, options), group in zip(asked, groups, strict=True):
        steps_until(model, done(alone := submit(model, given, logprobs=0, **options)))
        for request, ours, theirs in zip(group, results(group), results(alone), strict=True):
            if not request.cancelled:
                assert ours[0] == theirs[0]
                models.close(ours[1], theirs[1], 0 if model.engine.backend.packed else 1e-4)
