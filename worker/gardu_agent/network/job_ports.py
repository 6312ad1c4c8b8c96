"""Connects to what a job listens on, and makes sure that what answers is the job's own."""

import asyncio
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from gardu_agent.network.namespace import Namespace, is_the_agents
from gardu_agent.storage.workspace import Workspace
from gardu_agent.supervisor.client import SupervisorClient

_LOOPBACKS = ("127.0.0.1", "::1")
_SEARCH_KEPT_SECONDS = 1
_CONNECT_SECONDS = 10


class JobPorts:
    def __init__(self, workspace: Workspace, supervisor: SupervisorClient, *, is_alone: bool):
        """`is_alone`: nothing else listens on the agent's network, as in a pod."""
        self._workspace, self._supervisor, self._is_alone = workspace, supervisor, is_alone
        self._namespace: Namespace | None = None
        self._hosts_by_port: dict[int, str] = {}
        self._searched_at = 0.0
        self._lock = threading.Lock()

    async def connect(self, port: int) -> socket.socket:
        with suppress(OSError, psutil.Error):
            new_socket, hosts = await asyncio.to_thread(self._way_to, port)
            for host in hosts:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                with suppress(ConnectionRefusedError):
                    made = await asyncio.to_thread(new_socket, family)
                    return await _connected(made, (host, port))
        raise ConnectionRefusedError(f"nothing in the job listens on port {port}")

    async def connect_socket(self, name: str) -> socket.socket:
        """To one in the job's TMPDIR."""
        pin = self._workspace.pin_socket(name)
        try:
            return await _connected(socket.socket(socket.AF_UNIX), f"/proc/self/fd/{pin}")
        finally:
            os.close(pin)

    def close(self) -> None:
        if self._namespace:
            self._namespace.close()

    def _way_to(self, port: int) -> tuple[Callable[[int], socket.socket], list[str]]:
        root = self._supervisor.root()
        if root is None:
            raise ConnectionError("the command is not running")
        if self._is_alone:
            return socket.socket, list(_LOOPBACKS)
        if is_the_agents(root.pid):
            return socket.socket, self._own_hosts(port)
        try:
            return self._enter(root.pid).new_socket, list(_LOOPBACKS)
        except OSError:
            if os.geteuid() == 0:
                raise
            return socket.socket, [address_of(root.pid)]  # Root's engine has made the network.

    def _own_hosts(self, port: int) -> list[str]:
        """On a shared network, the port could be another tenant's or the node's own."""
        with self._lock:  # One search serves a burst of connections.
            is_old = time.monotonic() > self._searched_at + _SEARCH_KEPT_SECONDS
            if is_old or port not in self._hosts_by_port:
                self._hosts_by_port = _listening(self._supervisor.processes())
                self._searched_at = time.monotonic()
            return [self._hosts_by_port[port]] if port in self._hosts_by_port else []

    def _enter(self, pid: int) -> Namespace:
        with self._lock, ExitStack() as on_failure:
            if self._namespace is None:
                inside = on_failure.enter_context(closing(Namespace(pid)))
                inside.new_socket().close()
                self._namespace = inside
                on_failure.pop_all()
            return self._namespace


def _listening(processes: list[psutil.Process]) -> dict[int, str]:
    """Each port that they listen on, and the loopback address that leads to it."""
    has_ipv6 = any(own.address == "::1" for own in psutil.net_if_addrs().get("lo", ()))
    reached_at = {host: host for host in _LOOPBACKS} | {"0.0.0.0": "127.0.0.1"}
    reached_at["::"] = "::1" if has_ipv6 else "127.0.0.1"
    hosts = {}
    for process in processes:
        with suppress(psutil.Error):
            for found in process.net_connections("tcp"):
                if found.status == "LISTEN" and found.laddr.ip in reached_at:
                    hosts[found.laddr.port] = reached_at[found.laddr.ip]
    return hosts


async def _connected(made: socket.socket, address: str | tuple[str, int]) -> socket.socket:
    try:
        made.setblocking(False)
        async with asyncio.timeout(_CONNECT_SECONDS):
            await _connect(made, address)
    except BaseException:
        made.close()
        raise
    return made


async def _connect(made: socket.socket, address: str | tuple[str, int]) -> None:
    if isinstance(address, tuple):
        return await asyncio.get_running_loop().sock_connect(made, address)
    while True:  # A Unix socket whose backlog is full does not queue, and asyncio thinks it does.
        with suppress(BlockingIOError):
            return made.connect(address)
        await asyncio.sleep(0.01)


def address_of(pid: int) -> str:
    routes = Path(f"/proc/{pid}/net/fib_trie").read_text()
    if found := re.search(r"-- (?!127\.)([0-9.]+)\s+/32 host LOCAL", routes):
        return found[1]
    raise ConnectionError("the job's network has no address")
