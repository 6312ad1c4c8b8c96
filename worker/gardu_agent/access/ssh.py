"""Connects to the job's SSH server, and starts it when somebody first needs it."""

import asyncio
import shlex
import socket
import time
from contextlib import suppress

from gardu_agent.context import AttemptContext
from gardu_agent.runtimes.agent_python import PRELOAD_ASIDE
from gardu_agent.storage.workspace import Workspace

SERVER_MODULE = "gardu_agent.access.in_job.server"
_SOCKET_NAME = ".gardu-ssh"  # In TMPDIR.
_START_SECONDS = 60  # The job may be using all of its processors.
_POLL_SECONDS = 0.02


def typed_at_ns(workspace: Workspace) -> int:
    """The server touches its socket at each key. From outside, a key looks like a heartbeat."""
    try:
        return (workspace.tmp / _SOCKET_NAME).lstat().st_mtime_ns
    except OSError:
        return 0


class Connector:
    def __init__(self, context: AttemptContext, socket_name: str = _SOCKET_NAME) -> None:
        self._context, self._socket_name = context, socket_name
        self._turn = asyncio.Lock()

    async def connect(self) -> socket.socket:
        ports, supervisor = self._context.ports, self._context.supervisor
        async with self._turn:
            with suppress(OSError):
                return await ports.connect_socket(self._socket_name)
            supervisor.run_beside(f"{PRELOAD_ASIDE}; exec {shlex.join(self._server_argv())}")
            deadline = time.monotonic() + _START_SECONDS
            while time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
                with suppress(OSError):
                    return await ports.connect_socket(self._socket_name)
                if self._context.stopping.is_set() or not supervisor.is_attached:
                    raise ConnectionError("the job is ending")
        raise ConnectionError(
            f"no session could start in the job within {_START_SECONDS} s; its log may say why"
        )

    def _server_argv(self) -> list[str]:
        context, workspace = self._context, self._context.workspace
        job, node = context.assignment, context.node
        seen_by_job = [
            context.mount_of(workspace.tmp, "/tmp").target / _SOCKET_NAME,
            context.mount_of(workspace.env_file, "env").target,
            context.mount_of(workspace.home_of_sessions, "home").target,
            context.mount_of(workspace.gang, "gang").target,
        ]
        python = node.runtime.module_argv(SERVER_MODULE, job, node.gpus_of(job))
        return [*python, *map(str, seen_by_job)]
