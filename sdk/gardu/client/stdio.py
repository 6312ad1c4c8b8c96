"""This process's standard streams, for coroutines.

They are read and written in threads. Making them non-blocking would change them for the shell too.
"""

import asyncio
import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from gardu.protocol.splicing import PIECE_BYTES

STDIN, STDOUT, STDERR = 0, 1, 2
_Result = TypeVar("_Result")


async def read() -> bytes:
    def read_some() -> bytes:
        while True:
            try:
                return os.read(STDIN, PIECE_BYTES)
            except BlockingIOError:  # Another program has left it non-blocking.
                select.select([STDIN], [], [])

    with suppress(OSError):  # It is closed, or its terminal has gone.
        return await _in_thread(read_some)
    return b""


async def write(descriptor: int, data: bytes) -> None:
    def write_all() -> None:
        unwritten = memoryview(data)
        while unwritten:
            try:
                unwritten = unwritten[os.write(descriptor, unwritten) :]
            except BlockingIOError:
                select.select([], [descriptor], [])

    await _in_thread(write_all)


class StdioChannel:
    """For a `ProxyCommand`."""

    def __init__(self) -> None:
        self.broken = asyncio.Event()

    async def read(self) -> bytes:
        if data := await read():
            return data
        raise ConnectionResetError  # `ssh` closes its side only when it leaves.

    async def write(self, data: bytes) -> None:
        await write(STDOUT, data)

    def write_eof(self) -> None:
        os.close(STDOUT)

    def close(self) -> None:
        pass


async def _in_thread(work: Callable[[], _Result]) -> _Result:
    """Not in a pool, whose threads would keep the process waiting for input that never comes."""
    future = Future[_Result]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except OSError as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
