"""A soak of `mdha serve` on loopback: mixed requests to `demo`, while reloads switch between two releases of it.

Each answer is held to what the release that it names gives in process.
"""

import argparse
import http.client
import json
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common import bundle, show_goals
from benchmarks.server import Server, served
from mdha.cli.terminal import say
from mdha.runtime import Model, load

_CLIENTS, _TOKENS, _SEED = 16, 3, 7
_PROMPTS = [f"{number} {words}" for number in range(13) for words in ("The ret", "A loo", "if the va", "is")]
_GOOD: dict[str, dict[str, Any]] = {
    "generated": {},
    "streamed": {"stream": True},
    "sampled": {"temperature": 1, "seed": _SEED},
    "scored": {"echo": True, "logprobs": 0, "max_tokens": 0},
    "forked": {"n": 2},
    "searched": {"num_beams": 2},
}
_MIX = [
    *("generated", "scored", "streamed", "forked", "sampled", "scored", "generated", "searched", "scored", "malformed"),
    *("generated", "scored", "streamed", "forked", "sampled", "scored", "generated", "streamed", "forked", "dropped"),
]
_MALFORMED = [
    (b'{"model": ', 400),
    (b'{"model": "demo", "prompt": [999]}', 400),
    (b'{"model": "demo", "prompt": "a", "n": -1}', 400),
    (b'{"model": "demo", "prompt": ["a", ""], "echo": true}', 400),
    (b'{"model": "other", "prompt": "a"}', 404),
]


def expected_of(model: Model, prompt: str) -> dict[str, Any]:
    ids, logits = list(prompt.encode()), model.logits(prompt).astype(float)
    logprobs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    greedy = model.generate(prompt, _TOKENS).token_ids
    return {
        "generated": [greedy],
        "streamed": [greedy],
        "sampled": [model.generate(prompt, _TOKENS, temperature=1, seed=_SEED).token_ids],
        "scored": logprobs[range(len(ids) - 1), ids[1:]],
        "forked": [greedy, greedy],
        "searched": [model.generate(prompt, _TOKENS, num_beams=2).token_ids],
    }


def body_of(prompt: str, **fields: Any) -> bytes:
    return json.dumps({"model": "demo", "prompt": prompt, "max_tokens": _TOKENS, "temperature": 0} | fields).encode()


class Soak:
    def __init__(self, releases: list[Path], link: Path, reload_every: int) -> None:
        self._releases, self._link, self._every = releases, link, reload_every
        self.expected: dict[str, dict[str, dict[str, Any]]] = {}
        self.megabytes: list[int] = []
        self.signals = 0
        for path in releases:
            with load(path, "cpu", threads=1) as model:
                self.expected[model.engine.bundle.fingerprint] = {x: expected_of(model, x) for x in _PROMPTS}
        link.symlink_to(releases[0].resolve())

    def client(self, server: Server, numbers: Iterator[int]) -> Counter[str]:
        outcomes = Counter[str]()
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
            for number in numbers:
                if number and number % self._every == 0:
                    self._reload(server, number)
                kind, turn = _MIX[number % len(_MIX)], number // len(_MIX)
                try:
                    outcomes[self._request(connection, kind, turn, _PROMPTS[(number + turn) % len(_PROMPTS)])] += 1
                except (OSError, ValueError, LookupError, http.client.HTTPException) as error:
                    outcomes[f"LOST {kind}: {error!r:.200}"] += 1
                    connection.close()
        return outcomes

    def _reload(self, server: Server, number: int) -> None:
        self.megabytes.append(round(server.process.memory_info().rss / 1e6))
        self.signals += 1
        say(f"{number:,} requests, {self.megabytes[-1]} MB resident")
        new = self._link.with_name(str(number))
        new.symlink_to(self._releases[self.signals % 2].resolve())
        new.replace(self._link)
        server.process.send_signal(signal.SIGHUP)

    def _request(self, connection: http.client.HTTPConnection, kind: str, turn: int, prompt: str) -> str:
        if kind == "dropped":
            _drop(connection.port, prompt, turn)
            return kind
        body, status = _MALFORMED[turn % len(_MALFORMED)] if kind == "malformed" else (None, 200)
        connection.request("POST", "/v1/completions", body or body_of(prompt, **_GOOD[kind]))
        response = connection.getresponse()
        data = response.read()
        if response.status != status:
            raise ValueError(response.status, data)
        if kind == "malformed":
            return kind
        events = data.removesuffix(b"\n\ndata: [DONE]\n\n").split(b"\n\n")
        replies = [json.loads(event.removeprefix(b"data: ")) for event in events]
        (fingerprint,) = {reply["system_fingerprint"] for reply in replies}
        choices, wanted = [x for reply in replies for x in reply["choices"]], self.expected[fingerprint][prompt][kind]
        if kind == "scored":
            right = np.allclose(choices[0]["logprobs"]["token_logprobs"][1:], wanted, rtol=0, atol=1e-4)
        elif kind == "streamed":
            right = [[token for choice in choices for token in choice["token_ids"]]] == wanted
        else:
            right = [choice["token_ids"] for choice in choices] == wanted
        return f"{kind} by {fingerprint}" if right else f"LOST {kind}: wrong answer from {fingerprint}"


def _drop(port: int, prompt: str, turn: int) -> None:
    """Leaves in the middle of the body, as soon as it is sent, or after the first token."""
    stage, fields = turn % 3, [{}, {"n": 3}, {"echo": True, "logprobs": 1}, {"num_beams": 2}][turn % 4]
    streams = stage == 2 and "num_beams" not in fields
    body = body_of(prompt, max_tokens=200, stream=streams, **fields)
    request = b"POST /v1/completions HTTP/1.1\r\nHost: soak\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
        connection.sendall(request if stage else request[:-9])
        if streams:
            with connection.makefile("rb") as lines:
                if not (lines.readline().startswith(b"HTTP/1.1 200") and any(b'"choices"' in x for x in lines)):
                    raise ValueError("the stream never began")


def settled(server: Server) -> Counter[str]:
    """The metrics, summed by name and a reload's result, once they have stood still for two seconds."""
    before, totals = None, Counter[str]()
    for _ in range(30):
        time.sleep(2)
        with server.ask("/metrics") as answer:
            families = list(text_string_to_metric_families(answer.read().decode()))
        totals = Counter[str]()
        for sample in (sample for family in families for sample in family.samples):
            if sample.name in ("mdha_slots_in_use", "mdha_running_requests", "mdha_queue_depth", "mdha_reloads_total"):
                totals[sample.labels.get("result", sample.name)] += int(sample.value)
        if totals == before:
            break
        before = totals
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--reload-every", type=int, default=5_000)
    options = parser.parse_args()
    if not 0 < 4 * options.reload_every < options.requests:
        parser.error("memory can be judged only over four reloads or more; lower --reload-every")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_CLIENTS) as threads:
        soak = Soak([bundle("demo"), bundle("demo", "int8")], link := Path(folder, "demo"), options.reload_every)
        with served(link, threads=1) as server:
            numbers, start = iter(range(options.requests)), time.perf_counter()
            outcomes = sum(threads.map(soak.client, [server] * _CLIENTS, [numbers] * _CLIENTS), Counter[str]())
            seconds, used = time.perf_counter() - start, server.cpu_seconds()
            metrics = settled(server)
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:8,} {outcome}")
    print(f"{seconds:.0f} s, {used:.0f} s of the server's CPU, {metrics['done']} reloads for {soak.signals} signals")
    print(f"resident MB before each reload: {soak.megabytes}\n")
    samples = soak.megabytes[2:] if len(soak.megabytes) >= 6 else soak.megabytes  # Both releases have loaded by then.
    span = max(2, len(samples) // 6 * 2)  # Even, as the releases differ in size.
    goals = [
        ("lost", sum(count for outcome, count in outcomes.items() if outcome.startswith("LOST")), "<=", 0),
        ("slots held", metrics["mdha_slots_in_use"], "<=", 0),
        ("requests left", metrics["mdha_running_requests"] + metrics["mdha_queue_depth"], "<=", 0),
        ("failed reloads", metrics["failed"], "<=", 0),
        ("releases that never answered", sum(not any(x in y for y in outcomes) for x in soak.expected), "<=", 0),
        ("% memory growth", 100 * (statistics.mean(samples[-span:]) / statistics.mean(samples[:span]) - 1), "<=", 5),
    ]
    show_goals(goals)
    sys.exit(any(value > most for _, value, _, most in goals))


if __name__ == "__main__":
    main()
