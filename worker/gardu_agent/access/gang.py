"""Lets a job's nodes reach each other's SSH servers. See docs/internals/access.md."""

import asyncio
import hmac
import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress

from gardu_agent.access import ssh
from gardu_agent.access.in_job import gang
from gardu_agent.access.in_job.gang import Gang, Member
from gardu_agent.context import AttemptContext
from gardu_agent.network import addresses
from gardu_agent.node import interface_of
from gardu_agent.runtimes.base import NetworkMode

_PRIVATE_PORT = 922  # Not 22, where a job may start an sshd of its own.
_KNOCK_SECONDS = 30
_MOST_CALLERS = 64  # At once, so that strangers cannot use up the agent's descriptors.
_RETRY_SECONDS = 1


def describe(context: AttemptContext, members: list[Member], variables: Mapping[str, str]) -> None:
    """Write what the job's `ssh` reads."""
    job, file = context.assignment, context.workspace.gang / gang.FILE_NAME
    file.touch(mode=0o600)
    file.write_text(json.dumps(Gang(job.ssh_key or "", job.node_rank, members, dict(variables))))
    if user := context.node.runtime.job_user:
        os.chown(file, *user)


def members_of(context: AttemptContext, network: NetworkMode) -> list[Member]:
    job = context.assignment
    names = [addresses.host_name(rank) for rank in range(job.nodes)]
    if network == NetworkMode.PRIVATE:
        return [
            Member(name, str(addresses.address_v4(rank)), _PRIVATE_PORT)
            for rank, name in enumerate(names)
        ]
    if job.nodes == 1:
        return [Member("localhost", "localhost", 0)]
    members, seen = [], set[str]()
    for name, peer in zip(names, job.ssh_peers, strict=False):
        # Only a pod resolves the names. Two nodes on one machine still need one each.
        is_named = context.node.runtime.is_single_use or peer.address in seen
        members.append(Member(name if is_named else peer.address, peer.address, peer.port or 0))
        seen.add(peer.address)
    return members


class Listener:
    """Holds the port, so that the job pays for a server only once one of its nodes has called."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._connector = ssh.Connector(context, gang.SOCKET_NAME)
        self._socket: socket.socket | None = None
        self.port: int | None = None

    def reserve(self, network: NetworkMode) -> None:
        """Before the node is ready, since the server tells the other nodes its port."""
        context = self._context
        if not context.assignment.ssh_key:
            return
        if network == NetworkMode.PRIVATE:  # Which does not exist yet.
            self.port = _PRIVATE_PORT
        else:
            self.port = context.reserve_port()
            self._socket = context.held_ports.enter_context(self._listen_on_node(self.port))
        context.workspace.ssh_port_file.write_text(str(self.port))

    async def serve(self) -> None:
        """While the command runs, also in an agent that has taken over."""
        port_file = self._context.workspace.ssh_port_file
        if not port_file.exists():
            return
        self.port = int(port_file.read_text())
        while True:
            with suppress(OSError):
                listener, self._socket = self._socket or await self._listen(self.port), None
                with listener:
                    await self._accept(listener)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _listen(self, port: int) -> socket.socket:
        if port != _PRIVATE_PORT:
            return self._listen_on_node(port)
        inside = self._context.network.namespace
        if inside is None:
            raise ConnectionError("the job's network is gone")
        listener = await asyncio.to_thread(inside.new_socket)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((str(addresses.address_v4(self._context.assignment.node_rank)), port))
            listener.listen()
        except OSError:
            listener.close()
            raise
        return listener

    def _listen_on_node(self, port: int) -> socket.socket:
        address = self._context.node.address
        if address and interface_of(address):
            return socket.create_server((address, port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        room, loop = asyncio.Semaphore(_MOST_CALLERS), asyncio.get_running_loop()
        callers: set[asyncio.Task[None]] = set()
        try:
            while await room.acquire():
                connection, _ = await loop.sock_accept(listener)
                callers.add(task := asyncio.create_task(self._hand_over(connection)))
                task.add_done_callback(callers.discard)
                task.add_done_callback(lambda _: room.release())
        finally:
            for task in callers:
                task.cancel()

    async def _hand_over(self, connection: socket.socket) -> None:
        """The server gets the connection itself, which therefore outlives this agent."""
        job, loop, heard = self._context.assignment, asyncio.get_running_loop(), b""
        with connection, suppress(OSError):
            async with asyncio.timeout(_KNOCK_SECONDS):
                while missing_bytes := gang.KNOCK_BYTES - len(heard):
                    piece = await loop.sock_recv(connection, missing_bytes)
                    if not piece:
                        return
                    heard += piece
            if job.ssh_key and hmac.compare_digest(heard, gang.knock(job.ssh_key, job.node_rank)):
                with await self._connector.connect() as server:
                    socket.send_fds(server, [b"\0"], [connection.fileno()])
