"""Joins a connection of `gardu notebook` to one that the job's agent has left waiting here.

No page of a notebook is ever served from this origin. The routes are no part of the public API.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from sqlalchemy.exc import OperationalError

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
class _Spare:
    socket: WebSocket
    partner: WebSocket | None = None
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


# By attempt. The client dials again until it meets an API that has one.
_spares: dict[str, list[_Spare]] = defaultdict(list)


def _require_active(tx: Tx, credential: str, attempt_id: str) -> None:
    attempts.require_active(tx, joining.authenticate(tx, credential), attempt_id)


def _owners_attempt_id(tx: Tx, secret: str, job_id: str) -> str:
    caller = keys.authenticate(tx, secret)
    caller.require(Permission.RUN_JOBS)
    job = jobs.get(tx, caller, job_id.replace("\0", ""))
    if job.kind != "notebook":
        raise Conflict("This job is not a notebook.")
    if job.member_id != caller.member_id:
        raise Forbidden("Only the member who started a notebook may open it.")
    if job.finished_at:
        raise Conflict("This notebook has ended. Its files are the job's outputs.")
    return job.attempts[-1].id if job.attempts else ""


@router.websocket("/v1/agent/attempts/{attempt_id}/notebook")
async def leave_spare(
    attempt_id: str, socket: WebSocket, platform: CurrentPlatform, token: BearerToken
) -> None:
    await platform.read_async(_require_active, token, attempt_id)
    await socket.accept()
    _spares[attempt_id].append(spare := _Spare(socket))
    try:
        # Starlette raises RuntimeError for a socket that its other half has seen close.
        with suppress(WebSocketDisconnect, RuntimeError, KeyError):
            await until_first_ends(_pass_back(spare), spare.has_ended.wait())
    finally:
        spare.has_ended.set()
        if spare in _spares[attempt_id]:
            _spares[attempt_id].remove(spare)
        if not _spares[attempt_id]:
            del _spares[attempt_id]


async def _pass_back(spare: _Spare) -> None:
    while (data := await spare.socket.receive_bytes()) and spare.partner:
        await spare.partner.send_bytes(data)


@router.websocket("/v1/jobs/{job_id}/notebook")
async def open_notebook(
    job_id: str, socket: WebSocket, platform: CurrentPlatform, token: BearerToken
) -> None:
    if not (waiting := _spares.get(await platform.read_async(_owners_attempt_id, token, job_id))):
        raise Unavailable("The notebook is not ready. Try again shortly.")
    spare = waiting.pop(0)

    async def pass_on() -> None:
        await socket.accept()
        await socket.send_text(spare.socket.headers.get(TOKEN_HEADER, ""))
        spare.partner = socket
        await spare.socket.send_text("")
        while True:
            await spare.socket.send_bytes(await socket.receive_bytes())

    async def keep_checking() -> None:
        """A revoked key loses even the connections that it has."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            with suppress(OperationalError):
                await platform.read_async(_owners_attempt_id, token, job_id)

    try:
        with suppress(WebSocketDisconnect, RuntimeError, KeyError, Refusal):
            await until_first_ends(pass_on(), keep_checking(), spare.has_ended.wait())
    finally:
        spare.has_ended.set()
