import itertools
import weakref

import numpy as np
import pytest
import torch

from mdha import BackendError, InputError
from mdha.runtime import Model, load
from mdha.runtime.bundle.files import open_bundle
from mdha.runtime.engine.settings import SamplingParams
from mdha.runtime.loading import open_backend
from mdha.runtime.parity.cases import load_cases
from mdha.runtime.state.buffers import StateBuffers
from tests.export.tasks.test_families import FAMILIES
from tests.runtime.engine.test_interrupts import interrupted
from tests.support.bundles import RELEASED
from tests.support.models import VOCAB, close, full_pass, ids


def expected(logits, tokens):
    return torch.as_tensor(logits).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def variants(length, sites, vocab=VOCAB):
    wild, steps = ids(length, vocab=vocab), np.random.default_rng(1).integers(1, vocab, len(sites)).tolist()
    return [[*wild[:at], (wild[at] + step) % vocab, *wild[at + 1 :]] for at, step in zip(sites, steps, strict=True)]


MIXED = [*variants(40, [30, 0, 5, 39, 17, 17, 18, 6]), ids(40), ids(40), ids(40)[:12], [3], ids(48, 5), ids(2, 6)]


def count_fed(model, monkeypatch):
    """The tokens of each step."""
    steps, run = [], model.engine.pool.run
    monkeypatch.setattr(
        model.engine.pool, "run", lambda feeds: steps.append(sum(len(x.tokens) for x in feeds)) or run(feeds)
    )
    return steps


@pytest.mark.parametrize("free", [4, 1])
def test_scores_are_the_models_with_slots_to_fork_into_or_only_one_to_rewind(tiny, on_backend, monkeypatch, free):
    model = on_backend(tiny.path, prefix_cache_bytes=100_000)
    held, model.engine.pool.max_chunk = [model.sequence() for _ in range(4 - free)], 16
    steps = count_fed(model, monkeypatch)
    for tokens, scores in zip(MIXED, model.score(MIXED), strict=True):
        assert scores.dtype == np.float32
        close(scores, expected(full_pass(tiny.model, tokens), tokens))
    assert sum(steps) < 0.7 * sum(map(len, MIXED))
    assert model.engine.stats() == (0, 0, len(held), 0)


@pytest.mark.parametrize("slots", [16, 1])
def test_variants_cost_half_their_tokens_and_keep_their_values(demo, monkeypatch, slots):
    bundle, sequences = open_bundle(demo), variants(200, np.random.default_rng(0).permutation(range(2, 200, 4)), 256)
    backend = open_backend(bundle, "cpu", 0, 1)
    with Model(bundle, backend, StateBuffers(backend, slots, 0).size) as model:
        alone = [model.score([tokens])[0] for tokens in sequences[:5]]
        close(alone[0], expected(model.logits(sequences[0]), sequences[0]), 1e-5)
        steps = count_fed(model, monkeypatch)
        for together, single in zip(model.score(sequences), alone, strict=False):
            close(together, single, 0 if backend.packed else 1e-4)
    assert sum(steps) < 0.53 * 50 * 200
    assert len(steps) <= (60 if slots > 1 else 100)


def test_a_stream_of_sequences_is_read_and_kept_a_part_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr("mdha.runtime.engine.engine._SCORED_AT_ONCE", 8)
    with load(tiny.path, "cpu", threads=1) as model:
        read = itertools.count()
        scores = model.engine.score(MIXED[next(read) % len(MIXED)] for _ in itertools.count())
        results = [weakref.ref(next(scores)) for _ in range(40)]
        assert next(read) == 40 and sum(result() is not None for result in results) <= 8


def test_an_encoder_decoder_scores_from_its_source(exported):
    made, source = exported("encoder-decoder", FAMILIES["encoder-decoder"]), ids(19, vocab=33)
    sequences = variants(12, [6, 9], 33)
    with load(made.path, "cpu", threads=1) as model:
        for tokens, scores in zip(sequences, model.score(sequences, source=source), strict=True):
            close(scores, expected(made.model(torch.tensor([source]), torch.tensor([tokens]))[0], tokens))


def test_a_format_1_encoder_decoder_takes_ids_and_gives_its_recorded_choices():
    case = load_cases(path := RELEASED / "encoder-decoder-int4")[0]
    row, likeliest = case.rows[0], case.expected["source"].arrays["ids"][:, :2]
    with load(path, "cpu", threads=1) as model:
        chosen = model.logits(row.tokens[:-1], source=row.source).argmax(1)
        assert (chosen[row.scored, None] == likeliest[: len(row.scored)]).any(1).all()  # int4 may swap the two.
        assert model.generate(row.source, 1).token_ids


def test_text_is_scored(demo):
    with load(demo, "cpu", threads=1) as model:
        close(model.score(["The loop"])[0], expected(model.logits("The loop"), list(b"The loop")), 1e-5)
        assert model.score([]) == []


def test_a_bad_sequence_is_named_and_nan_is_no_score(tiny, monkeypatch):
    with load(tiny.path, "cpu", threads=1) as model:
        with pytest.raises(InputError, match="sequence 2: token id 61"):
            model.score([[1, 2], [3], [1, VOCAB]])
        with pytest.raises(InputError, match="list of sequences"):
            model.score("text")
        monkeypatch.setattr("mdha.runtime.state.pool.log_sum_exp", lambda logits: logits * np.nan)
        with pytest.raises(BackendError, match="not finite"):
            model.score(MIXED)
        assert not model.engine.tick() and model.engine.stats().slots_in_use == 0


def test_followers_finish_without_a_leader_that_was_cancelled(tiny):
    with load(tiny.path, "cpu", threads=1) as model:
        engine = model.engine
        for ticks in range(4):
            requests = engine.requests(MIXED, SamplingParams(0, logprobs=0, echo=True))
            engine.submit(*requests)
            leaders = [request for request in requests if request.followers][::2]
            for _ in range(ticks):
                engine.tick()
            for leader in leaders:
                engine.cancel(leader)
            while engine.busy:
                engine.tick()
            for request in set(requests) - set(leaders):
                close(request.prompt_logprobs, expected(full_pass(tiny.model, request.prompt), request.prompt))
            assert engine.stats().slots_in_use == 0


@pytest.mark.slow
@pytest.mark.parametrize("free", [1, 3])
def test_scoring_and_beams_survive_an_interrupt_in_any_line_of_a_step(tiny, free):
    with load(tiny.path, "cpu", threads=1) as model:
        engine, held = model.engine, [model.sequence() for _ in range(4 - free)]
        sequences, beams = variants(12, [6, 9, 9]), SamplingParams(3, num_beams=free, n=free)
        scores, texts = model.score(sequences), model.generate_batch([ids(6)], 3, num_beams=free, n=free)

        def finish():
            while engine.busy:
                engine.tick()

        for moment in itertools.count():
            scored = engine.requests(sequences, SamplingParams(1, logprobs=0, echo=True))
            engine.submit(*scored, *(searched := engine.requests([ids(6)], beams)))
            if not interrupted(finish, "line", moment):
                break
            finish()
            close([request.prompt_logprobs for request in scored], scores)
            assert [request.generated for request in searched] == [text.token_ids for text in texts]
            assert engine.stats().slots_in_use == len(held)
        assert moment > 1000
