"""Many byte streams over one WebSocket, each with its own flow control, by HTTP/2.

A stream that nobody reads holds up only its own writer. See docs/internals/access.md.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any
from urllib.parse import quote, unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from gardu.protocol.splicing import PIECE_BYTES, until_first_ends

WINDOW_BYTES = 2**20  # What a stream's writer may be ahead of its reader.
PING_TIMEOUT_SECONDS = 120  # On a slow line, a WebSocket's ping waits behind the streams' bytes.
_LINK_WINDOW_BYTES = 2**30  # So large that only the streams' own windows count.
_MESSAGE_BYTES = 2**20
_SLICE_BYTES = 64 * 1024
_MOST_UNSENT_BYTES = 8 * 2**20
_ACCEPTED, _REFUSED = "200", "502"
_DETAIL_HEADER = "gardu-detail"
_LONGEST_DETAIL = 1000


class Refused(ConnectionError):
    """The other side could not open what a stream asked for. The text says why."""


class Stream:
    """A `Channel`. Whoever has one must close it."""

    def __init__(self, link: "Link", stream_id: int, target: str) -> None:
        self.target = target
        self.broken = asyncio.Event()
        self.has_ended = False  # The other side sends no more.
        self._link, self._id = link, stream_id
        self._unread = bytearray()
        self._answer: tuple[bool, str] | None = None
        self._has_answered = self._has_sent_eof = False
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    def accept(self, detail: str = "") -> None:
        self._send_answer(_ACCEPTED, detail)

    def refuse(self, cause: str) -> None:
        """Unless it has been accepted."""
        self._send_answer(_REFUSED, cause)

    async def accepted(self) -> str:
        """For the side that opened it, which need not wait for this. Returns `accept`'s detail."""
        while self._answer is None:
            await self._wait(self._readable)
        is_accepted, detail = self._answer
        if not is_accepted:
            raise Refused(detail)
        return detail

    async def read(self) -> bytes:
        while not (self._unread or self.has_ended):
            await self._wait(self._readable)
        data = bytes(self._unread)
        self._unread.clear()
        self._link.acknowledge(self._id, len(data))
        return data

    async def write(self, data: bytes) -> None:
        sent_bytes = 0
        while sent_bytes < len(data):
            await self._link.has_room()
            if room_bytes := 0 if self.broken.is_set() else self._link.window_of(self._id):
                piece = data[sent_bytes : sent_bytes + room_bytes]
                self._link.send(H2Connection.send_data, self._id, piece)
                sent_bytes += len(piece)
            else:
                await self._wait(self._writable)

    def write_eof(self) -> None:
        if not (self._has_sent_eof or self.broken.is_set()):
            self._has_sent_eof = True
            self._link.send(H2Connection.end_stream, self._id)

    def close(self) -> None:
        """What was written still arrives. Without `write_eof`, the reader then gets an error."""
        if not (self.broken.is_set() or (self._has_sent_eof and self.has_ended)):
            self._link.send(H2Connection.reset_stream, self._id, ErrorCodes.CANCEL)
        self._link.acknowledge(self._id, len(self._unread))
        self._unread.clear()
        self._link.streams.pop(self._id, None)
        self.on_broken()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._unread += event.data
            self._link.acknowledge(self._id, event.flow_controlled_length - len(event.data))
        elif isinstance(event, events.ResponseReceived):
            detail = _header(event, _DETAIL_HEADER)
            self._answer = _header(event, ":status") == _ACCEPTED, detail
        elif isinstance(event, events.StreamEnded):
            self.has_ended = True
        elif isinstance(event, events.StreamReset):
            self.on_broken()
        self._readable.set()

    def on_window(self) -> None:
        self._writable.set()

    def on_broken(self) -> None:
        self.broken.set()
        self._readable.set()
        self._writable.set()

    async def _wait(self, event: asyncio.Event) -> None:
        if self.broken.is_set():
            raise ConnectionResetError("the connection to the job was lost")
        event.clear()
        await event.wait()

    def _send_answer(self, status: str, detail: str) -> None:
        if not (self._has_answered or self.broken.is_set()):
            self._has_answered = True
            text = quote(detail[:_LONGEST_DETAIL], errors="replace")
            headers = [(":status", status), (_DETAIL_HEADER, text)]
            self._link.send(H2Connection.send_headers, self._id, headers)


StreamHandler = Callable[[Stream], Coroutine[Any, Any, None]]


class Link:
    """One side opens streams. The other has a `handler`, which accepts each or raises."""

    def __init__(
        self,
        send: Callable[[bytes], Awaitable[None]],
        receive: Callable[[], Awaitable[bytes]],
        handler: StreamHandler | None = None,
        most_streams: int = 2**16,
    ) -> None:
        self.streams: dict[int, Stream] = {}
        self.closed = asyncio.Event()
        self._send, self._receive, self._handler = send, receive, handler
        self._handlers: set[asyncio.Task[None]] = set()
        self._unsent = bytearray()
        self._has_unsent, self._has_sent = asyncio.Event(), asyncio.Event()
        opens = handler is None
        self._h2 = H2Connection(H2Configuration(client_side=opens))
        own = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            SettingCodes.MAX_CONCURRENT_STREAMS: most_streams,
            SettingCodes.MAX_FRAME_SIZE: PIECE_BYTES,
        }
        self._h2.local_settings = Settings(client=opens, initial_values=own)
        self._h2.max_inbound_frame_size = PIECE_BYTES
        self.send(H2Connection.initiate_connection)
        self.send(H2Connection.increment_flow_control_window, _LINK_WINDOW_BYTES)

    async def run(self) -> None:
        """Until `close`, or until the WebSocket ends, whose error it then raises."""
        try:
            await until_first_ends(self._keep_receiving(), self._keep_sending(), self.closed.wait())
        finally:
            self.close()
            for task in self._handlers:
                task.cancel()
            await asyncio.gather(*self._handlers, return_exceptions=True)

    @property
    def is_idle(self) -> bool:
        return not (self.streams or self._unsent)

    async def flush(self) -> None:
        while self._unsent and not self.closed.is_set():
            self._has_sent.clear()
            await self._has_sent.wait()

    def close(self) -> None:
        self.closed.set()
        self._has_sent.set()
        for stream in self.streams.values():
            stream.on_broken()

    def open(self, target: str) -> Stream:
        if self.closed.is_set():
            raise ConnectionResetError("the connection to the job was lost")
        headers = [(":method", "POST"), (":scheme", "https"), (":authority", "job")]
        try:
            stream_id = self._h2.get_next_available_stream_id()
            self._h2.send_headers(stream_id, [*headers, (":path", quote(target))])
        except H2Error:
            raise Refused("too many connections are open at once") from None
        self._flush()
        self.streams[stream_id] = Stream(self, stream_id, target)
        return self.streams[stream_id]

    def send(self, action: Callable[..., object], *arguments: object) -> None:
        """`action` is a method of `H2Connection`."""
        if not self.closed.is_set():
            action(self._h2, *arguments)
            self._flush()

    def acknowledge(self, stream_id: int, size_bytes: int) -> None:
        if size_bytes:
            self.send(H2Connection.acknowledge_received_data, size_bytes, stream_id)

    def window_of(self, stream_id: int) -> int:
        """How many bytes the next frame of that stream may have."""
        window_bytes = max(0, self._h2.local_flow_control_window(stream_id))
        return min(window_bytes, self._h2.max_outbound_frame_size, PIECE_BYTES)

    async def has_room(self) -> None:
        while len(self._unsent) >= _MESSAGE_BYTES and not self.closed.is_set():
            self._has_sent.clear()
            await self._has_sent.wait()

    def _flush(self) -> None:
        if data := self._h2.data_to_send():
            self._unsent += data
            self._has_unsent.set()

    async def _keep_sending(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            while self._unsent:
                message = bytes(memoryview(self._unsent)[:_MESSAGE_BYTES])
                del self._unsent[:_MESSAGE_BYTES]
                self._has_sent.set()
                await self._send(message)

    async def _keep_receiving(self) -> None:
        while True:
            message = await self._receive()
            for start in range(0, len(message), _SLICE_BYTES):
                if start:  # Or a message of many tiny frames would hold up the whole process.
                    await asyncio.sleep(0)
                self._take(message[start : start + _SLICE_BYTES])

    def _take(self, data: bytes) -> None:
        try:
            arrived = self._h2.receive_data(data)
        except H2Error as error:
            self.close()
            raise ConnectionError(f"the other side broke the protocol: {error}") from None
        for event in arrived:
            self._on_event(event)
        self._flush()
        if len(self._unsent) > _MOST_UNSENT_BYTES:
            raise ConnectionError("the other side sends, and does not read")

    def _on_event(self, event: events.Event) -> None:
        stream_id = getattr(event, "stream_id", 0)
        if isinstance(event, events.RequestReceived) and self._handler:
            self.streams[stream_id] = opened = Stream(self, stream_id, _header(event, ":path"))
            task = asyncio.create_task(_handle(self._handler, opened))
            self._handlers.add(task)
            task.add_done_callback(self._handlers.discard)
        elif isinstance(event, events.ConnectionTerminated):
            self.close()
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for waiting_id in [stream_id] if stream_id else self.streams:
                if waiting := self.streams.get(waiting_id):
                    waiting.on_window()
        elif stream := self.streams.get(stream_id):
            stream.on_event(event)


async def _handle(handler: StreamHandler, stream: Stream) -> None:
    try:
        await handler(stream)
    except OSError as error:
        stream.refuse(error.strerror or str(error))
    finally:
        stream.close()


def _header(event: events.RequestReceived | events.ResponseReceived, name: str) -> str:
    return unquote(dict(event.headers).get(name.encode(), b""))
