"""Joins two byte streams, so that each one's bytes and end reach the other."""

import asyncio
import socket
import struct
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

PIECE_BYTES = 256 * 1024
_LAST_BYTES_SECONDS = 30  # For one side to take what the other wrote before it broke.


async def until_first_ends(*works: Coroutine[Any, Any, object]) -> None:
    """Then the others are cancelled, and its error, if it had one, is raised."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Channel(Protocol):
    """Like a TCP connection. `read` and `write` raise `OSError` once it has broken."""

    broken: asyncio.Event

    async def read(self) -> bytes:
        """Empty once the other side has nothing more to send."""

    async def write(self, data: bytes) -> None:
        """Waits while the other side is behind."""

    def write_eof(self) -> None: ...

    def close(self) -> None:
        """Without `write_eof` first, the other side gets an error and not an end."""


class Offer(Channel, Protocol):
    """A channel that the other side has opened, and that waits for an answer."""

    def accept(self, detail: str = "") -> None: ...


class SocketChannel:
    def __init__(self, connected: socket.socket) -> None:
        self.broken = asyncio.Event()
        self._socket, self._loop = connected, asyncio.get_running_loop()
        self._has_sent_eof = False
        connected.setblocking(False)
        if connected.family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError):  # It may be gone already.
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def read(self) -> bytes:
        return await self._loop.sock_recv(self._socket, PIECE_BYTES)

    async def write(self, data: bytes) -> None:
        try:
            await self._loop.sock_sendall(self._socket, data)
        except OSError:
            self.broken.set()
            raise

    def write_eof(self) -> None:
        self._has_sent_eof = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if not self._has_sent_eof:  # A reset, or a cut transfer would pass for a whole one.
            with suppress(OSError):
                self._socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
        self._socket.close()


async def carry(stream: Offer, connected: Channel, detail: str = "") -> None:
    """Accepts a stream, and joins it to what it asked for."""
    stream.accept(detail)
    await splice(stream, connected)


async def splice(one: Channel, other: Channel) -> None:
    """Until both have ended, or one has broken and its last bytes are passed on. Closes both."""
    open_directions = 2

    async def copy(source: Channel, sink: Channel) -> None:
        nonlocal open_directions
        while data := await source.read():
            try:
                await sink.write(data)
            except OSError:  # What the sink has sent may still be on its way.
                break
        else:
            sink.write_eof()
        open_directions -= 1
        if open_directions:
            await source.broken.wait()

    async def give_up_on(channel: Channel) -> None:
        await channel.broken.wait()
        await asyncio.sleep(_LAST_BYTES_SECONDS)

    try:
        with suppress(OSError):
            copies = copy(one, other), copy(other, one)
            await until_first_ends(*copies, give_up_on(one), give_up_on(other))
    finally:
        one.close()
        other.close()
