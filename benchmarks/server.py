"""`mdha serve` in a process of its own, on loopback."""

import http.client
import json
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import THREADS


class Server:
    def __init__(self, port: int, name: str, pid: int) -> None:
        self.port, self.name, self.process = port, name, psutil.Process(pid)

    @contextmanager
    def ask(self, path: str = "/v1/completions", body: str | bytes | None = None, **fields: Any) -> Iterator[Any]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            body = body or json.dumps({"model": self.name, "temperature": 0} | fields)
            connection.request(*(("POST", path, body) if path.startswith("/v") else ("GET", path)))
            with connection.getresponse() as response:
                yield response

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def peak_megabytes(self) -> float:
        """As Linux reports it."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1000

    def reset_peak(self) -> float:
        """Returns the new one, which is the memory in use."""
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return self.peak_megabytes()

    def arrivals(self, prompt: list[int], count: int) -> list[float]:
        """When each token came, in seconds after the request."""
        start = time.perf_counter()
        with self.ask(prompt=prompt, max_tokens=count, stream=True) as response:
            times = [time.perf_counter() - start for line in response if line.startswith(b"data: {")]
        assert len(times) == count
        return times


@contextmanager
def served(path: Path, *others: Path, threads: int = THREADS) -> Iterator[Server]:
    command = [sys.executable, "-m", "mdha.cli", "serve", path, *others, "--port", "0", "--backend", "cpu"]
    with subprocess.Popen([*command, "--threads", str(threads)], stderr=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=deque, args=[process.stderr, 0], daemon=True)
        try:
            port = int(json.loads(process.stderr.readline())["url"].rpartition(":")[2])
            next(line for line in process.stderr if '"ready"' in line)
            reader.start()
            yield Server(port, path.name, process.pid)
        finally:
            process.terminate()
            if reader.is_alive():
                reader.join()
