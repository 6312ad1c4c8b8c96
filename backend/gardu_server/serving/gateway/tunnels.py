"""The route that a replica's agent dials. It is no part of the public API."""

from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from gardu.protocol.splicing import until_first_ends
from gardu.protocol.tunnel import CONNECTED_HEADER, unpack
from gardu_server.core.errors import Refusal
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Tx
from gardu_server.fleet import joining
from gardu_server.http.bearer import BearerToken
from gardu_server.http.routing import CurrentPlatform
from gardu_server.jobs import replicas
from gardu_server.serving.gateway.pools import Pool, Tunnel
from gardu_server.serving.gateway.state import GatewayState

router = APIRouter(include_in_schema=False)


def _endpoint_of(tx: Tx, credential: str, attempt_id: str) -> str:
    return replicas.endpoint_of(tx, joining.authenticate(tx, credential), attempt_id)


@router.websocket("/v1/agent/attempts/{attempt_id}/tunnel")
async def open_tunnel(
    attempt_id: str, socket: WebSocket, platform: CurrentPlatform, credential: BearerToken
) -> None:
    state: GatewayState = socket.app.state.gateway.state
    endpoint_id = None
    if state.id not in socket.headers.get(CONNECTED_HEADER, "").split():
        with suppress_and_log("tunnel"), suppress(Refusal):
            endpoint_id = await platform.read_async(_endpoint_of, credential, attempt_id)
    if endpoint_id is None:
        await socket.close()
        return
    await socket.accept()
    pool, tunnel = state.pools[endpoint_id], Tunnel(attempt_id)
    tunnel.outbox.put_nowait(state.peers_frame())
    pool.add(tunnel)
    state.sync_soon()
    try:
        # Starlette raises RuntimeError for a socket that its other half has seen close.
        with suppress(WebSocketDisconnect, RuntimeError):
            await until_first_ends(_write(socket, tunnel), _read(socket, pool, tunnel))
    finally:
        pool.remove(tunnel)


async def _write(socket: WebSocket, tunnel: Tunnel) -> None:
    while frame := await tunnel.outbox.get():
        await socket.send_bytes(frame.pack())


async def _read(socket: WebSocket, pool: Pool, tunnel: Tunnel) -> None:
    while True:
        pool.on_frame(tunnel, unpack(await socket.receive_bytes()))
