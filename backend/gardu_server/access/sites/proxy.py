"""Passes one request or WebSocket to a site over a stream, and its answer back.

Each direction holds one piece at a time, so a slow reader holds up its writer.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import h11
from starlette.responses import Response
from starlette.types import Message as AsgiMessage
from starlette.types import Receive, Send

from gardu.messages import Message
from gardu.protocol.splicing import until_first_ends
from gardu.protocol.streams import Stream
from gardu_server.access.sites import websocket
from gardu_server.access.sites.crossing import Crossing, HeaderList
from gardu_server.core.errors import Invalid, Refusal

# A client that has left is not noticed while what it sent is unread.
_UNREAD_SECONDS = 600
_GOODBYE_SECONDS = 2  # For a WebSocket's last messages to reach the site.
_MOST_REFUSAL_BYTES = 64 * 1024  # uvicorn keeps the whole of a WebSocket's refusal in memory.
_BODILESS = 204, 304


class SiteFailed(Refusal):
    STATUS, CODE = 502, "site_failed"


class Exchange:
    def __init__(self, crossing: Crossing, receive: Receive, send: Send) -> None:
        self.crossing = crossing
        self.status: int | None = None  # Once the client has been sent one.
        self.is_websocket = crossing.request.scope["type"] == "websocket"
        self._receive, self._send = receive, send
        self._inbox = asyncio.Queue[AsgiMessage](1)
        self._http = h11.Connection(h11.CLIENT)

    async def attend(self, *works: Coroutine[Any, Any, object]) -> None:
        """Until one of them ends, or the client leaves."""
        await until_first_ends(self._listen(), *works)

    async def over(self, stream: Stream, org_id: str) -> None:
        """Within `attend`. Raises `ConnectionError` if the site breaks off. Closes the stream."""
        try:
            await stream.write(self._head())
            if self.is_websocket:
                await self._open_websocket(stream, org_id)
            else:
                await until_first_ends(self._upload(stream), self._download(stream))
        finally:
            stream.write_eof()  # Or the site would log a reset. HTTP itself shows what was cut.
            stream.close()

    async def end_with(self, response: Response, *, is_site_at_fault: bool = False) -> None:
        """An answer that has begun is only cut off, so that it cannot pass for a whole one."""
        with suppress(OSError, RuntimeError):  # uvicorn's, for a WebSocket that has closed.
            if self.status is None:
                self.status = response.status_code
                await response(self.crossing.request.scope, self._receive, self._send)
            elif self.status == 101:
                await self._send(websocket.ending(is_site_at_fault=is_site_at_fault))

    async def _listen(self) -> None:
        while (message := await self._receive())["type"] != "http.disconnect":
            if message["type"] != "websocket.connect":
                await self._inbox.put(message)
            if message["type"] == "websocket.disconnect":
                await asyncio.sleep(0 if self.status is None else _GOODBYE_SECONDS)
                return

    def _head(self) -> bytes:
        request, headers = self.crossing.request, self.crossing.inward()
        if self.is_websocket:
            headers = _without_length(headers)
            headers += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        else:
            headers.append((b"connection", b"close"))
            if "transfer-encoding" in request.headers:
                headers = [*_without_length(headers), (b"transfer-encoding", b"chunked")]
        method, target = request.scope.get("method", "GET"), self.crossing.target.encode("latin-1")
        try:
            return self._http.send(h11.Request(method=method, target=target, headers=headers))
        except h11.LocalProtocolError:
            raise Invalid("request", Message("access.not_http")) from None

    async def _upload(self, stream: Stream) -> None:
        with suppress(ConnectionError):  # A site may answer before it has read everything.
            has_more = True
            while has_more:
                message = await self._inbox.get()
                has_more, body = message.get("more_body", False), message.get("body", b"")
                data = self._http.send(h11.Data(body)) if body else b""
                data += b"" if has_more else self._http.send(h11.EndOfMessage())
                await _write(stream, data)
        await asyncio.Event().wait()

    async def _download(self, stream: Stream) -> None:
        head = await self._answer_head(stream)
        await self._start("http.response.start", head)
        while isinstance(event := await self._next_event(stream), h11.Data):
            body = bytes(event.data)
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        await self._send({"type": "http.response.body"})

    async def _open_websocket(self, stream: Stream, org_id: str) -> None:
        self._http.send(h11.EndOfMessage())
        head = await self._answer_head(stream)
        if head.status_code != 101:
            body = b""
            while len(body) < _MOST_REFUSAL_BYTES:
                if not isinstance(event := await self._next_event(stream), h11.Data):
                    break
                body += event.data
            await self._start("websocket.http.response.start", head)
            await self._send({"type": "websocket.http.response.body", "body": body})
            return
        self.status, headers = 101, self.crossing.outward(head.headers)
        await self._send({"type": "websocket.accept", "headers": _without_length(headers)})
        relay = websocket.Relay(lambda data: _write(stream, data), self._send, org_id)
        await relay.run(self._http.trailing_data[0], stream.read, self._inbox.get)

    async def _start(self, kind: str, head: h11.Response | h11.InformationalResponse) -> None:
        self.status, headers = head.status_code, self.crossing.outward(head.headers)
        is_chunked = b"transfer-encoding" in dict(head.headers)
        if is_chunked or self.is_websocket or self.status in _BODILESS:
            headers = _without_length(headers)
        await self._send({"type": kind, "status": self.status, "headers": headers})

    async def _answer_head(self, stream: Stream) -> h11.Response | h11.InformationalResponse:
        while True:
            event = await self._next_event(stream)
            if isinstance(event, h11.Response) and event.status_code < 600:
                return event
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionError("the site did not answer in HTTP")
            if event.status_code == 101:
                return event

    async def _next_event(self, stream: Stream) -> object:
        await asyncio.sleep(0)  # An answer of many tiny pieces must not hold up the process.
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await stream.read())
        except h11.RemoteProtocolError as error:
            raise ConnectionError(str(error)) from None
        return event


async def _write(stream: Stream, data: bytes) -> None:
    try:
        async with asyncio.timeout(_UNREAD_SECONDS):
            await stream.write(data)
    except TimeoutError:
        raise SiteFailed(Message("access.site_does_not_read", limit=_UNREAD_SECONDS)) from None


def _without_length(headers: HeaderList) -> HeaderList:
    return [(name, value) for name, value in headers if name != b"content-length"]
