"""Which model a request is using, so that a reload closes none that is still needed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from .workers import Worker


@dataclass(eq=False)
class Lease:
    asked: object = None
    """The name that the client gave, which may be no model's."""
    worker: Worker | None = None


_current: ContextVar[Lease] = ContextVar("lease")


def current_lease() -> Lease:
    """Of the request that is being handled, also on the threads that it hands work to."""
    return _current.get(Lease())


class Leases:
    def __init__(self) -> None:
        self._open: set[Lease] = set()
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, lease: Lease) -> Iterator[None]:
        token = _current.set(lease)
        with self._changed:
            self._open.add(lease)
        try:
            yield
        finally:
            _current.reset(token)
            with self._changed:
                self._open.remove(lease)
                self._changed.notify_all()

    def take(self, workers: dict[str, Worker], name: str) -> Worker:
        """The same worker for as long as the request lasts."""
        lease = current_lease()
        with self._changed:
            if lease.worker is None or lease.worker.name != name:
                lease.asked, lease.worker = name, workers[name]
            return lease.worker

    def wait_until_unused(self, worker: Worker, seconds: float) -> None:
        """For a worker that `take` can no longer find."""
        with self._changed:
            self._changed.wait_for(lambda: all(lease.worker is not worker for lease in self._open), seconds)
