"""The customer's end of the way into one node of a job."""

import asyncio
import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from gardu.client.transport import Transport, path
from gardu.errors import ApiError, GarduError, ServerUnreachable
from gardu.protocol.splicing import SocketChannel, splice
from gardu.protocol.streams import PING_TIMEOUT_SECONDS, Link, Stream
from gardu.urls import tls_context

_PATIENCE_SECONDS = 20
_OPEN_SECONDS = 60  # The server first waits for the job's node.
_LONGEST_PAUSE_SECONDS = 1


class JobLink:
    """It dials when it is first used, and again after the server or the job has restarted."""

    def __init__(self, server: Transport, job_id: str, node: int) -> None:
        self._server = server
        self._url = f"{server.websocket_url}{path('/v1/jobs/{}/streams', job_id)}?node={node}"
        self._link: Link | None = None
        self._dialling = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def open(self, target: str) -> tuple[Stream, str]:
        """Also the detail that it was accepted with. A refusal is a `ConnectionError`."""
        stream = (await self.connect()).open(target)
        try:
            return stream, await stream.accepted()
        except BaseException:
            stream.close()
            raise

    async def connect(self) -> Link:
        async with self._dialling:
            if self._link is None or self._link.closed.is_set():
                websocket = await self._dial()
                self._link = Link(websocket.send, lambda: websocket.recv(decode=False))
                self._track(asyncio.create_task(_run(self._link, websocket)))
            return self._link

    async def until_job_ends(self) -> None:
        """Stay connected through restarts. Raises an `ApiError` if the key loses its rights."""
        while True:
            try:
                await (await self.connect()).closed.wait()
            except ServerUnreachable:
                pass
            except ApiError as error:
                if error.code == "job_ended":
                    return
                if error.code not in ("not_running", "node_ended"):
                    raise
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS)

    async def forward(
        self, listener: socket.socket, target: str, on_refusal: Callable[[str], None]
    ) -> None:
        """Carry each connection that the listener gets, until this is cancelled."""

        async def carry(local: SocketChannel) -> None:
            try:
                stream, _ = await self.open(target)
                await splice(local, stream)
            except (ConnectionError, GarduError) as error:
                on_refusal(str(error))
            finally:
                local.close()

        listener.setblocking(False)
        while True:
            accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            self._track(asyncio.create_task(carry(SocketChannel(accepted))))

    def _track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _dial(self) -> ClientConnection:
        deadline, pause_seconds = time.monotonic() + _PATIENCE_SECONDS, 0.1
        server = self._server
        while True:
            try:
                return await connect(
                    self._url,
                    additional_headers={"Authorization": f"Bearer {server.api_key}"},
                    ssl=tls_context(server.url) if self._url.lower().startswith("wss") else None,
                    open_timeout=_OPEN_SECONDS,
                    ping_timeout=PING_TIMEOUT_SECONDS,
                    max_size=None,
                    compression=None,
                )
            except InvalidStatus as refusal:
                problem = _problem_of(refusal)
                if problem.status < 500 and problem.status != 429:
                    raise problem from None
                cause = problem.detail
            except (OSError, WebSocketException) as error:
                cause = f"{server.url} does not answer: {error}"
            if time.monotonic() > deadline:
                raise ServerUnreachable(cause)
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(pause_seconds * 2, _LONGEST_PAUSE_SECONDS)


async def _run(link: Link, websocket: ClientConnection) -> None:
    try:
        with suppress(ConnectionError, WebSocketException):
            await link.run()
    finally:
        websocket.transport.close()


def _problem_of(refusal: InvalidStatus) -> ApiError:
    status = refusal.response.status_code
    try:
        problem = json.loads(refusal.response.body)
        return ApiError(status, problem["code"], problem["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"a WebSocket was answered with HTTP {status}; check the proxy"
        return ApiError(status, "http_error", detail)
