"""JupyterLab. The agent leaves spare connections at the server, and a browser takes them up."""

import asyncio
import hmac
import os
from collections.abc import Callable
from contextlib import suppress

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from gardu.protocol.agent import Failure
from gardu.protocol.splicing import TOKEN_HEADER, splice
from gardu_agent.context import AttemptContext
from gardu_agent.storage.workspace import Workspace
from gardu_agent.workloads.base import Program, Workload

_SPARES = 6  # As many as a browser opens at once.
_PAUSE_SECONDS = 0.5


class Notebook(Workload):
    may_idle = True
    survives_limits = True  # Jupyter starts a kernel again, and the other kernels keep their work.

    @classmethod
    def of(cls, context: AttemptContext) -> Workload | None:
        return cls(context) if context.assignment.is_notebook else None

    async def prepare(self) -> Program:
        return Program(self._context.assignment.command, secrets={"JUPYTER_TOKEN": self._token()})

    async def run_beside(self, fail: Callable[[Failure], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_SPARES):
                tasks.create_task(self._keep_one_waiting(tasks))

    def _token(self) -> str:
        """Derived, so that an agent which takes the attempt over knows it too."""
        key, attempt_id = self._context.node.server.api_key, self._context.assignment.attempt_id
        return hmac.digest(key.encode(), attempt_id.encode(), "sha256").hex()

    async def _keep_one_waiting(self, tasks: asyncio.TaskGroup) -> None:
        server, job = self._context.node.server, self._context.assignment
        url = f"{server.websocket_url}/v1/agent/attempts/{job.attempt_id}/notebook"
        headers = {"Authorization": f"Bearer {server.api_key}", TOKEN_HEADER: self._token()}
        while True:
            try:
                _, writer = await _open(self._context.workspace)
                writer.close()  # Nobody is let in before Jupyter listens.
                socket = await connect(url, additional_headers=headers, compression=None)
                try:
                    await socket.recv()
                except BaseException:
                    socket.transport.abort()
                    raise
                tasks.create_task(_carry(socket, self._context.workspace))
            except (OSError, WebSocketException):
                await asyncio.sleep(_PAUSE_SECONDS)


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
