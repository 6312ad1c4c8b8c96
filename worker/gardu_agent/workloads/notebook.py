"""Leaves spare connections at the server, each of which can become one to a notebook."""

import asyncio
import hmac
import os
from contextlib import suppress

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from gardu.protocol.agent import Assignment
from gardu.protocol.splicing import TOKEN_HEADER, splice
from gardu_agent.node import Node
from gardu_agent.storage.workspace import Workspace

_SPARES = 6  # As many as a browser opens at once.
_PAUSE_SECONDS = 0.5


def token_of(node: Node, job: Assignment) -> str:
    """Derived, so that an agent which takes the attempt over knows it too."""
    return hmac.digest(node.server.api_key.encode(), job.attempt_id.encode(), "sha256").hex()


async def serve(node: Node, job: Assignment, workspace: Workspace) -> None:
    """Until it is cancelled."""
    url = f"{node.server.websocket_url}/v1/agent/attempts/{job.attempt_id}/notebook"
    headers = {"Authorization": f"Bearer {node.server.api_key}", TOKEN_HEADER: token_of(node, job)}

    async def keep_one_waiting() -> None:
        while True:
            try:
                (await _open(workspace))[1].close()  # Nobody is let in before Jupyter listens.
                socket = await connect(url, additional_headers=headers, compression=None)
                try:
                    await socket.recv()
                except BaseException:
                    socket.transport.abort()
                    raise
                tasks.create_task(_carry(socket, workspace))
            except (OSError, WebSocketException):
                await asyncio.sleep(_PAUSE_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(_SPARES):
            tasks.create_task(keep_one_waiting())


async def _carry(socket: ClientConnection, workspace: Workspace) -> None:
    with suppress(OSError):
        async with socket:
            await splice(socket, *await _open(workspace))


async def _open(workspace: Workspace) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    pin = workspace.pin_socket()
    try:
        return await asyncio.open_unix_connection(f"/proc/self/fd/{pin}")
    finally:
        os.close(pin)
