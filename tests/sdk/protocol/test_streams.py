import asyncio
import random
import socket
from contextlib import asynccontextmanager, suppress

import pytest

from gardu.protocol import splicing
from gardu.protocol.splicing import SocketChannel, splice
from gardu.protocol.streams import WINDOW_BYTES, Link, Refused


@asynccontextmanager
async def linked(handler, **options):
    there, back = asyncio.Queue(), asyncio.Queue()
    opener, other = Link(there.put, back.get), Link(back.put, there.get, handler, **options)
    tasks = [asyncio.create_task(link.run()) for link in (opener, other)]
    yield opener, other
    for link, task in zip((opener, other), tasks, strict=True):
        link.close()
        await task


async def read_all(channel):
    pieces = []
    while data := await channel.read():
        pieces.append(data)
    return b"".join(pieces)


async def settle():
    for _ in range(1000):
        await asyncio.sleep(0)


async def reverse(stream):
    """It answers only after the end of what it is sent."""
    stream.accept()
    if stream.target == "/stall":
        await stream.broken.wait()
    await stream.write((await read_all(stream))[::-1])
    stream.write_eof()


def test_a_stalled_stream_holds_up_its_own_writer_and_no_other():
    async def scenario():
        async with linked(reverse) as (opener, other):
            stalled, written = opener.open("/stall"), []

            async def flood():
                while True:
                    await stalled.write(bytes(1024))
                    written.append(1024)

            flooding = asyncio.create_task(flood())
            data = random.Random(1).randbytes(3 * WINDOW_BYTES + 1)
            (busy := opener.open("/busy")), await busy.write(data), busy.write_eof()
            assert await read_all(busy) == data[::-1]
            assert (sum(written), flooding.done()) == (WINDOW_BYTES, False)
            busy.close(), stalled.close()
            with pytest.raises(ConnectionResetError):
                await flooding
            await settle()
            assert (opener.streams, other.streams) == ({}, {})

    asyncio.run(scenario())


def test_a_refusal_says_why_and_a_cut_is_no_end():
    async def handler(stream):
        if stream.target == "/tutup ñ":
            raise Refused("tidak ada\r\n– sorry")
        stream.accept()
        await stream.write(b"half")

    async def scenario():
        async with linked(handler) as (opener, _):
            with pytest.raises(Refused, match="tidak ada\r\n– sorry"):
                await opener.open("/tutup ñ").accepted()
            cut = opener.open("/cut")
            await cut.broken.wait()
            assert await cut.read() == b"half"
            with pytest.raises(ConnectionResetError):
                await cut.read()

    asyncio.run(scenario())


def test_a_spliced_socket_keeps_its_half_close_and_ends_with_the_link():
    async def scenario():
        async with linked(reverse) as (opener, _):
            ours, theirs = map(SocketChannel, socket.socketpair())
            idle, its_peer = map(SocketChannel, socket.socketpair())
            joined = asyncio.create_task(splice(theirs, opener.open("/")))
            await ours.write(b"abc" * 10**6)
            ours.write_eof()
            assert await read_all(ours) == b"cba" * 10**6
            await joined
            joined = asyncio.create_task(splice(its_peer, opener.open("/stall")))
        await joined
        assert await idle.read() == b""
        ours.close(), idle.close()

    asyncio.run(scenario())


@pytest.mark.parametrize("seed", range(5))
def test_nonsense_ends_only_the_link(seed):
    async def scenario():
        there, back = asyncio.Queue(), asyncio.Queue()
        opener = Link(there.put, back.get)
        running = asyncio.create_task(opener.run())
        stream = opener.open("/")
        back.put_nowait(b"\0\0\x20" + bytes([seed]) + random.Random(seed).randbytes(2**25 // 64))
        with suppress(ConnectionError):
            await running
        with pytest.raises(ConnectionResetError):
            await stream.read()

    asyncio.run(scenario())


def test_a_cut_stream_resets_its_socket_even_if_nobody_reads_that(monkeypatch):
    monkeypatch.setattr(splicing, "_LAST_BYTES_SECONDS", 0)

    async def flood_and_break(stream):
        stream.accept()
        await stream.write(bytes(WINDOW_BYTES))

    async def scenario(accepted):
        async with linked(flood_and_break) as (opener, _):
            await splice(SocketChannel(accepted), opener.open("/"))

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with socket.create_connection(server.getsockname()) as ours, ours.makefile("rb") as file:
            asyncio.run(scenario(server.accept()[0]))
            with pytest.raises(ConnectionResetError):
                file.read()
