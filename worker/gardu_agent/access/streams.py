"""Leads each stream to what it asks for inside the attempt."""

import asyncio
from contextlib import suppress

from pydantic import BaseModel

from gardu.protocol.access import REPLICA, SSH, STACKS, USAGE, port_of
from gardu.protocol.splicing import carry
from gardu.protocol.streams import Refused, Stream
from gardu_agent.access import ssh, stacks
from gardu_agent.access.links import Links
from gardu_agent.access.usage import UsageReader
from gardu_agent.context import AttemptContext
from gardu_agent.workloads.base import Workload

_LAST_BYTES_SECONDS = 2
# With those that the API has forgotten. It bounds the agent's memory, as `max_in_flight` does.
_MOST_STREAMS = 256


class Streams:
    def __init__(self, context: AttemptContext, workload: Workload, usage: UsageReader) -> None:
        self._context, self._workload, self._usage = context, workload, usage
        self._reading_stacks = asyncio.Lock()  # py-spy runs outside the job's limits.
        self._ssh = ssh.Connector(context)
        self._handling: set[asyncio.Task[None]] = set()

    async def serve(self, has_exited: asyncio.Event) -> None:
        """Until the job's processes are gone, and what they last wrote has been sent."""
        links = Links(self._context.node.server, self._context.assignment.attempt_id, self._handle)
        keeping = asyncio.create_task(links.keep())
        exiting = asyncio.create_task(has_exited.wait())
        try:
            await asyncio.wait([keeping, exiting], return_when=asyncio.FIRST_COMPLETED)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_BYTES_SECONDS):
                    if self._handling:
                        await asyncio.wait(self._handling)
                    await links.flush()
        finally:
            exiting.cancel()
            keeping.cancel()
            with suppress(asyncio.CancelledError):
                await keeping

    async def _handle(self, stream: Stream) -> None:
        if len(self._handling) >= _MOST_STREAMS and not self._workload.is_service:
            raise Refused("the job has left too many connections unread")
        handling = asyncio.create_task(self._lead(stream))
        if stream.target != REPLICA:  # That one ends only with the link.
            self._handling.add(handling)
            handling.add_done_callback(self._handling.discard)
        await handling

    async def _lead(self, stream: Stream) -> None:
        channel_to = self._workload.channel_to
        if port := port_of(stream.target):
            await carry(stream, channel_to(await self._context.ports.connect(port)))
        elif stream.target == SSH:
            await carry(stream, channel_to(await self._ssh.connect()))
        elif stream.target == STACKS:
            await self._send_stacks(stream)
        elif stream.target == USAGE:
            await _answer(stream, await self._usage.read())
        else:
            await self._workload.serve_stream(stream)

    async def _send_stacks(self, stream: Stream) -> None:
        context = self._context
        async with self._reading_stacks:
            if stream.broken.is_set():  # Whoever asked has given up.
                return
            processes = await asyncio.to_thread(context.supervisor.processes)
            found = await stacks.of_job(processes, context.node.runtime.job_user)
        await _answer(stream, found)


async def _answer(stream: Stream, answer: BaseModel) -> None:
    stream.accept()
    await stream.write(answer.model_dump_json().encode())
    stream.write_eof()
