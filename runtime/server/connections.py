"""The listening socket, and connections that cannot stay open for ever."""

import asyncio
import os
import socket

from uvicorn.protocols.http.h11_impl import H11Protocol

from mdha.errors import InputError

_HEADER_SECONDS = 10


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None
    # asyncio turns Nagle's delay off only for sockets that name TCP as their protocol.
    return socket.socket(family, kind, protocol, bound.detach())


def timed_protocol(request_timeout: float) -> type[H11Protocol]:
    """uvicorn 0.58 times only the silence after a response, and a single byte stops that clock."""

    class Protocol(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._restart()

        def on_response_complete(self) -> None:
            self._restart()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            if self._timer is not None:
                self._timer.cancel()
            super().connection_lost(exc)

        def _restart(self) -> None:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.loop.call_later(min(_HEADER_SECONDS, request_timeout), self._expire)

        def _expire(self) -> None:
            if self.cycle and not self.cycle.response_complete and not self.transport.is_closing():
                self._restart()  # The guard times a request.
            else:
                self.transport.close()  # It waits until the client has read everything, which it may never do.
                self._timer = self.loop.call_later(request_timeout, self.transport.abort)

    return Protocol
