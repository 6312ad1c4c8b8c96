"""Passes an open WebSocket's messages between a client and a site."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from starlette.types import Message, Receive, Send
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from gardu.protocol.splicing import until_first_ends

_MOST_MESSAGE_BYTES = 16 * 2**20  # From the site. ASGI passes on only whole messages.
_SLICE_BYTES = 16 * 1024
# An organisation's large messages take turns, which bounds the memory that they need.
_LARGE_BYTES, _MOST_LARGE_MESSAGES = 2**20, 8
_turns_by_org: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()


def ending(*, is_site_at_fault: bool) -> Message:
    code = CloseCode.INTERNAL_ERROR if is_site_at_fault else CloseCode.POLICY_VIOLATION
    return {"type": "websocket.close", "code": code}


class Relay:
    def __init__(self, write: Callable[[bytes], Awaitable[None]], send: Send, org_id: str) -> None:
        self._write, self._send = write, send
        self._turns = _turns_by_org.setdefault(org_id, asyncio.Semaphore(_MOST_LARGE_MESSAGES))
        self._has_turn, self._frame_bytes = False, 0  # Of the frame that is arriving.
        self._site = Protocol(Side.CLIENT, state=State.OPEN, max_size=_MOST_MESSAGE_BYTES)
        self._message, self._is_text = bytearray(), False
        self._writing = asyncio.Lock()
        self._pong, self._has_pong = b"", asyncio.Event()  # Only the latest ping needs one.

    async def run(self, first: bytes, read: Callable[[], Awaitable[bytes]], get: Receive) -> None:
        """`first` is what the site wrote right after its handshake."""
        try:
            await until_first_ends(
                self._from_client(get), self._from_site(first, read), self._answer_pings()
            )
        finally:
            self._end_turn()

    async def _from_client(self, get: Receive) -> None:
        while (message := await get())["type"] == "websocket.receive":
            if self._site.state is not State.OPEN:
                continue
            if message.get("text") is None:
                self._site.send_binary(message["bytes"])
            else:
                self._site.send_text(message["text"].encode())
            await self._to_site(self._frames())
        if self._site.state is State.OPEN:
            self._site.send_close(_sendable(message["code"]), message.get("reason") or "")
            await self._to_site(self._frames())

    async def _from_site(self, data: bytes, read: Callable[[], Awaitable[bytes]]) -> None:
        while True:
            replies = b""
            for start in range(0, len(data), _SLICE_BYTES):
                if start:  # Or very many tiny frames would hold up the whole process.
                    await asyncio.sleep(0)
                piece = data[start : start + _SLICE_BYTES]
                await self._make_room(len(piece))
                self._site.receive_data(piece)
                replies += self._frames()
                for frame in self._site.events_received():
                    if isinstance(frame, Frame):
                        await self._pass_on(frame)
            if close := self._site.close_rcvd or self._site.close_sent:
                await self._to_site(replies)
                code = _sendable(close.code)
                await self._tell({"type": "websocket.close", "code": code, "reason": close.reason})
                return
            if replies:
                self._pong = replies
                self._has_pong.set()
            if not (data := await read()):
                raise ConnectionError("the site dropped the WebSocket")

    async def _make_room(self, size_bytes: int) -> None:
        self._frame_bytes += size_bytes
        if not self._has_turn and len(self._message) + self._frame_bytes > _LARGE_BYTES:
            self._has_turn = await self._turns.acquire()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._turns.release()

    async def _pass_on(self, frame: Frame) -> None:
        self._frame_bytes = 0
        if frame.opcode not in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
            return
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        self._message += frame.data
        if frame.fin:
            whole, self._message = bytes(self._message), bytearray()
            try:
                content = {"text": whole.decode()} if self._is_text else {"bytes": whole}
            except UnicodeDecodeError:
                raise ConnectionError("the site sent text that is not UTF-8") from None
            await self._tell({"type": "websocket.send", **content})
            if self._has_turn:
                # uvicorn waits for a slow client only before a write, and this one is empty.
                await self._tell({"type": "websocket.send"})
                self._end_turn()

    async def _tell(self, message: Message) -> None:
        # If the client has left, uvicorn raises one of these, and `_from_client` ends the relay.
        with suppress(OSError, RuntimeError):
            await self._send(message)

    async def _answer_pings(self) -> None:
        """Apart from reading, since a site may not read until it has been able to write."""
        while True:
            await self._has_pong.wait()
            self._has_pong.clear()
            await self._to_site(self._pong)

    def _frames(self) -> bytes:
        return b"".join(self._site.data_to_send())

    async def _to_site(self, frames: bytes) -> None:
        async with self._writing:
            with suppress(ConnectionError):  # `_from_site` still reads what the site last wrote.
                await self._write(frames)


def _sendable(code: int) -> int:
    """Some codes only say that there was none."""
    if code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000:
        return code
    return CloseCode.NORMAL_CLOSURE if code == CloseCode.NO_STATUS_RCVD else CloseCode.GOING_AWAY
