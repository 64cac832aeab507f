"""What one client can learn of another, or do to it."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from mdha.runtime import load
from mdha.runtime.state.pool import Pool
from mdha.runtime.text import grammar
from tests.runtime.server.conftest import eventually, intercept, metric, serving
from tests.runtime.server.test_operation import post, stepped, text_of
from tests.support import models


@pytest.fixture(scope="module")
def server(chat):
    with serving(chat) as running:
        yield running


def cached(server, prompt, **fields):
    body = {"model": "chat", "max_tokens": 1} | fields
    if isinstance(prompt, str):
        reply = server.http.post("/v1/completions", json=body | {"prompt": prompt})
    else:
        messages = [{"role": role, "content": text} for role, text in prompt]
        reply = server.http.post("/v1/chat/completions", json=body | {"messages": messages})
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_partly_right_guess_gets_what_a_wrong_one_gets(server):
    cached(server, "The code is 73, thanks")
    assert {cached(server, f"The code is {guess}{end}", n=2) for guess in ("7", "73", "1") for end in "#%"} == {0}
    assert cached(server, "The code is 73, thank!") == 0 and cached(server, "The code is 73, thanks") == 22


def test_a_whole_message_is_reused_and_no_part_of_the_next(server):
    system = ("system", "s" * 115)  # An interval from the prompt's start would end inside the secret.
    first = [system, ("user", "The code is 73")]
    assert cached(server, first) == 0
    for guess in ("The code is 7", "Other"):
        assert cached(server, [system, ("user", guess)]) == len(f"system: {system[1]}\nuser:")
    whole = len(f"system: {system[1]}\nuser: The code is 73\nassistant:")
    assert cached(server, first) == cached(server, [*first, ("assistant", "Yes"), ("user", "More")]) == whole


@pytest.mark.parametrize("guess", "78")
def test_a_guess_that_is_sent_before_a_chat_learns_nothing_of_it(server, guess):
    system, start = ("system", "Hi"), "system: Hi\nuser:"
    cached(server, f"{start} PIN {guess}", user=guess)
    assert cached(server, [system, ("user", "PIN 73")], user=guess) == 0
    assert cached(server, [system, ("user", "x")], user=guess) == len(start)


def test_a_chat_resumes_from_the_end_of_an_answer(server):
    cached(server, earlier := "user: Why\nassistant: Because")
    assert cached(server, [("user", "Why"), ("assistant", "Because"), ("user", "So")]) == len(earlier)


def test_requests_that_name_different_users_share_nothing(server):
    names = [{name: value} for name in ("cache_salt", "prompt_cache_key", "user") for value in "ab"]
    names += [{}, {"user": "a", "cache_salt": "a"}]
    assert [[cached(server, "u" * 140, **name) for name in names] for _ in range(2)] == [[0] * 8, [140] * 8]


def test_the_stream_helper_gets_each_log_probability_once(server):
    asked = {"model": "chat", "messages": [{"role": "user", "content": "a"}], "n": 20, "seed": 1, "max_tokens": 2}
    whole = server.client.chat.completions.create(**asked, logprobs=True)
    with server.client.chat.completions.stream(**asked, logprobs=True) as stream:
        joined = stream.until_done().current_completion_snapshot
    ours, theirs = (
        [(x.message.content, [entry.token for entry in x.logprobs.content]) for x in reply.choices]
        for reply in (joined, whole)
    )
    assert ours == theirs


def test_a_long_answer_has_all_its_log_probabilities(server):
    asked = {"model": "chat", "messages": [{"role": "user", "content": "a"}], "max_tokens": 300, "temperature": 0}
    (choice,) = server.client.chat.completions.create(**asked, logprobs=True, top_logprobs=1).choices
    assert [entry.bytes for entry in choice.logprobs.content] == [[token] for token in choice.token_ids]
    assert len(choice.token_ids) == 300


@pytest.mark.parametrize("stop", [None, "never"])
def test_generated_log_probabilities_have_a_limit(server, monkeypatch, stop):
    monkeypatch.setattr("mdha.runtime.server.workers.MOST_LOGPROBS", 60)
    assert text_of(server, n=2, logprobs=2, max_tokens=10, stop=stop)
    with pytest.raises(openai.BadRequestError, match="at most 60 log-probabilities"):
        text_of(server, n=2, logprobs=2, max_tokens=11, stop=stop)
    eventually(lambda: metric(server, "slots_in_use") == 0)


def test_the_queue_counts_requests_and_not_their_choices(chat):
    with serving(chat, max_queue=2) as server, stepped(server), post(server.port, n=128):
        eventually(lambda: metric(server, "running_requests") == 1)
        with post(server.port, prompt=["a"] * 200), post(server.port, n=50):
            eventually(lambda: metric(server, "queue_depth") == 2)
            with pytest.raises(openai.RateLimitError):
                text_of(server)


def test_grammars_that_are_being_tried_hold_nobody_up(server, monkeypatch):
    tried, release = [], threading.Event()
    monkeypatch.setattr(grammar, "_compiles_quickly", lambda source: tried.append(source) or not release.wait(60))
    with ThreadPoolExecutor(40) as threads:
        body = {"model": "chat", "prompt": "a", "regex": "(?i)a"}
        replies = [threads.submit(server.http.post, "/v1/completions", json=body) for _ in range(40)]
        try:
            eventually(lambda: len(tried) == 40)
            assert text_of(server) and text_of(server, extra_body={"regex": "yes"}) == "yes"
        finally:
            release.set()
        assert {reply.result().status_code for reply in replies} == {400}


@pytest.mark.parametrize("beams", [1, 2])
def test_a_slow_mask_holds_nobody_up_and_changes_no_result(server, monkeypatch, beams):
    options = {"extra_body": {"regex": "[a-m ]{12}", "num_beams": beams}}
    expected, mask, waiting, release = text_of(server, **options), grammar.Grammar._mask, [], threading.Event()

    def slow(self, tokens):
        if len(tokens) == 3:
            waiting.append(tokens)
            release.wait(60)
        return mask(self, tokens)

    monkeypatch.setattr(grammar, "_QUICK_MASK", -1)
    monkeypatch.setattr(grammar.Grammar, "_mask", slow)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(text_of, server, **options)
        eventually(lambda: waiting)
        assert text_of(server) and not reply.done()
        release.set()
        assert reply.result() == expected


def test_a_panic_while_a_request_is_read_is_its_own_error(server, monkeypatch):
    def panic(*_):
        raise type("PanicException", (BaseException,), {})

    with monkeypatch.context() as patch:
        patch.setattr(server.registry.workers["chat"].engine, "prompt_ids", panic)
        with pytest.raises(openai.InternalServerError, match="native library"):
            text_of(server)
    assert text_of(server)


def test_far_more_threads_than_cores_are_not_started(chat, caplog):
    with load(chat, "cpu", threads=5000) as model:
        assert model.generate("The", 2).token_ids and psutil.Process().num_threads() < 1000
    assert "not 5000" in caplog.text


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="no SIGHUP")
def test_sighup_before_the_server_listens_is_harmless():
    script = """if True:
        import signal, sys
        from mdha.cli import main
        sys.addaudithook(lambda event, given: event == "import" and given[0] == "typer" and signal.raise_signal(1))
        main()"""
    ended = subprocess.run([sys.executable, "-P", "-c", script, "serve", "--help"], capture_output=True)
    assert ended.returncode == 0


def test_a_stateless_request_counts_once_and_may_set_its_own_timeout(exported, monkeypatch):
    tensor = {"name": "pixels", "datatype": "FP32", "shape": [1, 3, 16, 16], "data": [1] * 768}
    with serving(exported("pictures", lambda: models.vision(layers=1)).path, max_queue=0) as server:
        worker, release = server.registry.workers["pictures"], threading.Event()
        rows = [{"pixels": np.ones((1, 3, 16, 16), np.float32)}] * 40
        assert len(asyncio.run(worker.run(rows))) == 40
        intercept(server, "pictures", monkeypatch, lambda step: release.wait(30) and step())
        reply = server.http.post("/v2/models/pictures/infer", json={"inputs": [tensor], "parameters": {"timeout": 999}})
        release.set()
        assert reply.status_code == 503 and "its own timeout" in reply.text


def test_a_check_of_large_logits_takes_a_row_at_a_time(server, monkeypatch):
    rows, run = [], Pool.run
    monkeypatch.setattr("mdha.runtime.parity.runner._LOGITS_AT_ONCE", 0)
    monkeypatch.setattr(Pool, "run", lambda self, feeds: rows.append(len(feeds)) or run(self, feeds))
    server.registry._check_on_cpu(server.registry.bundles["chat"])
    assert set(rows) == {1}


def test_a_regex_may_have_as_many_characters_as_the_limit_says(server, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_CHARACTERS", 5)
    assert text_of(server, extra_body={"regex": "a" * 5}) == "a" * 5
    with pytest.raises(openai.BadRequestError, match="may have 5 characters"):
        text_of(server, extra_body={"regex": "a" * 6})
