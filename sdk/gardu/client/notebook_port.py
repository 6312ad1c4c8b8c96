"""A port on the customer's own machine that leads to their notebook, through the API."""

import asyncio
import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from gardu.client.transport import Transport, path
from gardu.errors import ApiError, GarduError, ServerUnreachable
from gardu.protocol.splicing import splice

_PATIENCE_SECONDS = 20
_WATCH_SECONDS = 2


class NotebookPort:
    def __init__(self, server: Transport, job_id: str) -> None:
        self._url = server.websocket_url + path("/v1/jobs/{}/notebook", job_id)
        self._headers = {"Authorization": f"Bearer {server.api_key}"}

    async def serve(
        self,
        listener: socket.socket,
        on_token: Callable[[str], None],
        is_running: Callable[[], bool],
    ) -> None:
        """`on_token` is called when JupyterLab is up, and again after each restart of the job."""
        announced = None

        async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal announced
            try:
                with suppress(GarduError):
                    link, token = await self._dial(_PATIENCE_SECONDS)
                    if token != announced:
                        announced = token
                        on_token(token)
                    await splice(link, reader, writer)
            finally:
                writer.close()

        server = await asyncio.start_server(carry, sock=listener)
        try:
            while await asyncio.to_thread(is_running):
                if announced is not None:
                    await asyncio.sleep(_WATCH_SECONDS)
                    continue
                with suppress(ServerUnreachable):
                    link, announced = await self._dial(_WATCH_SECONDS)
                    on_token(announced)
                    await link.close()
        finally:
            server.close()

    async def _dial(self, patience_seconds: float) -> tuple[ClientConnection, str]:
        deadline, pause_seconds = time.monotonic() + patience_seconds, 0.01
        while time.monotonic() < deadline:
            try:
                link = await connect(self._url, additional_headers=self._headers, compression=None)
                return link, str(await link.recv())
            except InvalidStatus as refusal:
                _raise_if_final(refusal)
            except (OSError, WebSocketException):
                pass
            pause_seconds = min(pause_seconds * 1.5, 0.5)
            await asyncio.sleep(pause_seconds)
        raise ServerUnreachable("the notebook does not answer")


def _raise_if_final(refusal: InvalidStatus) -> None:
    status = refusal.response.status_code
    try:
        problem = json.loads(refusal.response.body)
        code, detail = problem["code"], problem["detail"]
    except (ValueError, KeyError, TypeError):
        code, detail = "http_error", f"a WebSocket was answered with HTTP {status}; check the proxy"
    if status < 500 and status != 429:
        raise ApiError(status, code, detail)
