"""Joins a connection of `gardu notebook` to one that the job's agent has left waiting here.

No page of a notebook is ever served from this origin. The routes are no part of the public API.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from sqlalchemy.exc import OperationalError

from gardu.messages import Message
from gardu.protocol.splicing import TOKEN_HEADER, until_first_ends
from gardu_server.core.errors import Conflict, Forbidden, Refusal, Unavailable
from gardu_server.core.platform import Tx
from gardu_server.fleet import joining
from gardu_server.http.bearer import BearerToken
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity import keys
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import attempts
from gardu_server.jobs import service as jobs

router = APIRouter(include_in_schema=False)

_RECHECK_SECONDS = 5


@dataclass(eq=False)
class _Tunnel:
    """An agent's connection, which waits to be joined to a client's."""

    socket: WebSocket
    client: WebSocket | None = None
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


# By attempt. The client dials again until it meets an API that has one.
_idle_tunnels: dict[str, list[_Tunnel]] = defaultdict(list)


def _require_active(tx: Tx, credential: str, attempt_id: str) -> None:
    attempts.require_active(tx, joining.authenticate(tx, credential), attempt_id)


def _owners_attempt_id(tx: Tx, secret: str, job_id: str) -> str:
    caller = keys.authenticate(tx, secret)
    caller.require(Permission.RUN_JOBS)
    job = jobs.find(tx, caller, job_id.replace("\0", ""))
    if not job.workload.is_interactive:
        raise Conflict(Message("access.not_a_notebook"))
    if job.member_id != caller.member_id:
        raise Forbidden(Message("access.not_the_owner"))
    if job.finished_at:
        raise Conflict(Message("access.notebook_ended"))
    return attempts.current(tx, job).id if job.attempt_count else ""


@router.websocket("/v1/agent/attempts/{attempt_id}/notebook")
async def offer_tunnel(
    attempt_id: str, socket: WebSocket, platform: CurrentPlatform, token: BearerToken
) -> None:
    await platform.read_async(_require_active, token, attempt_id)
    await socket.accept()
    tunnel = _Tunnel(socket)
    _idle_tunnels[attempt_id].append(tunnel)
    try:
        # Starlette raises RuntimeError for a socket that its other half has seen close.
        with suppress(WebSocketDisconnect, RuntimeError, KeyError):
            await until_first_ends(_copy_to_client(tunnel), tunnel.has_ended.wait())
    finally:
        tunnel.has_ended.set()
        if tunnel in _idle_tunnels[attempt_id]:
            _idle_tunnels[attempt_id].remove(tunnel)
        if not _idle_tunnels[attempt_id]:
            del _idle_tunnels[attempt_id]


async def _copy_to_client(tunnel: _Tunnel) -> None:
    while (data := await tunnel.socket.receive_bytes()) and tunnel.client:
        await tunnel.client.send_bytes(data)


@router.websocket("/v1/jobs/{job_id}/notebook")
async def open_notebook(
    job_id: str, socket: WebSocket, platform: CurrentPlatform, token: BearerToken
) -> None:
    waiting = _idle_tunnels.get(await platform.read_async(_owners_attempt_id, token, job_id))
    if not waiting:
        raise Unavailable(Message("access.notebook_not_ready"))
    tunnel = waiting.pop(0)

    async def copy_to_agent() -> None:
        await socket.accept()
        await socket.send_text(tunnel.socket.headers.get(TOKEN_HEADER, ""))
        tunnel.client = socket
        await tunnel.socket.send_text("")
        while True:
            await tunnel.socket.send_bytes(await socket.receive_bytes())

    async def keep_checking() -> None:
        """A revoked key loses even the connections that it has."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            with suppress(OperationalError):
                await platform.read_async(_owners_attempt_id, token, job_id)

    try:
        with suppress(WebSocketDisconnect, RuntimeError, KeyError, Refusal):
            await until_first_ends(copy_to_agent(), keep_checking(), tunnel.has_ended.wait())
    finally:
        tunnel.has_ended.set()
