"""Carries one TCP connection over one WebSocket, for a notebook's client and for its agent.

The server's first message is text: to the client, JupyterLab's token; to the agent, that a
client has connected.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

TOKEN_HEADER = "Gardu-Notebook-Token"
_PIECE_BYTES = 2**16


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


async def splice(
    socket: ClientConnection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def outward() -> None:
        while data := await reader.read(_PIECE_BYTES):
            await socket.send(data)

    async def inward() -> None:
        while True:
            writer.write(await socket.recv(decode=False))
            await writer.drain()

    try:
        with suppress(OSError, WebSocketException):
            await until_first_ends(outward(), inward())
    finally:
        writer.close()
        await socket.close()
