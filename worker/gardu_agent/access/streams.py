"""Leads each stream to what it asks for inside the attempt."""

import asyncio
import socket
from contextlib import suppress

from gardu.protocol.access import SSH, port_of
from gardu.protocol.splicing import SocketChannel, splice
from gardu.protocol.streams import Stream
from gardu_agent.access import ssh
from gardu_agent.access.links import Links
from gardu_agent.context import AttemptContext
from gardu_agent.workloads.base import Workload

_LAST_BYTES_SECONDS = 2


class Streams:
    def __init__(self, context: AttemptContext, workload: Workload) -> None:
        self._context, self._workload = context, workload
        self._ssh = ssh.Connector(context)
        self._splices: set[asyncio.Task[object]] = set()

    async def serve(self, has_exited: asyncio.Event) -> None:
        """Until the job's processes are gone, and what they last wrote has been sent."""
        links = Links(self._context.node.server, self._context.assignment.attempt_id, self._handle)
        keeping = asyncio.create_task(links.keep())
        exiting = asyncio.create_task(has_exited.wait())
        try:
            await asyncio.wait([keeping, exiting], return_when=asyncio.FIRST_COMPLETED)
            if self._splices:
                await asyncio.wait(self._splices, timeout=_LAST_BYTES_SECONDS)
        finally:
            exiting.cancel()
            keeping.cancel()
            with suppress(asyncio.CancelledError):
                await keeping

    async def _handle(self, stream: Stream) -> None:
        if port := port_of(stream.target):
            await self._carry(stream, await self._context.ports.connect(port))
        elif stream.target == SSH:
            await self._carry(stream, await self._ssh.connect())
        else:
            await self._workload.serve_stream(stream)

    async def _carry(self, stream: Stream, connected: socket.socket) -> None:
        stream.accept()
        splicing = asyncio.create_task(splice(stream, SocketChannel(connected)))
        self._splices.add(splicing)
        splicing.add_done_callback(self._splices.discard)
        await splicing
