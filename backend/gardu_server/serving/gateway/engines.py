"""Sends requests to a replica's engine, in HTTP/1.1 over streams that it keeps for the next."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import h11

from gardu.protocol.access import SERVICE
from gardu.protocol.streams import Link, Stream

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_KEEP_ALIVE_SECONDS = 2  # Less than engines wait, so that none closes a connection as it is used.
_HEADERS = [
    (b"host", b"127.0.0.1"),
    (b"content-type", b"application/json"),
    (b"accept-encoding", b"identity"),
]


class Piece(NamedTuple):
    """Of an answer."""

    status: int
    data: bytes
    is_last: bool


class _Idle(NamedTuple):
    stream: Stream
    http: h11.Connection
    since: float


class Engine:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle = deque[_Idle]()  # Oldest first.

    async def post(self, route: str, body: bytes, deliver: Callable[[Piece], None]) -> None:
        """Raises `ConnectionError`. Cancelling closes the connection, which stops the engine."""
        stream, http = self._connection()
        headers = [*_HEADERS, (b"content-length", b"%d" % len(body))]
        request = h11.Request(method="POST", target=route, headers=headers)
        try:
            with suppress(ConnectionError):  # It may have answered before it had read everything.
                parts = request, h11.Data(body), h11.EndOfMessage()
                await stream.write(b"".join([http.send(part) for part in parts]))
            last = await _read_answer(stream, http, deliver)
        except BaseException:
            _close(stream)
            raise
        if http.their_state is h11.DONE and http.our_state is h11.DONE:
            http.start_next_cycle()
            self._idle.append(_Idle(stream, http, time.monotonic()))
        else:
            _close(stream)
        deliver(last)

    def open(self) -> Stream:
        """A connection that is not kept."""
        return self._link.open(SERVICE)

    def close(self) -> None:
        while self._idle:
            _close(self._idle.pop().stream)

    def _connection(self) -> tuple[Stream, h11.Connection]:
        while self._idle and self._idle[0].since < time.monotonic() - _KEEP_ALIVE_SECONDS:
            _close(self._idle.popleft().stream)
        while self._idle:
            stream, http, _ = self._idle.pop()
            if not (stream.has_ended or stream.broken.is_set()):
                return stream, http
            _close(stream)
        return self.open(), h11.Connection(h11.CLIENT)


def _close(stream: Stream) -> None:
    stream.write_eof()  # Or the engine would log a reset.
    stream.close()


async def _read_answer(
    stream: Stream, http: h11.Connection, deliver: Callable[[Piece], None]
) -> Piece:
    """Delivers all but the last piece, which it returns."""
    status, arrived = 0, bytearray()
    while True:
        try:
            event = http.next_event()
        except h11.RemoteProtocolError as error:
            raise ConnectionError(str(error)) from None
        if isinstance(event, h11.Data):
            arrived += event.data
        elif isinstance(event, h11.Response):
            status = event.status_code
        elif isinstance(event, h11.EndOfMessage):
            return Piece(status, bytes(arrived), is_last=True)
        elif event is h11.NEED_DATA:
            if arrived:
                deliver(Piece(status, bytes(arrived), is_last=False))
                arrived.clear()
            http.receive_data(await stream.read())
        elif not isinstance(event, h11.InformationalResponse):
            raise ConnectionError("the engine closed the connection")
