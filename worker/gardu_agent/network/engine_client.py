"""Finds a replica's engine, and makes sure that what answers is the job's own."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import aiohttp
import psutil

from gardu_agent.network import enter_namespace
from gardu_agent.runtimes.base import Runtime
from gardu_agent.storage.workspace import Workspace

_KEEP_ALIVE_SECONDS = 2  # Less than engines wait, so that none closes a connection as it is used.
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)


class EngineClient:
    def __init__(
        self,
        workspace: Workspace,
        runtime: Runtime,
        processes: Callable[[], list[psutil.Process]],
        *,
        spans_nodes: bool,
    ) -> None:
        self._workspace, self._processes = workspace, processes
        has_port = workspace.port_file.exists()
        self._port = int(workspace.port_file.read_text()) if has_port else None
        self._has_own_network = runtime.has_own_network(spans_nodes, is_private=True)
        self._has_neighbours = not (self._has_own_network or runtime.is_single_use)
        self._exits = AsyncExitStack()
        self._http: aiohttp.ClientSession | None = None

    async def is_healthy(self, path: str) -> bool:
        with suppress(OSError, aiohttp.ClientError, psutil.Error):
            if self._port and self._has_neighbours and not await asyncio.to_thread(self._listens):
                return False
            self._http = self._http or await self._open()
            async with self._http.get(
                path, timeout=_HEALTH_TIMEOUT, allow_redirects=False
            ) as reply:
                return reply.status == 200
        return False

    async def post(self, route: str, body: bytes) -> aiohttp.ClientResponse:
        if self._http is None:
            raise ConnectionError("the engine has not been found yet")
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        return await self._http.post(route, data=body, headers=headers, allow_redirects=False)

    async def close(self) -> None:
        await self._exits.aclose()

    def _listens(self) -> bool:
        """On a shared network, the port could be another tenant's or the node's own."""
        for process in self._processes():
            with suppress(psutil.Error):
                for found in process.net_connections("tcp"):
                    is_local = found.laddr.ip in ("127.0.0.1", "0.0.0.0", "::")
                    if found.status == "LISTEN" and found.laddr.port == self._port and is_local:
                        return True
        return False

    async def _open(self) -> aiohttp.ClientSession:
        host, make_socket = "127.0.0.1", None
        connector: aiohttp.BaseConnector
        if self._port is None:
            path = self._pinned_socket()
            connector = aiohttp.UnixConnector(path, limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        else:
            if self._has_own_network:
                host, make_socket = await asyncio.to_thread(self._enter_network)
            connector = aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, socket_factory=make_socket
            )
        session = aiohttp.ClientSession(
            f"http://{host}:{self._port or 80}",
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        return await self._exits.enter_async_context(session)

    def _pinned_socket(self) -> str:
        pin = self._workspace.pin_socket()
        self._exits.callback(os.close, pin)
        return f"/proc/self/fd/{pin}"

    def _enter_network(self) -> tuple[str, Callable[[object], socket.socket] | None]:
        if not (processes := self._processes()):
            raise ConnectionError("the command has not started")
        pid = processes[0].ppid()  # The container's first process, which lasts as long as it does.
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-I", "-S", enter_namespace.__file__, str(pid)]
            child = subprocess.Popen(argv, stdin=theirs.fileno(), stderr=subprocess.DEVNULL)

        def make_socket(address: object) -> socket.socket:
            ours.send(b".")
            _, made, *_ = socket.recv_fds(ours, 1, 1)
            if not made:
                raise ConnectionError("the job's network cannot be entered")
            os.set_inheritable(made[0], False)
            return socket.socket(fileno=made[0])

        def leave() -> None:
            ours.close()
            child.wait()

        try:
            make_socket(None).close()
        except OSError:  # Root's engine made the network, and the agent is not root.
            leave()
            return address_of(pid), None
        self._exits.callback(leave)
        return "127.0.0.1", make_socket


def address_of(pid: int) -> str:
    routes = Path(f"/proc/{pid}/net/fib_trie").read_text()
    if found := re.search(r"-- (?!127\.)([0-9.]+)\s+/32 host LOCAL", routes):
        return found[1]
    raise ConnectionError("the job's network has no address")
