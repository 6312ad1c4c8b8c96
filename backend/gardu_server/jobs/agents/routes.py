"""The routes that agents use. They are no part of the public API."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, TypeVar

from anyio import to_thread
from fastapi import APIRouter, Depends, Request, Response, WebSocket, WebSocketDisconnect, status
from pydantic import TypeAdapter

from gardu.protocol.agent import (
    UNKNOWN_NODE_CLOSE_CODE,
    AgentMessage,
    Hello,
    Join,
    MountResult,
    MountTasks,
    OwnerIds,
)
from gardu.protocol.splicing import until_first_ends
from gardu_server.core import bus
from gardu_server.core.errors import Unauthenticated, Unavailable
from gardu_server.core.loop import suppress_and_log
from gardu_server.fleet import joining, mounts
from gardu_server.http.bearer import BearerToken
from gardu_server.http.bodies import JsonRoute
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity import accounts
from gardu_server.jobs import volumes
from gardu_server.jobs.agents.connection import AgentConnection
from gardu_server.storage.volumes import mounts as mirrors

router = APIRouter(prefix="/v1/agent", include_in_schema=False, route_class=JsonRoute)

_MESSAGE = TypeAdapter[AgentMessage](AgentMessage)
_RESEND_SECONDS = 3
_HELLO_TIMEOUT_SECONDS = 30
_Result = TypeVar("_Result")


def _authenticate(platform: CurrentPlatform, credential: BearerToken) -> str:
    with platform.read() as tx:
        return joining.authenticate(tx, credential)


NodeId = Annotated[str, Depends(_authenticate)]


async def _screen_join(body: Join, request: Request) -> None:
    await request.app.state.address_limit.screen(request.scope, body.token, body.credential)


@router.post("/join", status_code=204, dependencies=[Depends(_screen_join)])
def join(body: Join, platform: CurrentPlatform) -> None:
    with platform.write() as tx:
        joining.join(tx, body)


@router.post("/erased")
def name_erased(body: OwnerIds, platform: CurrentPlatform, node_id: NodeId) -> OwnerIds:
    """Of the organisations and jobs that a node has files of, those that it is to delete."""
    with platform.read() as tx:
        org_ids = {id_: id_ for id_ in body.ids} | volumes.org_ids_of(tx, body.ids)
        erased_ids = accounts.erased_among(tx, set(org_ids.values()))
    return OwnerIds(ids=[id_ for id_ in body.ids if org_ids[id_] in erased_ids])


@router.get("/mount/tasks")
def list_mount_tasks(platform: CurrentPlatform, node_id: NodeId, after: str = "") -> MountTasks:
    """The folders on its shared mount that a node is to look after, by their ids."""
    with platform.read() as tx:
        mount_id = mounts.in_care_of(tx, node_id)
        return MountTasks(tasks=mirrors.tasks(tx, mount_id, after) if mount_id else [])


@router.put("/mount/tasks", status_code=204)
def record_mount_result(body: MountResult, platform: CurrentPlatform, node_id: NodeId) -> None:
    with platform.write() as tx:
        if mount_id := mounts.in_care_of(tx, node_id):
            mirrors.record_result(tx, mount_id, body)


@router.get("/wheel")
def download_wheel(platform: CurrentPlatform, token: BearerToken) -> Response:
    """For a machine that is about to join. It does not use the token up."""
    with platform.read() as tx:
        joining.require_token(tx, token)
    name, content = joining.build_wheel()
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, media_type="application/zip", headers=headers)


@router.websocket("/connect")
async def connect(socket: WebSocket, platform: CurrentPlatform, credential: BearerToken) -> None:
    async def blocking(work: Callable[[], _Result]) -> _Result:
        # Threads of their own, so that a flood of API requests cannot silence the fleet.
        return await to_thread.run_sync(work, limiter=socket.app.state.agent_threads)

    async def send_desired(connection: AgentConnection) -> None:
        with platform.bus.waiter(bus.node_topic(connection.node_id)) as wait:
            while desired := await blocking(connection.desired):
                await socket.send_text(desired.model_dump_json())
                await wait(min(_RESEND_SECONDS, platform.settings.cut_off_seconds / 4))

    async def receive_reports(connection: AgentConnection) -> None:
        # In order, and any failure ends the connection: the agent relies on both.
        while not isinstance(message := _MESSAGE.validate_json(await socket.receive_text()), Hello):
            await blocking(partial(connection.receive, message))

    with suppress_and_log("agent connection"), suppress(WebSocketDisconnect, TimeoutError):
        await socket.accept()
        try:
            await blocking(partial(_authenticate, platform, credential))
            async with asyncio.timeout(_HELLO_TIMEOUT_SECONDS):
                hello = Hello.model_validate_json(await socket.receive_text())
            # Again, since it may have been revoked meanwhile.
            node_id = await blocking(partial(_authenticate, platform, credential))
        except Unauthenticated:
            await socket.close(UNKNOWN_NODE_CLOSE_CODE)
            return
        except Unavailable:
            await socket.close(status.WS_1013_TRY_AGAIN_LATER)
            return
        watchdog = socket.app.state.watchdog
        connection = await blocking(partial(AgentConnection, platform, watchdog, node_id, hello))
        watchdog.connections += 1
        try:
            await until_first_ends(send_desired(connection), receive_reports(connection))
        finally:
            watchdog.connections -= 1
            await blocking(connection.close)
