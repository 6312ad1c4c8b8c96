"""Finds a replica's engine, and makes sure that what answers is the job's own."""

import asyncio
import os
import re
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from pathlib import Path

import aiohttp
import psutil

from gardu_agent.network.namespace import Namespace, is_the_agents
from gardu_agent.storage.workspace import Workspace

_KEEP_ALIVE_SECONDS = 2  # Less than engines wait, so that none closes a connection as it is used.
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)


class EngineClient:
    def __init__(
        self, workspace: Workspace, processes: Callable[[], list[psutil.Process]], *, is_alone: bool
    ) -> None:
        """`is_alone`: nothing else listens on the agent's network, as in a pod."""
        self._workspace, self._processes = workspace, processes
        has_port = workspace.port_file.exists()
        self._port = int(workspace.port_file.read_text()) if has_port else None
        self._is_alone = is_alone
        self._has_own_network = False
        self._exits = AsyncExitStack()
        self._http: aiohttp.ClientSession | None = None

    async def is_healthy(self, path: str) -> bool:
        with suppress(OSError, aiohttp.ClientError, psutil.Error):
            self._http = self._http or await self._open()
            has_neighbours = not (self._has_own_network or self._is_alone)
            if self._port and has_neighbours and not await asyncio.to_thread(self._listens):
                return False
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
            if not self._is_alone and (pid := await asyncio.to_thread(self._in_own_network)):
                host, make_socket = await asyncio.to_thread(self._enter_network, pid)
                self._has_own_network = True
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

    def _in_own_network(self) -> int | None:
        """The command's first process, unless it shares the agent's network."""
        if not (processes := self._processes()):
            raise ConnectionError("the command has not started")
        pid = processes[0].ppid()
        return None if is_the_agents(pid) else pid

    def _enter_network(self, pid: int) -> tuple[str, Callable[[object], socket.socket] | None]:
        try:
            with ExitStack() as exits:
                inside = exits.enter_context(closing(Namespace(pid)))
                inside.new_socket().close()
                self._exits.push(exits.pop_all())
        except OSError:  # Root's engine made the network, and the agent is not root.
            return address_of(pid), None
        return "127.0.0.1", lambda _: inside.new_socket()


def address_of(pid: int) -> str:
    routes = Path(f"/proc/{pid}/net/fib_trie").read_text()
    if found := re.search(r"-- (?!127\.)([0-9.]+)\s+/32 host LOCAL", routes):
        return found[1]
    raise ConnectionError("the job's network has no address")
