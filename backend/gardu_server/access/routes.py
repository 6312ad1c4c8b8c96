"""The two WebSockets that carry streams into a job. They are no part of the public API."""

import asyncio
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from gardu.messages import Message
from gardu.protocol.access import CONNECTED_HEADER, PROCESS_HEADER
from gardu.protocol.splicing import until_first_ends
from gardu.protocol.streams import Link
from gardu_server.access import service
from gardu_server.access.links import Links
from gardu_server.access.visit import MOST_STREAMS, Visit, await_agent
from gardu_server.core.errors import Conflict
from gardu_server.http.bearer import BearerToken
from gardu_server.http.routing import CurrentPlatform

router = APIRouter(include_in_schema=False)

_LAST_BYTES_SECONDS = 30  # For a client to read what a job wrote as it ended.
# Starlette raises RuntimeError for a socket that has closed, and KeyError for a text message.
_ENDED = WebSocketDisconnect, ConnectionError, RuntimeError, KeyError


@router.websocket("/v1/agent/attempts/{attempt_id}/streams")
async def link_node(
    attempt_id: str, socket: WebSocket, platform: CurrentPlatform, credential: BearerToken
) -> None:
    links: Links = socket.app.state.links
    node, endpoint_id = await platform.read_async(service.admit_agent, credential, attempt_id)
    if links.process_id in socket.headers.get(CONNECTED_HEADER, "").split():
        raise Conflict(Message("access.already_linked"))
    await socket.accept(headers=[(PROCESS_HEADER.encode(), links.process_id.encode())])
    with suppress(*_ENDED):
        await links.hold(node, Link(socket.send_bytes, socket.receive_bytes), endpoint_id)


@router.websocket("/v1/jobs/{job_id}/streams")
async def enter_job(
    job_id: str, socket: WebSocket, platform: CurrentPlatform, secret: BearerToken, node: int = 0
) -> None:
    admit = partial(platform.read_async, service.admit, secret, job_id, node)
    admitted, agent = await await_agent(platform, socket.app.state.links, admit)
    visit = Visit(platform, secret, admitted, agent)
    client = Link(socket.send_bytes, socket.receive_bytes, visit.carry, 2 * MOST_STREAMS)

    async def until_agent_leaves() -> None:
        await agent.closed.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_BYTES_SECONDS):
                while not client.is_idle:
                    await asyncio.sleep(0.05)

    with visit.counted(), suppress(*_ENDED):
        await socket.accept()
        await until_first_ends(client.run(), visit.until_revoked(), until_agent_leaves())
