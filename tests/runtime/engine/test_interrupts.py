"""Ctrl-C at any point, a failing back end, and `os.fork`."""

import itertools
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordLevel

import mdha.runtime
from mdha import BackendError
from mdha.runtime import load
from mdha.runtime.engine.speculation import Drafter
from tests.support.models import VOCAB, close, full_pass, ids

RUNTIME = str(Path(mdha.runtime.__file__).parent)
EVERYWHERE = [
    ("cpu", "line"),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [("cpu", "opcode"), ("cpu with stock kernels", "opcode"), ("cuda stand-in", "line")]
    ),
]


def interrupted(action, unit, moment):
    """Raises KeyboardInterrupt before the runtime's nth line or bytecode. False if the action ended first."""
    seen = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(RUNTIME) or frame.f_code.co_name == "_close":
            return None
        frame.f_trace_opcodes = unit == "opcode"
        if event == unit and next(seen) == moment:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    with suppress(KeyboardInterrupt):
        sys.settrace(trace)
        action()
    sys.settrace(before)
    return next(seen) > moment


@pytest.mark.parametrize(
    "backend, unit", [*EVERYWHERE, pytest.param("tensorrt stand-in", "line", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("count", [1, 9])
def test_an_interrupted_feed_takes_all_of_its_ids_or_none(tiny, prepare, backend, unit, count):
    with load(tiny.path, prepare(tiny.path, backend), threads=1) as model:
        model.engine.pool.max_chunk, lengths = 4, []
        expected = {n: full_pass(tiny.model, [*ids(3 + count)[:n], 7])[-1] for n in (3, 3 + count)}
        for moment in itertools.count():
            with model.sequence() as sequence:
                sequence.feed(ids(3 + count)[:3])
                if not interrupted(lambda: sequence.feed(ids(3 + count)[3:]), unit, moment):
                    break
                lengths.append(sequence.length)
                close(sequence.feed([7]), expected[lengths[-1]])
        assert lengths.count(3) > 0.9 * len(lengths) > 50


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator that is being dropped
@pytest.mark.parametrize("backend, unit", EVERYWHERE)
def test_an_interrupted_generation_harms_no_other(tiny, prepare, monkeypatch, backend, unit):
    """A sampled stream shares its steps, with drafts and the prefix cache, and an open sequence idles."""
    monkeypatch.setattr(Drafter, "draft", lambda self, tokens, most: tokens[: max(0, min(most, 2))])
    options = {"speculate": True, "prefix_cache_bytes": 20_000}
    with load(tiny.path, prepare(tiny.path, backend), threads=1, **options) as model:
        model.engine.tokenizer = Tokenizer(WordLevel({f"<{index}>": index for index in range(VOCAB)}, "<0>"))
        model.engine.tokenizer.decoder = decoders.Fuse()
        sampled = {"max_tokens": 5, "temperature": 1.0, "seed": 1, "stop": "><none"}
        text, logits = model.generate(ids(3), **sampled).text, full_pass(tiny.model, ids(3))[-1]
        for moment in itertools.count():
            stream, sequence = model.stream(ids(3), **sampled), model.sequence()
            first = next(stream)
            sequence.feed(ids(3)[:2])
            if not interrupted(lambda seed=moment: model.generate([VOCAB - 1, *ids(4, seed)], 2), unit, moment):
                break
            assert first + "".join(stream) == text
            close(sequence.feed(ids(3)[2:]), logits)
            sequence.close()
            while model.engine.busy:
                model.engine.tick()
            assert model.engine.stats().slots_in_use == 0
        assert moment > 300


def test_a_failure_in_a_later_chunk_leaves_the_sequence_as_it_was(tiny, on_backend, monkeypatch):
    model = on_backend(tiny.path)
    backend, sequence, calls = model.engine.backend, model.sequence(), itertools.count()
    model.engine.pool.max_chunk, name = (
        4,
        "run_packed" if backend.packed else "run_shortlisted" if backend.shortlists else "run",
    )
    sequence.feed(ids(3))

    def failing(*arguments, run=getattr(backend, name)):  # noqa: B008
        outputs = run(*arguments)
        if next(calls) == 2:
            raise BackendError("planted")
        return outputs

    monkeypatch.setattr(backend, name, failing)
    with pytest.raises(BackendError, match="planted"):
        sequence.feed(ids(14, 1))
    close(sequence.feed([7]), full_pass(tiny.model, [*ids(3), 7])[-1])


def in_a_child(action):
    """Its exit code: 0 if `action` is true, 2 if it says that the model is unusable."""
    if not (pid := os.fork()):
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            code = int(not action())
        except BackendError as error:
            code = 1 + ("load it after the fork" in str(error))
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_child_works_or_says_why_not(tiny, monkeypatch, threads):
    with load(tiny.path, "cpu", threads=threads) as model:
        expected, inside, leave = model.generate(ids(40), 4), threading.Event(), threading.Event()

        def generate_and_close():
            with model:
                return model.generate(ids(40), 4) == expected

        assert in_a_child(generate_and_close) == 0
        run = model.engine.pool.run
        monkeypatch.setattr(model.engine.pool, "run", lambda feeds: (inside.set(), leave.wait(), run(feeds)))
        (thread := threading.Thread(target=model.generate, args=(ids(3), 2))).start()
        inside.wait()
        code = in_a_child(generate_and_close)
        leave.set()
        thread.join()
        assert code == 2 and generate_and_close()
